"""A scan whose stacks are made, and whose rows are read, no earlier than they are needed.

On a CPU, `lax.scan` starts its outputs from a constant, so XLA makes the stacks of all a step's
loops at its very start. A `zero` that came through a barrier prevents that, and None allows it.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmem import _compat
from jaxmem._rewrite.replay import zeros_of


@dataclasses.dataclass(frozen=True, eq=False)
class Row:
    """A row in its stack, which a body reads or writes itself. The loop fills in the `index`."""

    stack: Any
    index: Any = None


def by_row(stack: Any) -> Any:
    """What is no array of numbers on the device stays as it is, for the loop to handle."""
    return Row(stack) if isinstance(stack, jax.Array) and is_plain(jax.typeof(stack)) else stack


def row(array: Any, index: Any) -> Any:
    if isinstance(array, Row):
        return Row(array.stack, index)
    if array.dtype == jax.dtypes.float0:
        return np.zeros(array.shape[1:], array.dtype)
    return jax.lax.dynamic_index_in_dim(array, index, keepdims=False, allow_negative_indices=False)


def with_row(array: Any, new: Any, index: Any) -> Any:
    if isinstance(new, Row):
        return new.stack
    if array.dtype == jax.dtypes.float0:
        return array
    return jax.lax.dynamic_update_index_in_dim(array, new, index, 0, allow_negative_indices=False)


def room(zero: Any, aval: Any) -> Any:
    zeros = zeros_of(aval)
    return zeros if zero is None or not is_plain(aval) else jax.lax.full_like(zeros, zero)


def scan(
    zero: Any,
    body: Callable[..., Any],
    init: Any,
    xs: Any,
    length: int,
    reverse: bool,
    unroll: int = 1,
) -> Any:
    """As `lax.scan`, but `xs` may hold `Row`s."""
    leaves, structure = jax.tree.flatten(xs)
    late = {at: leaf for at, leaf in enumerate(leaves) if isinstance(leaf, Row)}
    if not late:
        return _scan(zero, body, init, xs, length, reverse, unroll)

    def counted(state: Any, rows: list[Any]) -> Any:
        index, carry = state
        rows = [row(late[at], index) if at in late else given for at, given in enumerate(rows)]
        carry, outputs = body(carry, jax.tree.unflatten(structure, rows))
        return (index + (-1 if reverse else 1), carry), outputs

    others = [None if at in late else leaf for at, leaf in enumerate(leaves)]
    start = np.int32(length - 1 if reverse else 0), init
    (_, carry), stacked = _scan(zero, counted, start, others, length, reverse, unroll)
    return carry, stacked


def _scan(
    zero: Any, body: Callable[..., Any], init: Any, xs: Any, length: int, reverse: bool, unroll: int
) -> Any:
    if zero is None:
        return jax.lax.scan(body, init, xs, length, reverse, unroll)
    first = jax.tree.map(lambda array: row(array, 0), xs)
    closed, shapes = jax.make_jaxpr(body, return_shape=True)(init, first)
    jaxpr, consts = _compat.open_jaxpr(closed)
    whole = jax.tree.structure(shapes)
    avals, layout = jax.tree.flatten(jax.tree.unflatten(whole, closed.out_avals)[1])
    stacks = {
        at: jax.lax.broadcast(room(zero, aval), (length,))
        for at, aval in enumerate(avals)
        if is_plain(aval)
    }

    def iterate(state: Any, rows: Any) -> Any:
        index, carry, stacks = state
        results = jax.core.eval_jaxpr(jaxpr, consts, *jax.tree.leaves((carry, rows)))
        carry, rows = jax.tree.unflatten(whole, results)
        others = dict(enumerate(jax.tree.leaves(rows)))
        stacks = {at: with_row(stack, others.pop(at), index) for at, stack in stacks.items()}
        return (index + (-1 if reverse else 1), carry, stacks), others

    start = np.int32(length - 1 if reverse else 0), init, stacks
    (_, carry, stacks), others = jax.lax.scan(iterate, start, xs, length, reverse, unroll)
    return carry, jax.tree.unflatten(layout, [(stacks | others)[at] for at in range(len(avals))])


def is_plain(aval: Any) -> bool:
    is_number = aval.dtype == bool or jnp.issubdtype(aval.dtype, jnp.number)
    return is_number and aval.memory_space == jax.memory.Space.Device
