"""Turns `(h @ w)[:, :-1]` into `h[:, :-1] @ w`, and its gradient likewise.

A slice of the logits is a copy of them, and mixes the axis along which tiles would cut them. The
rows that it drops have a cotangent of zero, and add nothing to any gradient.
"""

import dataclasses
import operator
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jax.sharding import NamedSharding

from jaxmem import _compat
from jaxmem._graph import axes, numbers, primitives, regions
from jaxmem._graph.aliases import Alias
from jaxmem._graph.program import Node, Program, Value
from jaxmem._graph.regions import Wiring, widens
from jaxmem._planner import editions

_LARGE = 2**19  # Elements.
_ENDS = primitives.names("pad slice")
_PRODUCTS = primitives.names("dot_general mul")
_TERMWISE = primitives.names(
    "add add_any broadcast_in_dim convert_element_type copy neg pcast pvary reduce_sum reshape "
    "reshard select_n sharding_constraint sub transpose"
)
"""They give zeros where all the numbers that they take are zeros."""
_KNOWN = axes.ELEMENTWISE | _PRODUCTS | _TERMWISE
_SHAPES = {"broadcast_in_dim": "shape", "reshape": "new_sizes"}


@dataclasses.dataclass(frozen=True)
class _Rows:
    """Those of an axis that a slice keeps."""

    start: int
    stop: int
    extent: int


@dataclasses.dataclass(frozen=True)
class _Shift:
    rows: _Rows
    nodes: Sequence[Node]
    """All that make or read the wide arrays before the slice, or their cotangents, in order."""
    axis: Mapping[Value, int]
    """Where each value has all the rows."""
    leaving: Set[Value]
    """The results that others read."""

    @property
    def ends(self) -> list[Node]:
        return [node for node in self.nodes if node.name in _ENDS]

    def shape(self, value: Value) -> tuple[int, ...]:
        kept = self.rows.stop - self.rows.start
        return tuple(kept if at == self.axis[value] else n for at, n in enumerate(value.aval.shape))

    def padding(self, value: Value) -> tuple[tuple[int, int, int], ...]:
        own = self.rows.start, self.rows.extent - self.rows.stop, 0
        return tuple(own if at == self.axis[value] else (0, 0, 0) for at in range(value.aval.ndim))


def may_apply(jaxpr: Any) -> bool:
    return any(map(_is_shift, _compat.all_equations(_compat.open_jaxpr(jaxpr)[0].eqns)))


def _is_shift(eqn: Any) -> bool:
    """A slice of the last axis is one of the vocabulary, and would copy the head."""
    if eqn.primitive.name != "slice":
        return False
    whole, part = eqn.invars[0].aval, eqn.outvars[0].aval
    cut = [at for at in range(whole.ndim) if whole.shape[at] != part.shape[at]]
    is_of_rows = len(cut) == 1 and cut[0] < whole.ndim - 1 and part.shape[cut[0]] > 1
    return is_of_rows and whole.size >= _LARGE


def move(program: Program) -> None:
    """In place. Without a soft cap, no wide array links a slice to the pad that undoes it."""
    wiring, moved = None, set[tuple[Any, ...]]()
    for end in [node for node in program.nodes if node.name == "pad" or _is_shift(node.eqn)]:
        form = _long_side(end).aval.shape, _kept(end)
        if not (form[1] and (form in moved if end.name == "pad" else not end.level)):
            continue
        wiring = wiring or Wiring(program)
        shift = _find(end, wiring, {*program.outputs}) if end in wiring.position else None
        if shift and _is_sound(shift) and (end.name == "pad" or any(map(widens, shift.nodes))):
            short = {_long_side(node): _short_side(node) for node in shift.ends}
            new = {node: list(_replacing(node, shift, short)) for node in shift.nodes}
            program.nodes = [node for old in program.nodes for node in new.get(old, [old])]
            wiring = None
            moved.add(form)


def _short_side(end: Node) -> Value:
    return end.outputs[0] if end.name == "slice" else end.inputs[0]


def _long_side(end: Node) -> Value:
    return end.inputs[0] if end.name == "slice" else end.outputs[0]


def _kept(node: Node) -> tuple[int, _Rows] | None:
    """The axis and the rows, if it is a plain slice of just one, or a pad with zeros."""
    if node.name not in _ENDS or len(changed := axes.changed(node)) != 1:
        return None
    (axis,), params = changed, node.eqn.params
    extent = _long_side(node).aval.shape[axis]
    if node.name == "slice":
        start, stop = params["start_indices"][axis], params["limit_indices"][axis]
        is_plain = set(params["strides"] or ()) <= {1}
    else:
        start, after, between = params["padding_config"][axis]
        stop, is_plain = extent - after, not between and all(map(_is_zero, node.inputs[1:]))
    is_inside = 0 <= start < stop - 1 < extent  # An axis of one element cannot be followed.
    return (axis, _Rows(int(start), int(stop), extent)) if is_plain and is_inside else None


