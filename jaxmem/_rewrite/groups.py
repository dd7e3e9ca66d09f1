"""Runs the gradient of a grouped convolution's kernel with groups of features, on a CPU.

JAX writes it with groups of the batch, for which XLA has no kernel there. For a depthwise one, XLA
pairs every channel with every other and masks the result. For any other it takes a plain loop, at
up to hundreds of times the cost.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmem._graph import cpu
from jaxmem._graph.program import Node, Value
from jaxmem._rewrite import convolutions
from jaxmem._rewrite.replay import as_written

_FEW_CHANNELS = 64  # To pair so many takes little memory, and often less time.
# The fast kernel's limits.
_TYPES = (jnp.float32, jnp.bfloat16, jnp.float16)
_HIGHEST_RANK = 5


def applies(node: Node) -> bool:
    if node.name != "conv_general_dilated" or node.eqn.params["batch_group_count"] == 1:
        return False
    (image, kernel), (result,), params = node.inputs, node.outputs, node.eqn.params
    order, count = params["dimension_numbers"], params["batch_group_count"]
    is_depthwise = image.shape[order.lhs_spec[0]] == kernel.shape[order.rhs_spec[0]] == count
    return (
        not (is_depthwise and count <= _FEW_CHANNELS)
        and len(image.shape) <= _HIGHEST_RANK
        and all(
            v.aval.dtype in _TYPES and v.nbytes and _is_whole(v) for v in (image, kernel, result)
        )
    )


def _is_whole(value: Value) -> bool:
    """Merging the groups with a sharded axis would move data between the devices."""
    is_split = value.shape != value.aval.shape or any(value.aval.sharding.spec.partitions)
    return not (is_split or value.has_pending_sum)


def run(node: Node, operands: Sequence[Any]) -> list[Any]:
    count = node.eqn.params["batch_group_count"]
    params = node.eqn.params | {
        "dimension_numbers": cpu.convolution_order(operands[0].ndim),
        "batch_group_count": 1,
        "feature_group_count": count,
        "out_sharding": None,
    }
    *before, after = convolutions.permutations(node)
    with as_written(node):
        image, kernel = map(jax.lax.transpose, operands, before)
        image = jnp.moveaxis(image.reshape(count, -1, *image.shape[1:]), 0, -2)
        result = node.eqn.primitive.bind(image.reshape(*image.shape[:-2], -1), kernel, **params)
        return [jax.lax.transpose(result, np.argsort(after).tolist())]
