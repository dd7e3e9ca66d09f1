"""All that jaxmem knows of the differences between JAX's versions."""

import functools
import re
import traceback
from collections.abc import Iterable, Iterator, Sequence
from itertools import repeat
from typing import Any

import jax
from jax.extend import core


def version_tuple(text: str) -> tuple[int, ...]:
    return tuple(int(part) for part in re.findall(r"\d+", text)[:3])


_JAX = version_tuple(jax.__version__)

CONSTANTS_COUNT_AS_ARGUMENTS = _JAX >= (0, 12)
"""Whether `memory_analysis()` includes the arrays that a function closes over."""


def keeps_barriers(platform: str) -> bool:
    """Whether XLA can only drop barriers before it orders a program, or keep them to the end."""
    return platform == "cpu" and _JAX < (0, 11)


def barrier_options(platform: str) -> dict[str, Any]:
    """The compiler options under which barriers last until the program is scheduled."""
    return {"xla_disable_hlo_passes": "cse_barrier_expander"} if keeps_barriers(platform) else {}


def open_jaxpr(jaxpr: Any) -> tuple[core.Jaxpr, Sequence[Any]]:
    """Splits an open or a closed jaxpr into its equations and its constants."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def all_equations(eqns: Iterable[core.JaxprEqn]) -> Iterator[core.JaxprEqn]:
    """Each of these, followed by those in its bodies at any depth."""
    for eqn in eqns:
        yield eqn
        for body in core.jaxprs_in_params(eqn.params):
            yield from all_equations(body.eqns)


def checkpoint_name(eqn: core.JaxprEqn) -> str | None:
    """The name that the equation gives to its operand, if that is all that it does."""
    if eqn.primitive.name == "name":
        return eqn.params["name"]
    high = eqn.params.get("_prim")  # Under JAX_REMAT3.
    return getattr(high, "name", None) if type(high).__name__ == "CheckpointName" else None


def scan_counts(eqn: core.JaxprEqn) -> tuple[int, int]:
    """The numbers of constants and of carries among a scan's operands."""
    if "num_consts" in eqn.params:
        return eqn.params["num_consts"], eqn.params["num_carry"]

    # What is scanned over has one more dimension outside the body than inside.
    def unstacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        ranks = zip(outer, inner, strict=True)
        return sum(getattr(a.aval, "ndim", 0) == getattr(b.aval, "ndim", 0) for a, b in ranks)

    body, _ = open_jaxpr(eqn.params["jaxpr"])
    carries = unstacked(eqn.outvars, body.outvars)
    return unstacked(eqn.invars, body.invars) - carries, carries


def avals_and_shardings(leaves: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """Of the plain arrays. The sharding is None for any other leaf, or if JAX has moved it.

    It runs no Python for each leaf, as the public `sharding` would.
    """
    avals = map(getattr, leaves, repeat("aval"), repeat(None))
    return list(avals), list(map(getattr, leaves, repeat("_sharding"), repeat(None)))


@functools.lru_cache(1024)
def shard_shape(sharding: Any, shape: tuple[int, ...]) -> tuple[int, ...]:
    """JAX 0.10 cannot tell it for a mesh that has manual axes."""
    if isinstance(sharding, jax.NamedSharding) and (mesh := sharding.mesh).manual_axes:
        plain = jax.sharding.AbstractMesh(mesh.axis_sizes, mesh.axis_names)
        sharding = jax.NamedSharding(plain, sharding.spec)
    return sharding.shard_shape(shape)


def output_shardings(compiled: Any) -> Any:
    try:
        return compiled.output_shardings
    except ValueError:  # With Refs among the arguments, JAX trips over their hidden outputs.
        structure = compiled.out_tree
        return structure.unflatten(compiled._executable._out_shardings[: structure.num_leaves])


def special_value(error: Exception) -> str | None:
    """Which one, if `error` is how a compiled function reports a NaN or an infinity."""
    is_report = type(error).__name__ == "InternalFloatingPointError"
    return getattr(error, "ty", "nan") if is_report else None


def jit_options(jitted: Any) -> dict[str, Any] | None:
    """The options that a function was given to `jax.jit` with, or None if it is not jitted."""
    info = getattr(jitted, "_jit_info", None)
    if info is None:
        return None
    options = {
        "static_argnums": info.static_argnums,
        "static_argnames": info.static_argnames,
        "donate_argnums": info.donate_argnums,
        "donate_argnames": info.donate_argnames,
        "keep_unused": info.keep_unused,
        "compiler_options": dict(info.compiler_options_kvs),
    }
    for side in ("in", "out"):
        leaves = [
            None if type(leaf).__name__ == "UnspecifiedValue" else leaf
            for leaf in getattr(info, f"{side}_shardings_leaves")
        ]
        if any(leaf is not None for leaf in leaves):
            structure = getattr(info, f"{side}_shardings_treedef")
            options[f"{side}_shardings"] = structure.unflatten(leaves)
    return options


def is_in_a_scans_body() -> bool:
    """Whether a scan is tracing the caller, with no derivative taken in between.

    JAX has no public way to ask that, so this goes by the names of the functions on the stack.
    """
    for frame, _ in traceback.walk_stack(None):
        if frame.f_globals.get("__name__", "").startswith("jax."):
            name = frame.f_code.co_name.strip("_")
            if name in ("scan", "vjp", "linearize"):
                return name == "scan"
    return False
