"""Takes a ReLU's mask from its result: `x > 0` is `max(x, 0) > 0`, for a NaN too.

The next layer's gradient needs that result in any case. So neither the mask nor `x` has to wait
beside it, and a GPU can run the ReLU in the kernel of the convolution or the matmul before it.
"""

import dataclasses

from jaxmem._graph import aliases, comparisons, numbers, primitives
from jaxmem._graph.program import Node, Program, Value


def rewire(program: Program, phase: dict[Node, int]) -> tuple[Program, dict[Node, int]]:
    """Returns copies, as `aliases.rename` does."""
    rectified: dict[tuple[Value, int], Value] = {}

    def rewired(node: Node) -> Node:
        if is_relu(node):
            rectified[node.inputs[0], phase[node]] = node.outputs[0]
        elif _is_mask(node) and (result := rectified.get((node.inputs[0], phase[node]))):
            return dataclasses.replace(node, inputs=[result, node.inputs[1]])
        return node

    return aliases.rename(program, phase, rewired)


def is_relu(node: Node) -> bool:
    return _is_with_zero(node, "max")


def _is_mask(node: Node) -> bool:
    """`x - threshold > 0` has to stay in sight of the rules for ties."""
    return _is_with_zero(node, "gt") and not comparisons.may_tie(node)


def _is_with_zero(node: Node, name: str) -> bool:
    """And its result is laid out as its operand is."""
    if node.name != name or not primitives.is_float(node.inputs[0]):
        return False
    operand, result = node.inputs[0].aval, node.outputs[0].aval
    is_alike = operand.shape == result.shape and operand.sharding == result.sharding
    return is_alike and numbers.of(node.inputs[1]) == 0
