"""Finds the constants that JAX leaves for XLA to work out, such as a derivative's exponent."""

import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxmem._graph.bodies import Role, entering
from jaxmem._graph.program import Program, Value

_LARGEST = 2**53  # NumPy cannot cast all of Python's integers.
_OPS: dict[str, Callable[..., float]] = {
    "broadcast_in_dim": operator.pos,
    "convert_element_type": operator.pos,
    "eq": operator.eq,
    "pvary": operator.pos,
    "select_n": lambda which, *cases: cases[min(max(which, 0), len(cases) - 1)],
    "sub": operator.sub,
}


def mark(program: Program) -> None:
    """Sets `Value.number`, in the bodies too: JAX lifts such work out of a scan."""
    for node in program.nodes:
        if node.name in _OPS and None not in (operands := list(map(of, node.inputs))):
            (result,) = node.outputs
            result.number = _if_exact(_OPS[node.name](*operands), result)
    for node in program.nodes:
        for at, body in enumerate(node.inside):
            for inner, outer, role in entering(node, at):
                if role == Role.WHOLE:
                    inner.number = of(outer)
            mark(body)


def of(value: Value) -> float | None:
    """What each of its elements is, if that is known."""
    # An array of JAX's may be a tracer, or lie on another process's device.
    if value.constant is None or isinstance(value.constant, jax.Array) or not _is_real(value):
        return value.number
    return None if value.aval.shape else np.asarray(value.constant, value.aval.dtype).item()


def _if_exact(number: float, result: Value) -> float | None:
    """How to round is left to XLA."""
    if not (_is_real(result) and abs(number) <= _LARGEST):
        return None
    with np.errstate(all="ignore"):
        held: float = np.asarray(number).astype(result.aval.dtype).item()
    return held if held == number else None


def _is_real(value: Value) -> bool:
    kinds = jnp.bool_, jnp.integer, jnp.floating
    return value.is_array and any(jnp.issubdtype(value.aval.dtype, kind) for kind in kinds)
