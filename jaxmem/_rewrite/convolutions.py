"""Runs a convolution inside a loop or a branch in NHWC and HWIO order, on a CPU.

Only that order has a fast kernel, and XLA converts to it only at the top level of a program. No
gradient is in that order, so elsewhere it takes 10 to 40 times as long.
"""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxmem._graph import cpu
from jaxmem._graph.program import Node
from jaxmem._rewrite.replay import as_written

_FEWEST_PAIRS = 16  # Of an input and an output channel in a group. Below it, a plain loop wins.


def applies(node: Node) -> bool:
    if node.name != "conv_general_dilated" or not cpu.transposed(node):
        return False
    params = node.eqn.params
    outputs, inputs = (node.inputs[1].shape[at] for at in params["dimension_numbers"].rhs_spec[:2])
    return inputs * outputs >= _FEWEST_PAIRS * params["feature_group_count"] and any(
        eqn.primitive.name in ("scan", "while", "cond") for eqn in node.callers
    )


def permutations(node: Node) -> list[list[int]]:
    """Those that put the image, the kernel and the result in the fast order."""
    wanted = cpu.convolution_order(len(node.outputs[0].shape))
    return [
        [given[at] for at in np.argsort(order)]
        for given, order in zip(node.eqn.params["dimension_numbers"], wanted, strict=True)
    ]


def run(node: Node, operands: Sequence[Any]) -> list[Any]:
    params = node.eqn.params | {"dimension_numbers": cpu.convolution_order(operands[0].ndim)}
    *before, after = permutations(node)
    if params["out_sharding"] is not None:
        sharding = node.outputs[0].aval.sharding
        spec = sharding.spec.update(partitions=[sharding.spec[axis] for axis in after])
        params["out_sharding"] = sharding.update(spec=spec)
    with as_written(node):
        result = node.eqn.primitive.bind(*map(jax.lax.transpose, operands, before), **params)
        return [jax.lax.transpose(result, np.argsort(after).tolist())]
