"""A gate that is split from one matmul's result, and the concatenation that is its gradient.

XLA makes a slice of each part, which melts into the ops that read it. As one op with several
results, a `split` would be copied out at the next barrier.
"""

import dataclasses
from collections.abc import Iterator, Mapping
from itertools import accumulate

import jax

from jaxmem._graph import primitives
from jaxmem._graph.program import Node, Program, Value, readers_of
from jaxmem._planner.graph import Kind

_Readers = Mapping[Value, list[Node]]


def expand(program: Program, phase: dict[Node, int]) -> tuple[Program, dict[Node, int]]:
    """Returns copies. The same values are there, but a value's `node` may not be.

    A split stays if its parts are needed at different times, since each can then die by itself.
    """
    readers = readers_of(program.nodes)
    is_heavy = (primitives.kind(node) == Kind.HEAVY for node in program.nodes)
    stretch = dict(zip(program.nodes, accumulate(is_heavy), strict=True))

    def melts(node: Node) -> bool:
        return _can_be_sliced(node) and all(
            stretch[reader] == stretch[node]
            if phase[reader] == phase[node]
            else primitives.kind(reader) < Kind.HEAVY
            for part in node.outputs
            for reader in _through_views(part, readers)
        )

    phase = {new: phase[n] for n in program.nodes for new in (slices(n) if melts(n) else [n])}
    return Program(program.inputs, list(phase), program.outputs), phase


def _can_be_sliced(node: Node) -> bool:
    if node.name != "split":
        return False
    spec = node.inputs[0].aval.sharding.spec
    return not (spec.unreduced or spec.reduced or spec[node.eqn.params["axis"]])


def _through_views(value: Value, readers: _Readers) -> Iterator[Node]:
    for reader in readers[value]:
        if reader.name in primitives.VIEWS:
            yield from _through_views(reader.outputs[0], readers)
        else:
            yield reader


def concatenations(program: Program) -> set[Node]:
    """The gradients of such splits. On a GPU each begins a stage, so that its parts are in memory.

    A part can write over an operand. Fused into the concatenation, it would need all of its
    operands beside the whole result, and XLA would write out a `tanh` in it as well.
    """
    readers = readers_of(program.nodes)

    def is_elementwise(part: Value) -> bool:
        maker = part.node
        if maker is None or not maker.level or maker.name in primitives.VIEWS:
            return False
        return primitives.kind(maker) <= Kind.DEAR

    return {
        node
        for node in program.nodes
        if node.name == "concatenate" and node.level and all(map(is_elementwise, node.inputs))
        if any(r.name in primitives.MATMULS for r in _through_views(node.outputs[0], readers))
    }


def slices(split: Node) -> Iterator[Node]:
    axis, whole = split.eqn.params["axis"], split.inputs[0].aval.shape
    start, limit = [0] * len(whole), list(whole)
    for var, part in zip(split.eqn.outvars, split.outputs, strict=True):
        limit[axis] = start[axis] + part.aval.shape[axis]
        params = {"start_indices": tuple(start), "limit_indices": tuple(limit), "strides": None}
        eqn = split.eqn.replace(primitive=jax.lax.slice_p, params=params, outvars=[var])
        yield dataclasses.replace(split, eqn=eqn, outputs=[part])
        start[axis] = limit[axis]
