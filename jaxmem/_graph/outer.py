"""Outer products, which are matmuls in a jaxpr but elementwise products to XLA.

The gradient of each product of a matrix and a vector is one, and is as large as the matrix. As a
heavy op it would pass a barrier, and so be written to memory.
"""

import dataclasses
import math
from typing import Any

import jax
from jax.extend import core

from jaxmem._graph.program import Node, Program


class _Alias(core.Primitive):
    def bind(self, *args: Any, **params: Any) -> Any:
        return jax.lax.dot_general_p.bind(*args, **params)


_outer_p = _Alias("outer_product")


def rename(program: Program, phase: dict[Node, int]) -> tuple[Program, dict[Node, int]]:
    """Returns copies. The same values are there, but a value's `node` may not be."""
    phase = {_renamed(node): phase[node] for node in program.nodes}
    return Program(program.inputs, list(phase), program.outputs), phase


def _renamed(node: Node) -> Node:
    if node.name != "dot_general":
        return node
    (axes, _), _ = node.eqn.params["dimension_numbers"]
    if math.prod(node.inputs[0].aval.shape[axis] for axis in axes) != 1:
        return node
    return dataclasses.replace(node, eqn=node.eqn.replace(primitive=_outer_p))
