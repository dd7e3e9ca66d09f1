"""Puts a matmul's two gradients in the order that takes less memory.

Of a wide operand, such as attention's probabilities, one gradient reads that operand and the other
is as large. JAX orders them by which side the operand stood on. If the reader goes first, the
operand is dead before its gradient is made.
"""

from collections.abc import Mapping, Set
from itertools import pairwise

from jaxmem._graph import primitives
from jaxmem._graph.program import Node, Program, Value


def readers_first(program: Program, phase: Mapping[Node, int], melted: Set[Value]) -> Program:
    """A copy with the same nodes. A gradient that is `melted` is never written, and stays."""
    made = {value for node in program.nodes for value in node.outputs}
    unwritten = set(map(primitives.base, melted))
    solid = (node for node in program.nodes if node.name not in primitives.VIEWS)
    follows = {
        first: second
        for first, second in pairwise(solid)
        if phase[first] == phase[second] > 0
        and _should_swap(first, second, made)
        and unwritten.isdisjoint(first.outputs)
    }
    nodes: list[Node] = []
    held: list[Node] = []  # A wide gradient, and its views.
    for node in program.nodes:
        if held and node is follows[held[0]]:
            nodes += [node, *held]
            held = []
        elif any(v.node in held for v in node.inputs) if held else node in follows:
            held.append(node)
        else:
            nodes.append(node)
    return Program(program.inputs, nodes, program.outputs)


def _should_swap(first: Node, second: Node, made: Set[Value]) -> bool:
    if not {first.name, second.name} <= primitives.MATMULS:
        return False
    ours, theirs = ({*map(primitives.base, node.inputs)} for node in (first, second))
    (wide,), (narrow,) = first.outputs, second.outputs
    return (
        not ours.isdisjoint(theirs)
        and wide not in theirs
        and narrow.nbytes < wide.nbytes
        and any(value in made and value.nbytes > narrow.nbytes for value in theirs - ours)
    )
