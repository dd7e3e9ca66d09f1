"""Runs the gradient of a pool whose window is too large for `pooling.py`, one axis at a time."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmem._graph.program import Node
from jaxmem._rewrite import pooling
from jaxmem._rewrite.replay import as_written


def applies(node: Node) -> bool:
    if not pooling.can_slice(node):
        return False
    window = node.eqn.params["window_dimensions"]
    return math.prod(window) > pooling.LARGEST_WINDOW >= max(window)


@dataclasses.dataclass(frozen=True)
class _Axis:
    index: int
    size: int
    span: int
    """From the first window's start to the last one's, inclusive."""
    width: int
    stride: int
    padding: tuple[int, int]

    def by_place(self, x: Any, edge: Any) -> list[Any]:
        """For each place in a window, what all the windows have there."""
        padded = self._padded(x, edge, (*self.padding, 0))
        return [
            jax.lax.slice_in_dim(padded, at, at + self.span, self.stride, self.index)
            for at in range(self.width)
        ]

    def by_window(self, y: Any) -> list[Any]:
        """For each place, and each element, the entry of the window that has it there, or zero."""
        low, last = self.padding[0], self.width - 1
        padded = self._padded(y, 0, (last - low, self.size - self.span + low, self.stride - 1))
        return [
            jax.lax.slice_in_dim(padded, last - at, last - at + self.size, axis=self.index)
            for at in range(self.width)
        ]

    def _padded(self, x: Any, edge: Any, gaps: tuple[int, int, int]) -> Any:
        everywhere = [gaps if axis == self.index else (0, 0, 0) for axis in range(x.ndim)]
        return jax.lax.pad(x, np.array(edge, x.dtype), everywhere)


def run(node: Node, operands: Sequence[Any]) -> list[Any]:
    """JAX walks a window row by row, keeps the first of ties, and forgets all before a NaN."""
    cotangent, x = operands
    stays, passes = node.eqn.params["select_prim"], []
    axes = [
        _Axis(at, x.shape[at], (cotangent.shape[at] - 1) * stride + 1, width, stride, padding)
        for at, (width, stride, padding) in pooling.pooled_axes(node).items()
    ]
    with as_written(node):
        has_nan = jnp.isnan(x)
        for axis in reversed(axes):
            x, *others = axis.by_place(x, -np.inf if stays.name == "ge" else np.inf)
            nans, winner = axis.by_place(has_nan, False), jnp.zeros_like(x, np.int8)
            for at, other in enumerate(others, 1):
                holds = stays.bind(x, other) & ~nans[at]
                x, winner = jnp.where(holds, x, other), jnp.where(holds, winner, np.int8(at))
            has_nan = functools.reduce(jax.lax.bitwise_or, nans)
            passes.append((axis, winner))
        zero = np.zeros((), x.dtype)
        for axis, winner in reversed(passes):
            offers = enumerate(zip(axis.by_window(winner), axis.by_window(cotangent), strict=True))
            shares = (jnp.where(won == np.int8(at), share, zero) for at, (won, share) in offers)
            cotangent = functools.reduce(jax.lax.add, shares)
        return [cotangent]
