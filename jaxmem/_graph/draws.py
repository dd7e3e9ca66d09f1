"""Makes any part of an array of threefry's random bits, just as JAX makes the whole."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.random import threefry2x32_p

from jaxmem._transfer.programs import neutral_context

_HALF, _LOW_HALF = np.uint32(16), np.uint32(2**16 - 1)


def bits(keys: Any, places: Sequence[Any], whole: Any) -> Any:
    """Those at `places`, a vector for each axis of the type `whole`. The keys' axes come first,
    and are cut already.
    """
    shape = tuple(len(each) for each in places)
    sharding = whole.sharding if any(whole.sharding.spec) else None
    varying = whole.manual_axis_type.varying

    own, words = range(keys.ndim, len(shape)), jax.random.key_data(keys)
    operands = [lax.expand_dims(words[..., at], own) for at in range(2)]
    for word in counters([places[at] for at in own], whole.shape[keys.ndim :]):
        operands.append(lax.broadcast_in_dim(word, shape, own, out_sharding=sharding))
    first, second = threefry2x32_p.bind(*(_varying(each, varying) for each in operands))
    if whole.dtype.itemsize == 8:
        made = first.astype(whole.dtype) << 32 | second.astype(whole.dtype)
    else:
        made = (first ^ second).astype(whole.dtype)
    return _varying(made, varying)


def _varying(array: Any, names: frozenset[str]) -> Any:
    missing = names - jax.typeof(array).manual_axis_type.varying
    return lax.pcast(array, tuple(sorted(missing)), to="varying") if missing else array


def counters(places: Sequence[Any], shape: Sequence[int]) -> tuple[Any, Any]:
    """The high and the low word of each element's flat index. It has at most 2**32 rows."""
    grid = jnp.meshgrid(*(each.astype("uint32") for each in places), indexing="ij", sparse=True)
    *indices, column = grid or [jnp.uint32(0)]
    row = jnp.zeros_like(column, shape=(1,) * len(shape))
    for index, extent in zip(indices, shape, strict=False):
        row = row * np.uint32(extent) + index
    width = np.uint32(shape[-1] if shape else 1)
    low = row * width + column
    if math.prod(shape) <= 2**32:
        return jnp.zeros_like(low), low
    return _high_word(row, width) + (low < column).astype("uint32"), low


def _high_word(left: Any, right: Any) -> Any:
    """Of their product. JAX has 64 bits only if the user allows it."""
    (a, b), (c, d) = ((x >> _HALF, x & _LOW_HALF) for x in (left, right))
    middle = a * d + (b * d >> _HALF)
    return a * c + (middle >> _HALF) + ((middle & _LOW_HALF) + b * c >> _HALF)


@functools.cache
def are_known() -> bool:
    """Whether this JAX makes them so."""

    def both() -> Any:
        key, places = jax.random.key(7, impl="threefry2x32"), [jnp.arange(n) for n in (3, 5)]
        wholes = [jax.random.bits(key, (3, 5), dtype) for dtype in ("uint16", "uint32")]
        return jnp.array([bits(key, places, jax.typeof(each)) == each for each in wholes]).all()

    device = jax.local_devices()[0]
    with neutral_context(device), jax.threefry_partitionable(True), jax.debug_key_reuse(False):
        return bool(jax.jit(both)())
