"""Traces a `Tiled` op as a loop over its tiles."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxmem._graph.program import Node, Value
from jaxmem._graph.tiles import Tiled
from jaxmem._rewrite import matrices, stacks, substitutes, tile_sums
from jaxmem._rewrite.replay import Scope, as_a_rerun, as_written, bind, with_params
from jaxmem._rewrite.substitutes import Substitute

_SHAPES = {
    "broadcast_in_dim": "shape",
    "gather": "slice_sizes",
    "iota": "shape",
    "reshape": "new_sizes",
    "slice": "limit_indices",
}


def run(
    tiled: Tiled,
    operands: Sequence[Any],
    zero: Any,
    substitute: Callable[[Node], Substitute | None] | None,
) -> list[Any]:
    """`zero` is as for `stacks.room`."""
    given, sums = dict(zip(tiled.inputs, operands, strict=True)), tiled.sums
    for value, split in tiled.gathered.items():
        given[value] = tile_sums.gathered(value, given[value], split)

    def iterate(index: Any, results: list[Any]) -> list[Any]:
        scope = Scope(given)
        for value in (value for value in tiled.inputs if value in tiled.axis):
            scope[value] = _read(tiled, value, scope[value], index)
        for node in tiled.whole.nodes:
            (value,), arrays = node.outputs, scope.read(node.inputs)
            with as_a_rerun(node in tiled.again):
                if value in sums:
                    form = substitute and substitute(node)
                    scope[value] = tile_sums.term(sums[value], arrays, form or bind)
                else:
                    scope[value] = _run_on_a_tile(tiled, node, arrays, index)
        return [
            result + scope[v] if v in sums else _written(tiled, v, result, scope[v], index)
            for result, v in zip(results, tiled.outputs, strict=True)
        ]

    avals = (tile_sums.running_type(sums[v]) if v in sums else v.aval for v in tiled.outputs)
    results = jax.lax.fori_loop(0, tiled.count, iterate, [stacks.room(zero, a) for a in avals])
    return [
        tile_sums.finished(sums[value], result) if value in sums else result
        for result, value in zip(results, tiled.outputs, strict=True)
    ]


def _read(tiled: Tiled, value: Value, array: Any, index: Any) -> Any:
    blocks, axis = _in_blocks(tiled, value, array)
    extent = blocks.shape[axis] // tiled.count
    tile = jax.lax.dynamic_slice_in_dim(
        blocks, index * extent, extent, axis, allow_negative_indices=False
    )
    return _joined(tiled, value, tile)


def _written(tiled: Tiled, value: Value, array: Any, tile: Any, index: Any) -> Any:
    (blocks, axis), (parts, _) = (_in_blocks(tiled, value, each) for each in (array, tile))
    blocks = jax.lax.dynamic_update_slice_in_dim(
        blocks, parts, index * parts.shape[axis], axis, allow_negative_indices=False
    )
    return _joined(tiled, value, blocks)


def _in_blocks(tiled: Tiled, value: Value, array: Any) -> tuple[Any, int]:
    """With an axis for the `blocks` if there are several, and the axis that is left to cut."""
    axis = tiled.axis[value]
    if tiled.blocks == 1:
        return array, axis
    return matrices.parted(array, axis, tiled.blocks), axis + 1


def _joined(tiled: Tiled, value: Value, blocks: Any) -> Any:
    form = tuple(1 + (at == tiled.axis[value]) for at in range(value.aval.ndim))
    return blocks if tiled.blocks == 1 else matrices.merged(blocks, form)


def _run_on_a_tile(tiled: Tiled, node: Node, operands: Sequence[Any], index: Any) -> Any:
    # A gather's shape is that of what it takes of its operand: all of an axis, or one element.
    value = node.inputs[0] if node.name == "gather" else node.outputs[0]
    if node.name not in _SHAPES or value not in tiled.axis:
        return (substitutes.on_any_device(node) or bind)(node, operands)[0]
    axis, shape = tiled.axis[value], list(node.eqn.params[_SHAPES[node.name]])
    shape[axis] = min(shape[axis], value.aval.shape[axis] // tiled.count)
    node = with_params(node, **{_SHAPES[node.name]: tuple(shape)})
    if node.name != "iota" or node.eqn.params["dimension"] != axis:
        return bind(node, operands)[0]
    (counts,), extent = (
        bind(with_params(node, dtype=np.dtype("int32")), []),
        shape[axis] // tiled.blocks,
    )
    with as_written(node):
        earlier_tiles = counts // extent * (tiled.count - 1) + index
        return (counts + earlier_tiles * extent).astype(value.aval.dtype)
