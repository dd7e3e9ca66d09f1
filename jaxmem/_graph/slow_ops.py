"""The ops that a CPU runs an element at a time, at ten to a hundred times the cost of a `tanh`.

In a narrow layer they outweigh the matmuls, so their results are the ones to save.
"""

import math

from jaxmem._graph import numbers, primitives
from jaxmem._graph.program import Node, Program

# For each element. These are nanoseconds in float32 on two cores, times `costs.CPU.vector_flops`.
_FLOPS = {
    **dict.fromkeys(("cumsum", "cumprod", "cummax", "cummin"), 100),
    **dict.fromkeys(("pow", "digamma", "lgamma"), 200),
    **dict.fromkeys(("rem", "tan"), 300),
    **dict.fromkeys(("atan2", "cbrt"), 500),
    "cumlogsumexp": 6000,
}
_PLAIN_EXPONENTS = (-1, 0, 0.5, 1, 2, 3)  # XLA multiplies, divides or takes a root.
_PLAIN_DIVISORS = frozenset(2**power for power in range(32))  # It divides and rounds.


def flops(program: Program) -> dict[Node, int]:
    """Of each such op."""
    divisors = {node.inputs[1] for node in program.nodes if node.name == "div"}

    def is_slow(node: Node) -> bool:
        if node.name == "pow":
            # XLA turns `x / y**p` into `x * y**-p`, so to save that power would cost one more.
            is_plain = numbers.of(node.inputs[1]) in _PLAIN_EXPONENTS
            return not is_plain and node.outputs[0] not in divisors
        if node.name == "rem" and numbers.of(node.inputs[1]) in _PLAIN_DIVISORS:
            return False
        return primitives.is_float(node.outputs[0])

    return {
        node: _FLOPS[node.name] * math.prod(node.outputs[0].shape)
        for node in program.nodes
        if node.name in _FLOPS and is_slow(node)
    }
