"""Finds where a program's backward passes begin, and the update that follows the last."""

import numpy as np

from jaxmem._graph import primitives
from jaxmem._graph.program import Node, Program, Value
from jaxmem._planner.graph import Kind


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


def split_at_peak(program: Program) -> dict[Node, int]:
    """Two phases for a step that JAX did not differentiate, like a hand-written backward pass."""
    made = {value: at for at, node in enumerate(program.nodes) for value in node.outputs}
    last = {value: at for at, node in enumerate(program.nodes) for value in node.inputs}
    change = np.zeros(len(program.nodes) + 1, np.int64)
    for value in (made.keys() & last.keys()).difference(program.outputs):
        change[made[value]] += value.nbytes
        change[last[value]] -= value.nbytes
    peak = int(np.cumsum(change).argmax())
    return {node: int(at > peak) for at, node in enumerate(program.nodes)}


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
