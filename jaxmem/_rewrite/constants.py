"""Gives an exponent or a divisor that is computed from constants to its op as a constant.

Through a barrier it would be any number to XLA, which then calls `pow` where it could multiply.
"""

from collections.abc import Sequence
from typing import Any

import jax

from jaxmem._graph import primitives
from jaxmem._graph.program import Node
from jaxmem._rewrite.replay import as_written, bind


def applies(node: Node) -> bool:
    is_whole_division = node.name == "div" and not primitives.is_float(node.outputs[0])
    return (node.name in ("pow", "rem") or is_whole_division) and node.inputs[1].number is not None


def run(node: Node, operands: Sequence[Any]) -> list[Any]:
    (first, second), number = operands, node.inputs[1].number
    assert number is not None
    with as_written(node):
        second = jax.lax.full_like(second, number)
    return bind(node, [first, second])
