"""The axes along which a gather or a scatter treats each row alike, as to pick a label's logit."""

import dataclasses
from collections.abc import Sequence

from jaxmem._graph import picks, primitives
from jaxmem._graph.program import Node

NAMES = primitives.names("gather put_in_rows scatter scatter-add")

_Places = Sequence[Sequence[int | None]]


def places(node: Node) -> _Places:
    """For each axis of each operand, the result's axis that it becomes, if there is one."""
    if node.name == "put_in_rows":
        found = _of_a_put(node)
    else:
        found = _of_a_gather(node) if node.name == "gather" else _of_a_scatter(node)
    return [
        [own.get(at) for at in range(value.aval.ndim)]
        for value, own in zip(node.inputs, found, strict=True)
    ]


def _of_a_put(node: Node) -> list[dict[int, int]]:
    shape, axis = node.inputs[0].aval.shape, node.eqn.params["axis"]
    rows = [at for at in picks.long_axes(shape) if at != axis]
    given = (picks.long_axes(value.aval.shape) for value in node.inputs[1:])
    return [{at: at for at in rows}, *(dict(zip(own, rows, strict=False)) for own in given)]


def _of_a_gather(node: Node) -> list[dict[int, int]]:
    (operand, _), (result,) = node.inputs, node.outputs
    dims, sizes = node.eqn.params["dimension_numbers"], node.eqn.params["slice_sizes"]
    of_indices = dict(enumerate(at for at in range(result.aval.ndim) if at not in dims.offset_dims))
    along = zip(dims.operand_batching_dims, dims.start_indices_batching_dims, strict=True)
    of_operand = {at: of_indices[other] for at, other in along}
    lost = (*dims.collapsed_slice_dims, *dims.operand_batching_dims)
    windows = [at for at in range(operand.aval.ndim) if at not in lost]
    for at, place in zip(windows, dims.offset_dims, strict=True):
        if sizes[at] == operand.aval.shape[at] and at not in dims.start_index_map:
            of_operand[at] = place
    return [of_operand, of_indices]


def summed(scatter: Node) -> list[tuple[int, int]]:
    """The axes along which updates may meet in one element: that of the indices, and their own."""
    batching = scatter.eqn.params["dimension_numbers"].scatter_indices_batching_dims
    return [(at, own) for at, own in enumerate(_scattered(scatter)) if at not in batching]


def _scattered(scatter: Node) -> list[int]:
    """The updates' axes that go with those of the indices."""
    windows = scatter.eqn.params["dimension_numbers"].update_window_dims
    return [at for at in range(scatter.inputs[2].aval.ndim) if at not in windows]


def _of_a_scatter(node: Node) -> list[dict[int, int]]:
    (operand, _, updates), dims = node.inputs, node.eqn.params["dimension_numbers"]
    along = zip(dims.scatter_indices_batching_dims, dims.operand_batching_dims, strict=True)
    of_indices = dict(along)
    of_updates = {_scattered(node)[at]: place for at, place in of_indices.items()}
    lost = (*dims.inserted_window_dims, *dims.operand_batching_dims)
    windows = [at for at in range(operand.aval.ndim) if at not in lost]
    for at, place in zip(dims.update_window_dims, windows, strict=True):
        is_whole = updates.aval.shape[at] == operand.aval.shape[place]
        if is_whole and place not in dims.scatter_dims_to_operand_dims:
            of_updates[at] = place
    return [{place: place for place in of_updates.values()}, of_indices, of_updates]


def batched(node: Node) -> Node:
    """`x[jnp.arange(n), labels]` or its gradient as `take_along_axis` has it, which counts no rows.

    Any other node stays as it is.
    """
    if node.name not in ("gather", "scatter", "scatter-add"):
        return node
    (operand, indices, *rest), params = node.inputs, node.eqn.params
    fields = _GATHER_FIELDS if node.name == "gather" else _SCATTER_FIELDS
    indexed, dropped, own, others = (getattr(params["dimension_numbers"], f) for f in fields)
    columns = picks.columns(indices)
    if len(columns) != len(indexed):
        return node
    along, picked = dict(zip(own, others, strict=True)), []
    for axis, column in zip(indexed, columns, strict=True):
        counted = picks.counted_axis(column)
        is_new = counted is not None and counted not in (*along.values(), column.aval.ndim - 1)
        if is_new and axis in dropped and column.aval.shape[counted] == operand.aval.shape[axis]:
            along[axis] = counted
        else:
            picked.append((axis, column))
    if len(picked) != 1 or len(columns) == 1:
        return node
    ((axis, column),), rows = picked, sorted(along)
    changes = (axis,), [at for at in dropped if at not in along], rows, map(along.get, rows)
    dims = params["dimension_numbers"]._replace(
        **dict(zip(fields, map(tuple, changes), strict=True))
    )
    node = node.with_params(dimension_numbers=dims, indices_are_sorted=False)
    return dataclasses.replace(node, inputs=[operand, column, *rest])


_GATHER_FIELDS = (
    "start_index_map",
    "collapsed_slice_dims",
    "operand_batching_dims",
    "start_indices_batching_dims",
)
_SCATTER_FIELDS = (
    "scatter_dims_to_operand_dims",
    "inserted_window_dims",
    "operand_batching_dims",
    "scatter_indices_batching_dims",
)
