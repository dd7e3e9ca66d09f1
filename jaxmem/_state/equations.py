"""Traces an optimizer's function to one flat list of equations, and binds them again."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core

from jaxmem import _compat

_CALLS = {"closed_call": "call_jaxpr", "custom_jvp_call": "call_jaxpr", "jit": "jaxpr"}

ELEMENTWISE = frozenset(
    str.split(
        "abs add add_any and atan2 cbrt ceil clamp complex conj convert_element_type copy cos div "
        "eq erf exp exp2 expm1 floor ge gt imag integer_pow is_finite le log log1p logistic lt max "
        "min mul ne neg nextafter not or pow pvary real reduce_precision rem round rsqrt select_n "
        "sign sin sqrt square stop_gradient sub tanh xor"
    )
)
_REDUCTIONS = frozenset({"reduce_and", "reduce_max", "reduce_min", "reduce_or", "reduce_sum"})
_CHEAP = ELEMENTWISE | _REDUCTIONS | {"broadcast_in_dim", "reshape", "cond", *_CALLS}


class Env(dict[Any, Any]):
    """The arrays of a jaxpr's variables."""

    def read(self, atoms: Sequence[Any]) -> list[Any]:
        return [atom.val if isinstance(atom, core.Literal) else self[atom] for atom in atoms]

    def run(self, eqn: core.JaxprEqn, **changes: Any) -> None:
        primitive = eqn.primitive
        with eqn.ctx.manager:
            params = primitive.get_bind_params(eqn.params | changes)
            results = primitive.bind(*self.read(eqn.invars), **params)
        results = results if primitive.multiple_results else [results]
        self.update(zip(eqn.outvars, results, strict=True))


def inline(closed: Any, operands: Sequence[Any]) -> list[Any]:
    """Evaluates a jaxpr without the calls and branches that would tie all its leaves together."""
    jaxpr, consts = _compat.open_jaxpr(closed)
    env = Env(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *operands], strict=True))
    for eqn in jaxpr.eqns:
        name = eqn.primitive.name
        if name in _CALLS and not _sets_shardings(eqn):
            results = inline(eqn.params[_CALLS[name]], env.read(eqn.invars))
        elif name == "cond" and _is_cheap(eqn):
            results = _select(eqn.params["branches"], *env.read(eqn.invars))
        else:
            env.run(eqn)
            continue
        env.update(zip(eqn.outvars, results, strict=True))
    return env.read(jaxpr.outvars)


def _sets_shardings(eqn: core.JaxprEqn) -> bool:
    given = (*eqn.params.get("in_shardings", ()), *eqn.params.get("out_shardings", ()))
    return any(isinstance(sharding, jax.sharding.Sharding) for sharding in given)


def _is_cheap(eqn: core.JaxprEqn) -> bool:
    """Whether running it needlessly costs less than the copies do, and changes nothing."""
    return all(e.primitive.name in _CHEAP and not e.effects for e in _compat.all_equations([eqn]))


def _select(branches: Sequence[Any], index: Any, *operands: Any) -> list[Any]:
    """Runs every branch and picks the results, as `vmap` does. `apply_if_finite` needs this."""
    results = zip(*(inline(branch, operands) for branch in branches), strict=True)
    return [
        cases[0] if all(case is cases[0] for case in cases) else jax.lax.select_n(index, *cases)
        for cases in results
    ]


def flat_jaxpr(closed: Any, finish: Callable[[list[Any], list[Any]], list[Any]]) -> Any:
    """`closed`, inlined. `finish(operands, results)` gives the results of the new jaxpr."""
    return jax.make_jaxpr(lambda *xs: finish(list(xs), inline(closed, xs)))(*closed.in_avals)
