"""Runs an op that needs arrays of indices inside a branch, on a CPU.

Those depend on nothing, so XLA would make them for all of a step's sorts and pools at the very
start. What a branch holds is made when the branch runs.
"""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxmem._graph.program import Node, Value
from jaxmem._rewrite.replay import Scope, bind, zeros_of

_LARGE = 2**16


def applies(node: Node) -> bool:
    if node.name == "sort":
        return any(value.nbytes >= _LARGE and _is_iota(value) for value in node.inputs)
    return node.name == "select_and_scatter_add" and node.outputs[0].nbytes >= _LARGE


def _is_iota(value: Value) -> bool:
    node = value.node
    return node is not None and (
        node.name == "iota" or (node.name == "pvary" and _is_iota(node.inputs[0]))
    )


def run(node: Node, operands: Sequence[Any]) -> list[Any]:
    given = {v: x for v, x in zip(node.inputs, operands, strict=True) if not _is_iota(v)}
    return jax.lax.cond(
        jax.lax.optimization_barrier(np.True_),
        lambda: bind(node, Scope(given).read(node.inputs)),
        lambda: [zeros_of(value.aval) for value in node.outputs],
    )
