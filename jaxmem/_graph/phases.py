"""Finds where a program's backward passes begin, and the update that follows the last."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from jaxmem._graph import primitives
from jaxmem._graph.program import Node, Program, Value
from jaxmem._planner.graph import Kind

_MOST_REREAD = 0.5  # Of the bytes that a single pass reads, at any one place.
_FEWEST_REREAD = 8  # Values. A few can be most of the bytes, as logits are.
_LATEST_RESTART = 0.75  # What is left after it would be no pass, but a loss on all layers.


def phases(program: Program, turn: Node | None) -> dict[Node, int]:
    nodes = program.nodes
    starts = {turn} if turn else _backward_starts(nodes)
    phase = 0
    found: dict[Node, int] = {}
    for node in nodes:
        joint = node.joint
        # Two paired loops are never in one phase, except inside a half of another pair.
        unmarked = joint and not turn and node is joint.backward and found[joint.forward] == phase
        phase += bool(node in starts or unmarked)
        found[node] = phase
    return found


def with_each_pullback(phase: dict[Node, int]) -> dict[Node, int]:
    """Parts the passes that read the same saved values, though JAX does not mark where they meet.

    Those are the calls of one pullback, and of the function that `jax.linearize` gives. In one
    phase, a value would wait from one to the next whatever the plan.
    """
    groups = [list(nodes) for _, nodes in itertools.groupby(phase, phase.__getitem__)]
    starts: set[Node] = set()
    saved: set[Value] = set()
    for nodes in groups[1:]:
        reads = [
            {v for v in _bases(node) if v.node in phase and phase[v.node] < phase[node]}
            for node in nodes
        ]
        starts.update(nodes[at] for at in _restarts(reads))
        saved.update(*reads)
    for nodes in groups[:1]:
        touches = [saved.intersection([*_bases(node), *node.outputs]) for node in nodes]
        starts.update(nodes[at] for at in _restarts(touches))
    added = itertools.accumulate(node in starts for node in phase)
    return {node: number + more for (node, number), more in zip(phase.items(), added, strict=True)}


def _bases(node: Node) -> Iterator[Value]:
    return map(primitives.base, node.inputs)


def _restarts(reads: Sequence[set[Value]]) -> list[int]:
    """The places from which most of what has been read so far is read all over again."""
    first = {value: at for at in reversed(range(len(reads))) for value in reads[at]}
    last = {value: at for at, values in enumerate(reads) for value in values}
    at, waiting = _fullest(first, last)
    count = sum(first[value] < at <= last[value] for value in first)
    is_most = waiting > _MOST_REREAD * sum(value.nbytes for value in first)
    if not is_most or count < _FEWEST_REREAD or at > _LATEST_RESTART * len(reads):
        return []
    return [*_restarts(reads[:at]), at, *(at + later for later in _restarts(reads[at:]))]


def split_at_peak(program: Program) -> dict[Node, int]:
    """Two phases for a step that JAX did not differentiate, like a hand-written backward pass."""
    made = {value: at for at, node in enumerate(program.nodes) for value in node.outputs}
    last = {value: at for at, node in enumerate(program.nodes) for value in node.inputs}
    inner = (made.keys() & last.keys()).difference(program.outputs)
    start, _ = _fullest({value: made[value] for value in inner}, last)
    return {node: int(at >= start) for at, node in enumerate(program.nodes)}


def _fullest(first: Mapping[Value, int], last: Mapping[Value, int]) -> tuple[int, int]:
    """The earliest place before which the most bytes wait, and those bytes.

    Each value of `first` waits from its place there to its place in `last`.
    """
    change = np.zeros(max(last.values(), default=0) + 1, np.int64)
    for value, at in first.items():
        change[at] += value.nbytes
        change[last[value]] -= value.nbytes
    waiting = np.cumsum(change)
    return int(waiting.argmax()) + 1, int(waiting.max())


def _backward_starts(nodes: list[Node]) -> set[Node]:
    # Small ops are not always marked by JAX, so the heavy ones decide if they can.
    voters = {node for node in nodes if primitives.kind(node) == Kind.HEAVY}
    if len({node.level for node in voters}) < 2:
        voters = {node for node in nodes if node.name not in primitives.VIEWS}
    starts, level = set(), None
    since: dict[int, Node] = {}  # The first node of each level after the last voter.
    for node in nodes:
        if node.name not in primitives.VIEWS:
            since.setdefault(node.level, node)
        if node in voters:
            if level is not None and node.level not in (0, level):
                starts.add(since[node.level])
            level, since = node.level, {}
    return starts


def tail(program: Program) -> set[Node]:
    """The nodes after the backward pass begins that nothing but the outputs depends on."""
    nodes = program.nodes
    first = next((at for at, node in enumerate(nodes) if node.level > nodes[0].level), len(nodes))
    found = set()
    needed: set[Value] = set()
    for node in reversed(nodes[first:]):
        is_simple = not (node.bodies or node.joint) and node.is_function
        if node.level <= nodes[0].level and is_simple and needed.isdisjoint(node.outputs):
            found.add(node)
        else:
            needed.update(node.inputs)
    return found
