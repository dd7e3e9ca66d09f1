"""Traces the sums over a loop's tiles, and the gathers before it. See `_graph/tile_sums.py`."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from jaxmem._graph.program import Value
from jaxmem._graph.shardings import Split
from jaxmem._graph.tile_sums import Sum, ways, without
from jaxmem._rewrite.replay import as_written
from jaxmem._rewrite.substitutes import Substitute
from jaxmem._transfer.barrier import barrier

_OTHERS: dict[str, tuple[Any, Any]] = {
    "reduce_and": (jax.lax.bitwise_and, jax.lax.reduce_and),
    "reduce_max": (jax.lax.max, jax.lax.reduce_max),
    "reduce_min": (jax.lax.min, jax.lax.reduce_min),
    "reduce_or": (jax.lax.bitwise_or, jax.lax.reduce_or),
}
_SCATTER_OPTIONS = "dimension_numbers", "indices_are_sorted", "unique_indices", "mode"


def running_type(total: Sum) -> Any:
    """Of the array in which the terms add up."""
    aval = total.node.outputs[0].aval.update(dtype=total.dtype)
    if not total.operands:
        return aval
    shape = ways(total.node.inputs[0], total.terms[:1]), *aval.shape
    return aval.update(shape=shape, sharding=_typed(aval, total.terms))


def term(total: Sum, operands: Sequence[Any], form: Substitute, start: Any) -> Any:
    """One tile's part of the sum, which is not rounded to 16 bits on its way."""
    node = total.node
    if node.name == "scatter-add":
        return _scattered(total, *operands, is_first=start == 0)
    if node.name != "dot_general":
        operands = [operands[0].astype(total.dtype)]
    elif isinstance(node.eqn.params["precision"], tuple | None):  # An algorithm has its own types.
        node = node.with_params(preferred_element_type=total.dtype)
    if not total.operands:
        return form(node, operands)[0].astype(total.dtype)

    def local(*shards: Any) -> Any:
        params = node.eqn.params | (
            {"out_sharding": None} if "out_sharding" in node.eqn.params else {}
        )
        return node.eqn.primitive.bind(*shards, **params).astype(total.dtype)[None]

    mesh = node.inputs[0].sharding.mesh
    return jax.shard_map(
        local,
        mesh=mesh,
        in_specs=tuple(map(_spec, total.operands)),
        out_specs=_spec(total.terms),
        axis_names=frozenset(mesh.axis_names) - frozenset(mesh.manual_axes),
        check_vma=False,
    )(*map(_retyped, operands, total.operands))


def _scattered(total: Sum, operand: Any, indices: Any, updates: Any, *, is_first: Any) -> Any:
    params = {name: total.node.eqn.params[name] for name in _SCATTER_OPTIONS}
    with as_written(total.node):
        once = jnp.where(is_first, operand.astype(total.dtype), 0)
        made = jax.lax.scatter_add(once, indices, updates.astype(total.dtype), **params)
    return barrier(made)  # XLA would scatter into the running sum, where small updates get lost.


def added(total: Sum, running: Any, new: Any, start: Any) -> Any:
    """`running` is zeros for the tile whose `start` is 0."""
    if total.node.name not in _OTHERS:
        return running + new
    return jnp.where(start == 0, new, _OTHERS[total.node.name][0](running, new))


def finished(total: Sum, running: Any) -> Any:
    aval = total.node.outputs[0].aval
    result = running.astype(aval.dtype)
    if not total.operands:
        return result
    if total.node.name in _OTHERS:
        return _OTHERS[total.node.name][1](result, (0,))
    return jax.lax.reduce_sum(
        result, (0,), out_sharding=aval.sharding if any(aval.sharding.spec) else None
    )


def gathered(value: Value, array: Any, split: Split) -> Any:
    array, mesh = _retyped(array, split), value.sharding.mesh
    if not mesh.auto_axes:
        return array
    automatic = _spec(without(split, {*mesh.explicit_axes}))
    return jax.lax.with_sharding_constraint(array, NamedSharding(mesh, automatic))


def _spec(split: Split) -> PartitionSpec:
    return PartitionSpec(*(names or None for names in split))


def _typed(aval: Any, split: Split) -> Any:
    """What a type shows of that split."""
    mesh = aval.sharding.mesh
    hidden = {name for names in split for name in names} - {*mesh.explicit_axes}
    return aval.sharding.update(spec=_spec(without(split, hidden)))


def _retyped(array: Any, split: Split) -> Any:
    aval = jax.typeof(array)
    is_explicit = aval.sharding.mesh.explicit_axes
    return jax.sharding.reshard(array, _typed(aval, split)) if is_explicit else array
