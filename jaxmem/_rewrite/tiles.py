"""Traces a `Tiled` op as a loop over its tiles."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxmem._graph import comparisons, draws, noise
from jaxmem._graph.folding import Tiled
from jaxmem._graph.program import Node, Value
from jaxmem._graph.tile_cuts import Cut
from jaxmem._rewrite import matrices, stacks, substitutes, tile_sums
from jaxmem._rewrite.replay import Scope, as_a_rerun, as_written, bind
from jaxmem._rewrite.substitutes import Substitute
from jaxmem._transfer.barrier import barrier

_SHAPES = {
    "broadcast_in_dim": "shape",
    "gather": "slice_sizes",
    "iota": "shape",
    "reshape": "new_sizes",
    "slice": "limit_indices",
}


@dataclasses.dataclass(frozen=True)
class _Tile:
    """In the units of `Cut`."""

    cut: Cut
    start: Any
    size: int

    def place(self, value: Value) -> tuple[Any, int]:
        """Its start and its extent in each of the value's blocks."""
        unit = value.aval.shape[self.cut.axis[value]] // (self.cut.blocks * self.cut.units)
        return self.start * unit, self.size * unit

    def read(self, value: Value, array: Any) -> Any:
        blocks, axis = self._in_blocks(value, array)
        part = jax.lax.dynamic_slice_in_dim(
            blocks, *self.place(value), axis, allow_negative_indices=False
        )
        return self._joined(value, part)

    def written(self, value: Value, array: Any, new: Any) -> Any:
        (blocks, axis), (part, _) = self._in_blocks(value, array), self._in_blocks(value, new)
        blocks = jax.lax.dynamic_update_slice_in_dim(
            blocks, part, self.place(value)[0], axis, allow_negative_indices=False
        )
        return self._joined(value, blocks)

    def _in_blocks(self, value: Value, array: Any) -> tuple[Any, int]:
        """With an axis for the blocks if there are several, and the axis that is left to cut."""
        axis, blocks = self.cut.axis[value], self.cut.blocks
        return (array, axis) if blocks == 1 else (matrices.parted(array, axis, blocks), axis + 1)

    def _joined(self, value: Value, array: Any) -> Any:
        form = tuple(1 + (at == self.cut.axis[value]) for at in range(value.aval.ndim))
        return array if self.cut.blocks == 1 else matrices.merged(array, form)

    def run(self, node: Node, operands: Sequence[Any]) -> Any:
        # A gather's shape is that of what it takes of its operand: all of an axis, or one element.
        value = node.inputs[0] if node.name == "gather" else node.outputs[0]
        if noise.is_bits(node) and value in self.cut.axis:
            return self._bits(node, *operands)
        if node.name not in _SHAPES or value not in self.cut.axis:
            return (substitutes.on_any_device(node) or bind)(node, operands)[0]
        axis, (_, extent) = self.cut.axis[value], self.place(value)
        shape = list(node.eqn.params[_SHAPES[node.name]])
        shape[axis] = min(shape[axis], extent * self.cut.blocks)
        node = node.with_params(**{_SHAPES[node.name]: tuple(shape)})
        if node.name != "iota" or node.eqn.params["dimension"] != axis:
            return bind(node, operands)[0]
        (counts,) = bind(node.with_params(dtype=np.dtype("int32")), [])
        with as_written(node):
            return self._in_the_whole(value, counts).astype(value.aval.dtype)

    def _in_the_whole(self, value: Value, counts: Any) -> Any:
        """Where the elements are that have those places along the tile's axis."""
        start, extent = self.place(value)
        if self.cut.blocks > 1:
            skipped = value.aval.shape[self.cut.axis[value]] // self.cut.blocks - extent
            counts += counts // extent * skipped
        return start + counts

    def _bits(self, node: Node, keys: Any) -> Any:
        (value,), axis = node.outputs, self.cut.axis[node.outputs[0]]
        shape = list(value.aval.shape)
        shape[axis] = self.place(value)[1] * self.cut.blocks
        with as_written(node):
            places = [jax.lax.iota("int32", extent) for extent in shape]
            places[axis] = self._in_the_whole(value, places[axis])
            return draws.bits(keys, places, value.aval)


def run(
    tiled: Tiled,
    operands: Sequence[Any],
    zero: Any,
    substitute: Callable[[Node], Substitute | None] | None,
) -> list[Any]:
    """`zero` is as for `stacks.room`."""
    given, cut, sums = dict(zip(tiled.inputs, operands, strict=True)), tiled.cut, tiled.sums
    for value, split in tiled.gathered.items():
        given[value] = tile_sums.gathered(value, given[value], split)
    # XLA might fuse `x` into `max(x)` and into `x == max(x)`, and round it in two ways.
    compared = {value for chain in comparisons.chains(tiled.whole) for value in chain}

    def add(tile: _Tile, results: list[Any]) -> list[Any]:
        scope = Scope({v: tile.read(v, x) if v in cut.axis else x for v, x in given.items()})
        for node in tiled.whole.nodes:
            (value,), arrays = node.outputs, scope.read(node.inputs)
            with as_a_rerun(node in tiled.again):
                if value in sums:
                    form = substitute and substitute(node)
                    made = tile_sums.term(sums[value], arrays, form or bind, tile.start)
                else:
                    made = tile.run(node, arrays)
            scope[value] = barrier(made) if value in compared else made
        return [
            tile_sums.added(sums[value], result, scope[value], tile.start)
            if value in sums
            else tile.written(value, result, scope[value])
            for result, value in zip(results, tiled.outputs, strict=True)
        ]

    def iterate(index: Any, results: list[Any]) -> list[Any]:
        return add(_Tile(cut, left_over + index * cut.size, cut.size), results)

    avals = (tile_sums.running_type(sums[v]) if v in sums else v.aval for v in tiled.outputs)
    results = [stacks.room(zero, aval) for aval in avals]
    if left_over := cut.units % cut.size:
        results = add(_Tile(cut, 0, left_over), results)
    results = jax.lax.fori_loop(0, cut.count, iterate, results)
    return [
        tile_sums.finished(sums[value], result) if value in sums else result
        for result, value in zip(results, tiled.outputs, strict=True)
    ]
