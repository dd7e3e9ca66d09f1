"""Merges an array's axes and parts them again, keeping the sharding that its type has."""

import math
from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import Any

import jax

from jaxmem._planner.graph import Form


def merged(array: Any, form: Form) -> Any:
    """Each element has to stay on its device."""
    shape = tuple(math.prod(array.shape[axes]) for axes in _groups(form))
    return _reshape(array, shape, sharding_of(jax.typeof(array), form))


def parted(array: Any, axis: int, outer: int) -> Any:
    """With that axis as two, of which the first has `outer` elements and all of its sharding."""
    shape, sharding = list(array.shape), jax.typeof(array).sharding
    shape[axis : axis + 1] = outer, shape[axis] // outer
    partitions = list(sharding.spec.partitions)
    partitions.insert(axis + 1, None)
    spec = sharding.spec.update(partitions=tuple(partitions))
    return _reshape(array, tuple(shape), sharding.update(spec=spec))


def sharding_of(aval: Any, form: Form) -> Any:
    """That of the merged array."""
    spec = aval.sharding.spec
    parts = [spec[axis] or () for axis in range(aval.ndim)]
    names = [part if isinstance(part, tuple) else (part,) for part in parts]
    partitions = tuple(sum(names[axes], ()) or None for axes in _groups(form))
    return aval.sharding.update(spec=spec.update(partitions=partitions))


def like(aval: Any, matrix: Any) -> Any:
    return _reshape(matrix, aval.shape, aval.sharding)


def _groups(form: Form) -> Iterator[slice]:
    return (slice(*ends) for ends in pairwise(accumulate(form, initial=0)))


def _reshape(array: Any, shape: tuple[int, ...], sharding: Any) -> Any:
    return jax.lax.reshape(array, shape, out_sharding=sharding if any(sharding.spec) else None)
