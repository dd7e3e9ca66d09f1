"""Reshapes an array to a matrix and back, keeping the sharding that its type has."""

import math
from typing import Any

import jax


def merged(array: Any, rows: int) -> Any:
    """The first `rows` axes become the rows. Only the first axis of each group may be sharded."""
    sharding = jax.typeof(array).sharding
    shape = math.prod(array.shape[:rows]), math.prod(array.shape[rows:])
    spec = sharding.spec.update(partitions=(sharding.spec[0], sharding.spec[rows]))
    return _reshape(array, shape, sharding.update(spec=spec))


def like(original: Any, matrix: Any) -> Any:
    return _reshape(matrix, original.shape, jax.typeof(original).sharding)


def _reshape(array: Any, shape: tuple[int, ...], sharding: Any) -> Any:
    return jax.lax.reshape(array, shape, out_sharding=sharding if any(sharding.spec) else None)
