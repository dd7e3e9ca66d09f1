"""Outer products, which are matmuls in a jaxpr but elementwise products to XLA.

The gradient of each product of a matrix and a vector is one, and is as large as the matrix. As a
heavy op it would pass a barrier, and so be written to memory.
"""

import math

import jax

from jaxmem._graph.aliases import Alias
from jaxmem._graph.program import Node

_outer_p = Alias("outer_product", jax.lax.dot_general_p.bind)


def renamed(node: Node) -> Node:
    if node.name != "dot_general":
        return node
    (axes, _), _ = node.eqn.params["dimension_numbers"]
    if math.prod(node.inputs[0].aval.shape[axis] for axis in axes) != 1:
        return node
    return _outer_p.replacing(node)
