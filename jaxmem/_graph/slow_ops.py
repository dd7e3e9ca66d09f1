"""The ops that a CPU runs an element at a time, at ten to a hundred times the cost of a `tanh`.

In a narrow layer they outweigh the matmuls, so their results are the ones to save.
"""

import math

import jax
import numpy as np

from jaxmem._graph import primitives
from jaxmem._graph.program import Node, Program, Value

# For each element. These are nanoseconds in float32 on two cores, times `costs.CPU.vector_flops`.
_FLOPS = {
    **dict.fromkeys(("cumsum", "cumprod", "cummax", "cummin"), 100),
    **dict.fromkeys(("pow", "digamma", "lgamma"), 200),
    **dict.fromkeys(("rem", "tan"), 300),
    **dict.fromkeys(("atan2", "cbrt"), 500),
    "cumlogsumexp": 6000,
}
_PLAIN_EXPONENTS = (-1, 0, 0.5, 1, 2, 3)  # XLA multiplies, divides or takes a root.


def flops(program: Program) -> dict[Node, int]:
    """Of each such op."""
    # XLA turns `x / y**p` into `x * y**-p`, so to save that power it would compute it twice.
    divisors = (node.inputs[1].node for node in program.nodes if node.name == "div")
    others = _plain_powers(program) | {node for node in divisors if node and node.name == "pow"}
    return {
        node: _FLOPS[node.name] * math.prod(node.outputs[0].shape)
        for node in program.nodes
        if node.name in _FLOPS and primitives.is_float(node.outputs[0]) and node not in others
    }


def _plain_powers(program: Program) -> set[Node]:
    """JAX 0.10 lifts a derivative's exponent out of a scan, so that one goes by its power's."""
    exponents = {node: _number(node.inputs[1]) for node in program.nodes if node.name == "pow"}
    found = {node for node, exponent in exponents.items() if exponent in _PLAIN_EXPONENTS}
    bases = {node.inputs[0] for node in found}
    return found | {n for n, e in exponents.items() if e is None and n.inputs[0] in bases}


def _number(value: Value) -> complex | None:
    """If it is a constant. The derivative of a power has that power's exponent less one."""
    value = primitives.base(value)
    if value.node and value.node.name == "sub":
        first, second = (_constant(primitives.base(term)) for term in value.node.inputs)
        return None if first is None or second is None else first - second
    return _constant(value)


def _constant(value: Value) -> complex | None:
    if value.constant is None or value.aval.shape or isinstance(value.constant, jax.Array):
        return None  # Such an array may be a tracer, or lie on another process's device.
    return np.asarray(value.constant).item()
