"""Runs the gradient of a max or min pool as slices and pads.

XLA's own way needs an index array for each axis, and zeros to scatter into. Those of the operand's
size depend on nothing, so it makes them for all of a step's pools at the very start.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmem._graph.program import Node
from jaxmem._rewrite.replay import as_written

LARGEST_WINDOW = 27  # Each place in the window takes a few ops.


def applies(node: Node) -> bool:
    return can_slice(node) and 1 < _places(node) <= LARGEST_WINDOW


def only_strides(node: Node) -> bool:
    """Whether its window is one element, as in a shortcut of a ResNet. `run` then only pads."""
    return can_slice(node) and _places(node) == 1


def _places(node: Node) -> int:
    return math.prod(node.eqn.params["window_dimensions"])


def pooled_axes(node: Node) -> dict[int, tuple[int, int, tuple[int, int]]]:
    """Each with its window's width, its stride and its padding."""
    params = node.eqn.params
    geometry = zip(
        params["window_dimensions"], params["window_strides"], params["padding"], strict=True
    )
    return {axis: each for axis, each in enumerate(geometry) if each != (1, 1, (0, 0))}


def can_slice(node: Node) -> bool:
    """Whether it is a pool's gradient that slices can make, if its window is small enough."""
    if node.name != "select_and_scatter_add":
        return False
    params, operand = node.eqn.params, node.inputs[1]
    return (
        params["select_prim"].name in ("ge", "le")
        and all(edge >= 0 for edges in params["padding"] for edge in edges)
        and jnp.issubdtype(operand.aval.dtype, jnp.floating)
        and math.isinf(np.array(np.inf).astype(operand.aval.dtype))
        and all(
            value.nbytes
            and not value.has_pending_sum
            and value.shape[axis] == value.aval.shape[axis]
            and value.aval.sharding.spec[axis] is None
            for value in node.inputs
            for axis in pooled_axes(node)
        )
    )


def run(node: Node, operands: Sequence[Any]) -> list[Any]:
    """Each window's cotangent goes where JAX sends it, among ties, NaNs and padding too."""
    (cotangent, x), params = operands, node.eqn.params
    stays, strides, padding = params["select_prim"], params["window_strides"], params["padding"]
    spans = [
        (count - 1) * stride + 1 for count, stride in zip(cotangent.shape, strides, strict=True)
    ]
    places = list(itertools.product(*map(range, params["window_dimensions"])))
    with as_written(node):
        worst = np.array(-np.inf if stays.name == "ge" else np.inf, x.dtype)
        padded = jax.lax.pad(x, worst, [(low, high, 0) for low, high in padding])
        best, *others = (
            jax.lax.slice(padded, at, np.add(at, spans).tolist(), strides) for at in places
        )
        winner = jnp.zeros_like(best, np.int8)
        for index, other in enumerate(others, 1):
            holds = stays.bind(best, other)
            best, winner = jnp.where(holds, best, other), jnp.where(holds, winner, np.int8(index))

        def share(index: int) -> Any:
            axes = zip(places[index], padding, spans, strides, x.shape, strict=True)
            gaps = [
                (at - low, size - span - at + low, stride - 1)
                for at, (low, _), span, stride, size in axes
            ]
            zero = np.zeros((), x.dtype)
            return jax.lax.pad(jnp.where(winner == np.int8(index), cotangent, zero), zero, gaps)

        return [functools.reduce(jax.lax.add, map(share, range(len(places))))]
