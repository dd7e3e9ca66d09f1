"""Makes a mask at the size that is used, where a model cuts it from one for its longest input.

A slice mixes its axes, so no tile could make its own part of `mask[:length, :length]`.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax.extend import core

from jaxmem import _compat
from jaxmem._graph import axes, lifted_masks, picks
from jaxmem._graph.program import Node, Value

_LARGE = 2**16  # Elements.
_SMALLER = 16  # Times, that what a mask is made of has to be.
_MOST_STEPS = 48
_ELEMENTWISE = axes.ELEMENTWISE - {"sharding_constraint"}

_Window = tuple[range, ...]


def may_apply(jaxpr: Any) -> bool:
    return any(map(_is_crop, _compat.all_equations(_compat.open_jaxpr(jaxpr)[0].eqns)))


def _is_crop(eqn: Any) -> bool:
    if eqn.primitive.name != "slice" or set(eqn.params["strides"] or ()) - {1}:
        return False
    whole, part = eqn.invars[0].aval, eqn.outvars[0].aval
    cut = sum(old != new for old, new in zip(whole.shape, part.shape, strict=True))
    return cut > 1 and part.size >= _LARGE


def early(
    eqn: core.JaxprEqn, inputs: Sequence[Value]
) -> tuple[Callable[..., Any], list[Value]] | None:
    """What gives the same result with only small arrays sliced, and those arrays."""
    if not _is_crop(eqn):
        return None
    (whole,), sources, waiting = inputs, dict[Value, None](), list(inputs)
    for value in waiting:
        if _SMALLER * value.aval.size <= whole.aval.size:
            sources[value] = None
        elif value.node and _can_crop(value.node) and len(waiting) <= _MOST_STEPS:
            waiting += value.node.inputs
        else:
            return None
    if any(any(value.aval.sharding.spec) for value in waiting):
        return None
    window = tuple(map(range, eqn.params["start_indices"], eqn.params["limit_indices"]))
    return functools.partial(_remade, whole, window, list(sources)), list(sources)


def _can_crop(node: Node) -> bool:
    is_known = node.name in _ELEMENTWISE | {"broadcast_in_dim", "iota"} or _adds_unit_axes(node)
    return is_known and lifted_masks.can_move(node)


def _adds_unit_axes(node: Node) -> bool:
    if node.name != "reshape" or node.eqn.params["dimensions"]:
        return False
    old, new = node.inputs[0].aval.shape, node.outputs[0].aval.shape
    return list(old) == [extent for extent in new if extent > 1]


def _remade(whole: Value, window: _Window, sources: Sequence[Value], *arrays: Any) -> Any:
    return _part(whole, window, dict(zip(sources, arrays, strict=True)))


def _part(value: Value, window: _Window, sources: Mapping[Value, Any]) -> Any:
    starts, shape = [own.start for own in window], tuple(map(len, window))
    if value in sources:
        stops = [own.stop for own in window]
        is_whole = shape == value.aval.shape
        return sources[value] if is_whole else jax.lax.slice(sources[value], starts, stops)

    def operand(source: Value, places: Sequence[int]) -> Any:
        along = zip(places, source.aval.shape, strict=False)  # A scalar has no axes.
        return _part(source, tuple(window[at] if n > 1 else range(1) for at, n in along), sources)

    node = value.node
    assert node is not None
    params = node.eqn.params
    if node.name == "iota":
        counts = jax.lax.broadcasted_iota("int32", shape, params["dimension"])
        return (counts + starts[params["dimension"]]).astype(value.aval.dtype)
    if node.name in _ELEMENTWISE:
        operands = [operand(source, range(len(shape))) for source in node.inputs]
        return node.eqn.primitive.bind(*operands, **params)
    places = params.get("broadcast_dimensions", picks.long_axes(value.aval.shape))
    return jax.lax.broadcast_in_dim(operand(node.inputs[0], places), shape, places)
