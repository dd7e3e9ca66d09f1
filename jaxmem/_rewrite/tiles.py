"""Traces a `Tiled` op as a loop over its tiles."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxmem._graph.program import Node, Value
from jaxmem._graph.tiles import Tiled, summed_in
from jaxmem._rewrite import stacks, substitutes
from jaxmem._rewrite.replay import Scope, as_a_rerun, as_written, bind
from jaxmem._rewrite.substitutes import Substitute

_SHAPES = {
    "broadcast_in_dim": "shape",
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
    axis, sums = tiled.axis, tiled.sums

    def iterate(index: Any, results: list[Any]) -> list[Any]:
        scope = Scope(zip(tiled.inputs, operands, strict=True))
        for value in (value for value in tiled.inputs if value in axis):
            extent = _extent(value, tiled)
            scope[value] = jax.lax.dynamic_slice_in_dim(
                scope[value], index * extent, extent, axis[value], allow_negative_indices=False
            )
        for node in tiled.whole.nodes:
            (value,), given = node.outputs, scope.read(node.inputs)
            with as_a_rerun(node in tiled.again):
                if value in sums:
                    scope[value] = _term(node, given, (substitute and substitute(node)) or bind)
                elif node.name == "iota" and axis.get(value) == node.eqn.params["dimension"]:
                    scope[value] = _counted_on(
                        _for_a_tile(node, tiled), index * _extent(value, tiled)
                    )
                else:
                    form = substitutes.on_any_device(node) or bind
                    (scope[value],) = form(_for_a_tile(node, tiled), given)
        return [
            result + scope[value]
            if value in sums
            else jax.lax.dynamic_update_slice_in_dim(
                result,
                scope[value],
                index * _extent(value, tiled),
                axis[value],
                allow_negative_indices=False,
            )
            for result, value in zip(results, tiled.outputs, strict=True)
        ]

    avals = (v.aval.update(dtype=summed_in(v)) if v in sums else v.aval for v in tiled.outputs)
    results = jax.lax.fori_loop(0, tiled.count, iterate, [stacks.room(zero, a) for a in avals])
    return [
        result if result.dtype == value.aval.dtype else result.astype(value.aval.dtype)
        for result, value in zip(results, tiled.outputs, strict=True)
    ]


def _extent(value: Value, tiled: Tiled) -> int:
    return value.aval.shape[tiled.axis[value]] // tiled.count


def _term(node: Node, operands: Sequence[Any], form: Substitute) -> Any:
    """One tile's part of a sum, which is not rounded to 16 bits on its way."""
    dtype = summed_in(node.outputs[0])
    if node.name == "reduce_sum":
        operands = [operands[0].astype(dtype)]
    elif isinstance(node.eqn.params["precision"], tuple | None):  # An algorithm has its own types.
        node = _with(node, preferred_element_type=dtype)
    return form(node, operands)[0].astype(dtype)


def _counted_on(iota: Node, start: Any) -> Any:
    (counts,) = bind(_with(iota, dtype=jax.numpy.dtype("int32")), [])
    with as_written(iota):
        return (counts + start).astype(iota.outputs[0].aval.dtype)


def _for_a_tile(node: Node, tiled: Tiled) -> Node:
    # A gather takes all of an axis that it does not index, or one element of each row.
    name = "slice_sizes" if node.name == "gather" else _SHAPES.get(node.name)
    value = node.inputs[0] if node.name == "gather" else node.outputs[0]
    if name is None or value not in tiled.axis:
        return node
    shape = list(node.eqn.params[name])
    shape[tiled.axis[value]] = min(shape[tiled.axis[value]], _extent(value, tiled))
    return _with(node, **{name: tuple(shape)})


def _with(node: Node, **params: Any) -> Node:
    return dataclasses.replace(node, eqn=node.eqn.replace(params={**node.eqn.params, **params}))
