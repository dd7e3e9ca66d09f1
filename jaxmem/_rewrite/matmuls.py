"""Runs a weight's gradient as a product of two matrices, on a CPU.

It sums over all of an activation's leading axes. If there are several, XLA first makes a transposed
copy of the cotangent, which can be a layer's largest array. A matrix is read where it lies.
"""

from collections.abc import Sequence
from typing import Any

from jaxmem._graph.program import Node, Value
from jaxmem._rewrite import matrices
from jaxmem._rewrite.replay import as_written


def applies(node: Node) -> bool:
    if node.name != "dot_general":
        return False
    (left, right), (batch, _) = node.eqn.params["dimension_numbers"]
    rows = len(left)
    if batch or rows < 2 or not tuple(left) == tuple(right) == tuple(range(rows)):
        return False
    if not all(v.can_merge(rows) and _type_allows(v, rows) for v in node.inputs):
        return False
    return _type_allows(node.outputs[0], node.inputs[0].aval.ndim - rows)


def _type_allows(value: Value, rows: int) -> bool:
    spec = value.aval.sharding.spec
    inner = (spec[axis] for axis in range(1, len(spec)) if axis != rows)
    return not value.has_pending_sum and not any(inner)


def run(node: Node, operands: Sequence[Any]) -> list[Any]:
    params, aval = dict(node.eqn.params), node.outputs[0].aval
    rows = len(params["dimension_numbers"][0][0])
    params["dimension_numbers"] = ((0,), (0,)), ((), ())
    if params["out_sharding"] is not None:
        params["out_sharding"] = matrices.sharding_of(aval, tuple(x.ndim - rows for x in operands))
    with as_written(node):
        flat = (matrices.merged(x, (rows, x.ndim - rows)) for x in operands)
        return [matrices.like(aval, node.eqn.primitive.bind(*flat, **params))]
