"""Writes a sigmoid out, so that its ones can pass a barrier: see `fills.py`.

JAX lowers it to `1 / (1 + exp(-x))` with one array of ones. Since that is read twice, a CPU's
reduction would take it in full, and there would be one for each shape through the whole step.
"""

import weakref
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmem._graph.program import Node, Value
from jaxmem._rewrite.replay import Scope, as_written

_ONES = weakref.WeakKeyDictionary[Node, list[Value]]()


def applies(node: Node) -> bool:
    """For another type or accuracy, JAX may take another formula."""
    return (
        node.name == "logistic"
        and node.outputs[0].aval.dtype == np.float32
        and not node.outputs[0].aval.weak_type
        and node.eqn.params["accuracy"] is None
    )


def ones(node: Node) -> list[Value]:
    """Two of its own, so that each is read once."""
    aval = jax.core.ShapedArray((), np.float32)
    return _ONES.setdefault(node, [Value(aval, constant=np.float32(1)) for _ in range(2)])


def has_ones(node: Node, scope: Scope) -> bool:
    return applies(node) and ones(node)[0] in scope


def run(node: Node, scope: Scope) -> list[Any]:
    x, above, below = scope.read([*node.inputs, *ones(node)])
    with as_written(node):
        return [above / (below + jnp.exp(-x))]
