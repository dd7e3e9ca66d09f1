"""Binds a program's equations again."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import source_info_util
from jax.interpreters import ad

from jaxmem._graph import purity
from jaxmem._graph.program import Node, Value
from jaxmem._transfer.agreement import Agreement


@contextlib.contextmanager
def as_written(node: Node) -> Iterator[None]:
    """Gives what is traced inside the node's source line, name stack and settings."""
    stack = source_info_util.current_name_stack() + node.stack
    traceback = node.eqn.source_info.traceback
    with source_info_util.user_context(traceback, name_stack=stack), node.eqn.ctx.manager:
        yield


def as_a_rerun(is_one: bool) -> contextlib.AbstractContextManager[Any]:
    """JAX's own name for it, by which profiles and an outer `fit` know a rerun."""
    return jax.named_scope("rematted_computation") if is_one else contextlib.nullcontext()


def bind(node: Node, operands: Sequence[Any]) -> list[Any]:
    primitive = node.eqn.primitive
    with as_written(node):
        result = primitive.bind(*operands, **primitive.get_bind_params(node.eqn.params))
    # In JAX 0.10, a `shard_map` gives a tree that cannot be indexed.
    return list(result) if primitive.multiple_results else [result]


def bind_if_sound(
    node: Node, operands: Sequence[Any], agreement: Agreement | None
) -> Sequence[Any]:
    """Skips an effect whose operands may be spoilt. A Ref is lost then, as a donated array is."""
    is_on_a_ref = not all(
        v.is_array for v in (*node.outputs, *(() if node.bodies else node.inputs))
    )
    has_effect = not is_on_a_ref and purity.has_effect(node.eqn)
    if not (has_effect and agreement and agreement.can_skip(node.eqn)):
        return bind(node, operands)
    return jax.lax.cond(
        agreement.is_sound(operands),
        lambda: bind(node, operands),
        lambda: [zeros_of(var.aval) for var in node.eqn.outvars],
    )


def zeros_of(aval: Any) -> Any:
    if not jnp.issubdtype(aval.dtype, jax.dtypes.extended):
        return ad.zeros_like_aval(aval)
    # For keys, that would give their tangents' type.
    zeros = jnp.zeros(
        aval.shape, aval.dtype, out_sharding=aval.sharding if any(aval.sharding.spec) else None
    )
    return jax.lax.pcast(zeros, tuple(aval.manual_axis_type.varying), to="varying")


class Scope(dict[Value, Any]):
    """The arrays that one kernel reads. It makes constants and views of them on demand."""

    def __missing__(self, value: Value) -> Any:
        if value.node is None:
            if value.constant is None:
                raise KeyError(value)
            return value.constant
        (self[value],) = bind(value.node, self.read(value.node.inputs))
        return self[value]

    def read(self, values: Sequence[Value]) -> list[Any]:
        return [self[value] for value in values]
