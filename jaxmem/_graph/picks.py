"""The gradient of picking one element of each row, such as a label's logit, as an elementwise op.

JAX makes it a scatter, which needs its whole operand in memory. With logits cast up for the loss,
that is one more array of twice their size. A comparison with each element's place melts into the
softmax's gradient and the cast back, which can then write over the logits. That is on a GPU: a CPU
writes the softmax out for its sums in any case.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxmem._graph import aliases, numbers, primitives
from jaxmem._graph.aliases import Alias
from jaxmem._graph.program import Node, Program, Value
from jaxmem._planner.graph import Kind


def rename(program: Program, phase: dict[Node, int]) -> tuple[Program, dict[Node, int]]:
    """Returns copies, as `aliases.rename` does."""
    makers: dict[Value, Node] = {}

    def recorded(node: Node) -> Node:
        new = _renamed(node, makers)
        makers.update(dict.fromkeys(node.outputs, new))
        return new

    return aliases.rename(program, phase, recorded)


def _renamed(node: Node, makers: Mapping[Value, Node]) -> Node:
    sets = node.name == "scatter" and node.eqn.params["update_jaxpr"] is None
    is_gradient = node.level and (sets or node.name == "scatter-add")
    if not (is_gradient and _is_written_anyway(node, makers) and (picked := _picked(node))):
        return node
    (operand, _, updates), (axis, index) = node.inputs, picked
    extent = operand.aval.shape[axis]
    if updates.aval.size * extent != operand.aval.size or extent > jnp.iinfo(index.aval.dtype).max:
        return node
    clips = node.eqn.params["mode"] == lax.GatherScatterMode.CLIP
    params = {"axis": axis, "adds": not sets, "clips": clips}
    new = _put_in_rows_p.replacing(node, params=params)
    return dataclasses.replace(new, inputs=[operand, index, updates])


def _is_written_anyway(scatter: Node, makers: Mapping[Value, Node]) -> bool:
    """Into an array that is there already, such as a loop's sum, a scatter writes far less."""
    operand = scatter.inputs[0]
    base = primitives.base(operand)
    if not (operand.nbytes and primitives.is_float(operand)) or operand.has_pending_sum:
        return False
    if maker := makers.get(base):
        return maker.level == scatter.level and primitives.kind(maker) <= Kind.DEAR
    return base.constant is not None


def _picked(scatter: Node) -> tuple[int, Value] | None:
    """The axis that is indexed and its index, if the updates go to all rows in their order."""
    operand, indices, _ = scatter.inputs
    dims = scatter.eqn.params["dimension_numbers"]
    # For the axes of the operand, those of the indices that they go along.
    along = dict(zip(dims.operand_batching_dims, dims.scatter_indices_batching_dims, strict=True))
    given = columns(indices)
    if len(given) != len(dims.scatter_dims_to_operand_dims) or not indices.aval.size:
        return None
    picks = []
    for axis, column in zip(dims.scatter_dims_to_operand_dims, given, strict=True):
        counted = counted_axis(column)
        if counted is not None and column.aval.shape[counted] == operand.aval.shape[axis]:
            along[axis] = counted
        else:
            picks.append((int(axis), column))
    if len(picks) != 1:
        return None
    ((axis, index),) = picks
    rows = [along.get(at) for at in long_axes(operand.aval.shape) if at != axis]
    # As in `take(0)` after a pick. Left a scatter, it would part the softmax from the pick.
    drops_axis = operand.aval.shape[axis] == index.aval.size == 1
    return (axis, index) if drops_axis or rows == long_axes(index.aval.shape) else None


def columns(indices: Value) -> list[Value]:
    node, last = indices.node, indices.aval.ndim - 1
    is_joined = node and node.name == "concatenate" and node.eqn.params["dimension"] == last
    return node.inputs if node and is_joined else [indices]


def counted_axis(index: Value) -> int | None:
    """The axis along which it is 0, 1, 2 and so on, as for `x[jnp.arange(n), labels]`."""
    node = index.node
    if node is None:
        return None
    if node.name == "iota":
        axis = node.eqn.params["dimension"]
        return axis if index.aval.shape[axis] <= jnp.iinfo(index.aval.dtype).max else None
    if node.name == "broadcast_in_dim" and (inner := counted_axis(node.inputs[0])) is not None:
        axis = node.eqn.params["broadcast_dimensions"][inner]
        return axis if index.aval.shape[axis] == node.inputs[0].aval.shape[inner] else None
    if node.name == "select_n" and (test := node.inputs[0].node) and test.name == "lt":
        # This is how JAX lets a negative index count from the end.
        is_wrap = test.inputs[0] is node.inputs[1] and numbers.of(test.inputs[1]) == 0
        return counted_axis(node.inputs[1]) if is_wrap else None
    return None


def long_axes(shape: tuple[int, ...]) -> list[int]:
    return [axis for axis, extent in enumerate(shape) if extent > 1]


def _put_in_rows(
    operand: Any, index: Any, updates: Any, *, axis: int, adds: bool, clips: bool
) -> Any:
    shape, sharding = operand.shape, jax.typeof(operand).sharding
    sharding = sharding if any(sharding.spec) else None
    rows = [at for at in long_axes(shape) if at != axis]

    def spread(array: Any) -> Any:
        array = jnp.squeeze(array)
        return lax.broadcast_in_dim(array, shape, rows[: array.ndim], out_sharding=sharding)

    index = jnp.clip(index, 0, shape[axis] - 1) if clips else index
    places = lax.broadcasted_iota(index.dtype, shape, axis, out_sharding=sharding)
    new = operand + spread(updates) if adds else spread(updates)
    return lax.select(places == spread(index), new, operand)


_put_in_rows_p = Alias("put_in_rows", _put_in_rows)
