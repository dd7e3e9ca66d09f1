"""Lets a matmul of an array with itself, as in `z @ z.T`, be cut into tiles.

A tile needs some rows of `z` on one side and all of them on the other. But a value is either cut or
whole, so each matmul gets a view of its own, through which no axis is followed.
"""

import dataclasses

from jaxmem._graph import primitives, regions
from jaxmem._graph.aliases import Alias
from jaxmem._graph.program import Node, Program, Value

_own_view_p = Alias("own_view", lambda array: array)


def with_own_views(
    program: Program, phase: dict[Node, int], least_bytes: int
) -> tuple[Program, dict[Node, int]]:
    """Returns copies, as `aliases.rename` does. It is for results of at least so many bytes."""
    wide = (n for n in program.nodes if regions.widens(n) and n.outputs[0].nbytes >= least_bytes)
    sides = (map(primitives.base, matmul.inputs) for matmul in wide)
    shared = {left for left, right in sides if left is right}
    if not shared:
        return program, phase
    placed: dict[Node, int] = {}
    for node in program.nodes:
        inputs = list(node.inputs)
        for at, value in enumerate(inputs if node.name == "dot_general" else ()):
            if primitives.base(value) in shared:
                view = _view(node, at)
                placed[view], (inputs[at],) = phase[node], view.outputs
        new = node if inputs == node.inputs else dataclasses.replace(node, inputs=inputs)
        placed[new] = phase[node]
    return Program(program.inputs, list(placed), program.outputs), placed


def _view(matmul: Node, at: int) -> Node:
    operand, var = matmul.inputs[at], matmul.eqn.invars[at]
    view = _own_view_p.replacing(matmul, params={}, invars=[var], outvars=[var])
    view.inputs = [operand]
    view.outputs = [Value(operand.aval, view, sharding=operand.sharding)]
    return view
