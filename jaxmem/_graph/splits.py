"""A gate that is split from one matmul's result, and how its gradient is put together.

XLA makes a slice of each part, which melts into the ops that read it. As one op with several
results, a `split` would be copied out at the next barrier.
"""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from itertools import accumulate

import jax

from jaxmem._graph import primitives
from jaxmem._graph.program import Node, Program, Value, readers_of
from jaxmem._planner.graph import Kind

_MOST_PARTS = 4

_Readers = Mapping[Value, list[Node]]


def expand(program: Program, phase: dict[Node, int]) -> tuple[Program, dict[Node, int]]:
    """Returns copies. The same values are there, but a value's `node` may not be.

    A split stays if its parts are needed at different times, since each can then die by itself.
    """
    readers = readers_of(program.nodes)
    is_heavy = (primitives.kind(node) == Kind.HEAVY for node in program.nodes)
    stretch = dict(zip(program.nodes, accumulate(is_heavy), strict=True))

    def melts(node: Node) -> bool:
        return all(
            stretch[reader] == stretch[node]
            if phase[reader] == phase[node]
            else primitives.kind(reader) < Kind.HEAVY
            for part in node.outputs
            for reader in _through_views(part, readers)
        )

    return sliced(program, phase, melts)


def sliced(
    program: Program, phase: dict[Node, int], is_chosen: Callable[[Node], bool]
) -> tuple[Program, dict[Node, int]]:
    """Copies, with slices for those splits."""
    phase = {
        new: phase[node]
        for node in program.nodes
        for new in (slices(node) if can_be_sliced(node) and is_chosen(node) else [node])
    }
    return Program(program.inputs, list(phase), program.outputs), phase


def can_be_sliced(node: Node) -> bool:
    if node.name != "split" or node.inputs[0].has_pending_sum:
        return False
    return not node.inputs[0].aval.sharding.spec[node.eqn.params["axis"]]


def _through_views(value: Value, readers: _Readers) -> Iterator[Node]:
    for reader in readers[value]:
        if reader.name in primitives.VIEWS:
            yield from _through_views(reader.outputs[0], readers)
        else:
            yield reader


def joins(program: Program) -> dict[Node, list[Value]]:
    """The ops that put such a gate's gradient together for a matmul, and the parts of each.

    They are a concatenation, or pads if the gate was taken by indexing. On a GPU they begin a
    stage, so that the parts are in memory, where they can write over what they are made of. One
    fusion would hold all that beside the whole result, and XLA would write out a `tanh` as well.
    """
    readers = readers_of(program.nodes)

    def is_elementwise(part: Value) -> bool:
        maker = part.node
        if maker is None or not maker.level or maker.name in primitives.VIEWS:
            return False
        return primitives.kind(maker) <= Kind.DEAR

    def feeds_a_matmul(value: Value, sums: int) -> bool:
        return any(
            reader.name in primitives.MATMULS
            or (sums and reader.name == "add_any" and feeds_a_matmul(reader.outputs[0], sums - 1))
            for reader in _through_views(value, readers)
        )

    found = {}
    for node in program.nodes:
        if node.name == "concatenate":
            parts, sums = node.inputs, 0
        elif node.name == "pad" and 2 * node.inputs[0].nbytes <= node.outputs[0].nbytes:
            parts, sums = [primitives.base(node.inputs[0])], _MOST_PARTS - 1
        else:
            continue
        if node.level and all(map(is_elementwise, parts)) and feeds_a_matmul(node.outputs[0], sums):
            found[node] = parts
    return found


def slices(split: Node) -> Iterator[Node]:
    axis, whole = split.eqn.params["axis"], split.inputs[0].aval.shape
    start, limit = [0] * len(whole), list(whole)
    for var, part in zip(split.eqn.outvars, split.outputs, strict=True):
        limit[axis] = start[axis] + part.aval.shape[axis]
        params = {"start_indices": tuple(start), "limit_indices": tuple(limit), "strides": None}
        eqn = split.eqn.replace(primitive=jax.lax.slice_p, params=params, outvars=[var])
        yield dataclasses.replace(split, eqn=eqn, outputs=[part])
        start[axis] = limit[axis]