def _find(first: Node, wiring: Wiring, outputs: Set[Value]) -> _Shift | None:
    """None if a wide array comes from or goes to an op of which too little is known."""
    whole, kept = _long_side(first), _kept(first)
    assert kept
    found, waiting = {first}, [first]
    for node in waiting:
        if len(waiting) > regions.MOST_NODES or not (node.name in _ENDS or _is_known(node)):
            return None
        for value in [_long_side(node)] if node.name in _ENDS else (*node.inputs, *node.outputs):
            if 2 * value.aval.size <= whole.aval.size:
                continue
            if value not in wiring.maker or value in outputs:
                return None
            near = dict.fromkeys([wiring.maker[value], *wiring.readers[value]])
            waiting += (new := [other for other in near if other not in found])
            found.update(new)
    nodes = sorted(found, key=wiring.position.__getitem__)
    inner = [node for node in nodes if node.name not in _ENDS]
    axis = axes.follow(inner, whole, kept[0], editions.SHIFTS)
    if not axis:
        return None
    # A slice's result gets the maker of its operand, so that has to be one of them.
    if any(wiring.maker[n.inputs[0]] not in inner for n in nodes if n.name == "slice"):
        return None
    made = (node.outputs[0] for node in inner)
    leaving = {v for v in made if v in outputs or not found.issuperset(wiring.readers[v])}
    return _Shift(kept[1], nodes, axis, leaving)


def _is_known(node: Node) -> bool:
    if node.name == "dot_general":
        return not regions.is_batched(node)
    return node.name in _KNOWN and axes.is_known(node, editions.SHIFTS)


def _is_sound(shift: _Shift) -> bool:
    """Whether all that others read is the same if it is made of those rows alone."""
    rows, axis, sides = shift.rows, shift.axis, [_long_side(end) for end in shift.ends]
    if len(set(sides)) < len(sides) or not axis.keys().isdisjoint(map(_short_side, shift.ends)):
        return False
    if any(v.aval.shape[at] != rows.extent or _is_split(v, at) for v, at in axis.items()):
        return False
    padded: set[Value] = set()  # Those that are zero in the other rows.
    for node in shift.nodes:
        (result,) = node.outputs
        if node.name in _ENDS and _kept(node) != (axis.get(_long_side(node)), rows):
            return False
        if node.name == "pad" or _keeps_zeros(node, padded):
            padded.update({result} & axis.keys())
        elif node.name != "slice" and (result not in axis or result in shift.leaving):
            return False
    return True


def _is_split(value: Value, axis: int) -> bool:
    """Over devices, which the rows that are left might not divide."""
    is_constrained = value.node and value.node.name == "sharding_constraint"
    sharding = value.node.eqn.params["sharding"] if value.node and is_constrained else None
    if value.has_pending_sum or not isinstance(sharding, NamedSharding | None):
        return True
    return any(each and any(each.spec[axis : axis + 1]) for each in (sharding, value.aval.sharding))


def _keeps_zeros(node: Node, padded: Set[Value]) -> bool:
    if node.name in _PRODUCTS | {"div"}:
        return not padded.isdisjoint(node.inputs[: 1 if node.name == "div" else 2])
    terms = node.inputs[node.name == "select_n" :]
    is_termwise = node.name in _TERMWISE and not padded.isdisjoint(terms)
    return is_termwise and all(value in padded or _is_zero(value) for value in terms)


def _is_zero(value: Value) -> bool:
    source = primitives.base(value)
    if source.node and source.node.name == "reshard":
        return _is_zero(source.node.inputs[0])
    return numbers.of(source) == 0


def _replacing(node: Node, shift: _Shift, short: dict[Value, Value]) -> Iterator[Node]:
    """Adds to `short`, which has the values with those rows alone."""

    def shortened(long: Value) -> Value:
        own = short.setdefault(long, Value(long.aval.update(shape=shift.shape(long))))
        own.names |= long.names
        own.enters_checkpoint |= long.enters_checkpoint
        return own

    if node.name in _ENDS:
        return
    for value in node.inputs:
        if value in shift.axis and value not in short:
            starts = [shift.rows.start * (at == shift.axis[value]) for at in range(value.aval.ndim)]
            stops = tuple(map(operator.add, starts, shift.shape(value)))
            params = {"start_indices": tuple(starts), "limit_indices": stops, "strides": None}
            part = short[value] = Value(value.aval.update(shape=shift.shape(value)))
            yield _like(node, [value], part, primitive=jax.lax.slice_p, params=params)
    (result,), inputs = node.outputs, [short.get(value, value) for value in node.inputs]
    if result not in shift.axis:
        yield _like(node, inputs, result)
        return
    if node.name in _SHAPES:
        node = node.with_params(**{_SHAPES[node.name]: shift.shape(result)})
    yield _like(node, inputs, shortened(result))
    if result in shift.leaving:
        padding = {"padding_config": shift.padding(result)}
        yield _like(node, [short[result]], result, primitive=_pad_p, params=padding)


def _like(node: Node, inputs: list[Value], result: Value, **changes: Any) -> Node:
    """The new maker of `result`, from the same source line."""
    operands: list[Any] = [core.Var(value.aval) for value in inputs]
    eqn = node.eqn.replace(invars=operands, outvars=[core.Var(result.aval)], **changes)
    result.node = dataclasses.replace(node, eqn=eqn, inputs=inputs, outputs=[result])
    return result.node


def _pad(array: Any, *, padding_config: Any) -> Any:
    return jax.lax.pad(array, np.zeros((), array.dtype), padding_config)


_pad_p = Alias("pad", _pad)
