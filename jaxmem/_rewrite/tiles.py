"""Traces a `Tiled` op as a loop over its tiles."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax

from jaxmem._graph.program import Node
from jaxmem._graph.tiles import Tiled
from jaxmem._rewrite import stacks, substitutes
from jaxmem._rewrite.replay import Scope, as_a_rerun, bind

_SHAPES = {"broadcast_in_dim": "shape", "iota": "shape", "reshape": "new_sizes"}


def run(tiled: Tiled, operands: Sequence[Any], zero: Any) -> list[Any]:
    """`zero` is as for `stacks.room`."""
    axis, count = tiled.axis, tiled.count

    def iterate(index: Any, results: list[Any]) -> list[Any]:
        scope = Scope(zip(tiled.inputs, operands, strict=True))
        for value in (value for value in tiled.inputs if value in axis):
            extent = value.aval.shape[axis[value]] // count
            scope[value] = jax.lax.dynamic_slice_in_dim(
                scope[value], index * extent, extent, axis[value], allow_negative_indices=False
            )
        for node in tiled.whole.nodes:
            form = substitutes.on_any_device(node) or bind
            with as_a_rerun(node in tiled.again):
                (scope[node.outputs[0]],) = form(_for_a_tile(node, tiled), scope.read(node.inputs))
        return [
            jax.lax.dynamic_update_slice_in_dim(
                result,
                scope[value],
                index * scope[value].shape[axis[value]],
                axis[value],
                allow_negative_indices=False,
            )
            for result, value in zip(results, tiled.outputs, strict=True)
        ]

    rooms = [stacks.room(zero, value.aval) for value in tiled.outputs]
    return jax.lax.fori_loop(0, count, iterate, rooms)


def _for_a_tile(node: Node, tiled: Tiled) -> Node:
    (result,) = node.outputs
    if node.name not in _SHAPES or result not in tiled.axis:
        return node
    shape = list(result.aval.shape)
    shape[tiled.axis[result]] //= tiled.count
    params = {**node.eqn.params, _SHAPES[node.name]: tuple(shape)}
    return dataclasses.replace(node, eqn=node.eqn.replace(params=params))
