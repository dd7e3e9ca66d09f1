"""Combines masks before they are broadcast, as XLA would if no barrier stood in its way.

`jax.nn.dot_product_attention` takes `ones_like(scores) & mask`. That is the same in every layer,
so an array of all the heads' scores would wait through the whole step.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core

from jaxmem._graph.program import Value
from jaxmem._planner import editions

_LOGIC = frozenset({"and", "or", "xor", "not"})
_LARGE = 2**16
_DEEPEST = 8


def reach(edition: int) -> int:
    """The `broadcasts` of that edition. With none, masks stay as they were written."""
    return _DEEPEST if edition >= editions.MAPPED_MASKS else int(edition >= editions.MASKS)


def combines(eqn: core.JaxprEqn) -> bool:
    return eqn.primitive.name in _LOGIC and _result(eqn).dtype == bool


def narrowed(
    eqn: core.JaxprEqn, inputs: Sequence[Value], broadcasts: int
) -> tuple[Callable[..., Any], list[Value]] | None:
    """What gives the same result with the broadcast last, and its operands.

    It looks back through so many `broadcasts` in a row, as `vmap` adds one.
    """
    if not combines(eqn) or (aval := _result(eqn)).size < _LARGE:
        return None
    sources, axes = zip(*(_source(value, broadcasts) for value in inputs), strict=True)
    shape = [1] * aval.ndim
    for source, own in zip(sources, axes, strict=True):
        for axis, extent in zip(own, source.aval.shape, strict=True):
            shape[axis] = max(shape[axis], extent)
    if math.prod(shape) == aval.size:
        return None
    return functools.partial(_combine, eqn, tuple(shape), axes), list(sources)


def _result(eqn: core.JaxprEqn) -> Any:
    return eqn.outvars[0].aval


def _source(value: Value, broadcasts: int) -> tuple[Value, Sequence[int]]:
    """What it is broadcast from, and where the axes of that go."""
    if broadcasts and value.node and value.node.name == "broadcast_in_dim":
        source, axes = _source(value.node.inputs[0], broadcasts - 1)
        return source, [value.node.eqn.params["broadcast_dimensions"][axis] for axis in axes]
    return value, range(value.aval.ndim)


def _combine(
    eqn: core.JaxprEqn, shape: tuple[int, ...], axes: Sequence[Sequence[int]], *sources: Any
) -> Any:
    aval = _result(eqn)

    def spread(array: Any, shape: tuple[int, ...], own: Sequence[int]) -> Any:
        spec = [p if n > 1 else None for p, n in zip(aval.sharding.spec, shape, strict=True)]
        sharding = aval.sharding.update(spec=jax.P(*spec)) if any(spec) else None
        return jax.lax.broadcast_in_dim(array, shape, own, out_sharding=sharding)

    operands = (spread(source, shape, own) for source, own in zip(sources, axes, strict=True))
    return spread(eqn.primitive.bind(*operands), aval.shape, range(aval.ndim))
