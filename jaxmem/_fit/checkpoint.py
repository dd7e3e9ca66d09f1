"""`checkpoint`: a policy for one layer, under the user's own transformations."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
import jax.ad_checkpoint
from jax.extend.core.primitives import name_p

from jaxmem import _compat
from jaxmem._fit import leaves
from jaxmem._graph import costs, loops, primitives, selection, shardings
from jaxmem._graph.lower import Lowering
from jaxmem._graph.program import Joined, Value
from jaxmem._planner.graph import Means
from jaxmem._planner.search import Search
from jaxmem._rewrite import emit
from jaxmem._rewrite.halves import Halves
from jaxmem._rules import Action, Policy
from jaxmem._transfer import tickets
from jaxmem._transfer.barrier import barrier
from jaxmem._transfer.routes import DevicePutRoute, Route

P = ParamSpec("P")
R = TypeVar("R")


def checkpoint(fun: Callable[P, R], policy: Policy | Callable[..., Any]) -> Callable[P, R]:
    """Applies `policy` to the activations of `fun`, and recomputes those that it does not select.

    Use it on one layer, as you would `jax.checkpoint`, under your own `jit`, `grad`, `vmap`, `scan`
    and `shard_map`. There is no budget and no search. It supports first derivatives in reverse
    mode. Python's numbers and booleans among the arguments are static.

    Args:
      fun: the layer.
      policy: rules from `jaxmem.policies`, or one of `jax.checkpoint_policies`.

    Returns:
      A function with the same results. Differentiating it raises `ValueError` if a rule matches
      nothing.
    """
    if not isinstance(policy, Policy) and not callable(policy):
        raise TypeError(
            f"policy must come from jaxmem.policies or jax.checkpoint_policies, but is {policy!r}."
        )

    @functools.partial(jax.jit, static_argnums=1)  # So that equal layers are planned once.
    def layer(arguments: Any, is_stacked: bool) -> Any:
        def hidden(arguments: Any) -> Any:
            args, kwargs = leaves.reveal(arguments)
            return leaves.hide(fun(*args, **kwargs))

        jaxpr, shapes = jax.make_jaxpr(hidden, return_shape=True)(arguments)
        opened, consts = _compat.open_jaxpr(jaxpr)

        # What `fun` closes over may be differentiated too.
        def flat(*inputs: Any) -> list[Any]:
            return jax.core.eval_jaxpr(opened, inputs[: len(consts)], *inputs[len(consts) :])

        function = _with_rule(flat, policy, len(consts), is_stacked)
        results = function(*consts, *jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    @functools.wraps(fun, updated=())
    def checkpointed(*args: P.args, **kwargs: P.kwargs) -> R:
        arguments = leaves.hide((args, kwargs), numbers=True)
        return leaves.reveal(layer(arguments, _compat.is_in_a_scans_body()))

    return checkpointed


def _with_rule(
    flat: Callable[..., list[Any]], policy: Any, consts: int, is_stacked: bool
) -> Callable[..., list[Any]]:
    halves: Halves

    def forward(*inputs: Any) -> tuple[list[Any], Any]:
        nonlocal halves
        halves = _plan(flat, inputs, policy, consts, is_stacked)
        results, saved, _ = halves.forward(inputs, [])
        schedule = halves.plan.schedule
        read = {b for stage in schedule.stages[halves.turn + 1 :] for s in stage for b in s.inputs}
        lasting = sorted(read & schedule.graph.lasting)
        return results, ({at: inputs[at] for at in lasting}, saved)

    def backward(residuals: Any, cotangents: list[Any]) -> tuple[Any, ...]:
        # Nothing may be fetched or recomputed before the backward pass has come this far.
        (rereads, saved), cotangents = barrier((residuals, cotangents))
        with tickets.holding_back(halves.setting.route, cotangents):
            gradients, _ = halves.backward(rereads, cotangents, saved, [])
        return tuple(None if g.dtype == jax.dtypes.float0 else g for g in gradients)

    @jax.custom_vjp
    def function(*inputs: Any) -> list[Any]:
        # Under JAX_REMAT3, `optimize_remat` would hide a name from the pass that lowers it.
        lowered = jax.jit(flat).trace(*inputs).lojax.jaxpr
        return jax.core.eval_jaxpr(*_compat.open_jaxpr(lowered), *inputs)

    # `optimize_remat` drops the stores along with an unused backward pass.
    function.defvjp(forward, backward, optimize_remat=True)
    return function


def _plan(
    flat: Callable[..., list[Any]],
    inputs: Sequence[Any],
    policy: Any,
    consts: int,
    is_stacked: bool,
) -> Halves:
    first, (results, pullback) = jax.make_jaxpr(
        lambda *inputs: jax.vjp(flat, *inputs), return_shape=True
    )(*inputs)
    avals, structure = list(first.out_avals), jax.tree.structure(pullback)
    cotangents = [aval.to_ct_aval() for aval in avals[: len(results)]]
    second = jax.make_jaxpr(
        lambda saved, cotangents: jax.tree.unflatten(structure, saved)(cotangents)
    )(avals[len(results) :], cotangents)
    joined = loops.join_passes(first, second, len(results))
    shardings.from_types(joined.body)

    activations = _activations_among(joined.body.inputs[consts:], joined)
    actions = _actions(joined, policy, activations)
    moved = [value for value in activations if actions.get(value) == Action.OFFLOAD]
    route: Route = DevicePutRoute()
    if Action.OFFLOAD in actions.values():
        route = tickets.route_for([value.aval for value in joined.body.inputs])
    rates = costs.typical(jax.default_backend())
    graph = Lowering(rates, lambda value: True, actions).layer(joined, moved)
    link = dataclasses.replace(rates.link, prefetch_in_loops=False)
    means = Means(recompute=True, link=link, restacks=not route.stacks_bare, loosens=True)
    plan = Search(graph, means, is_stacked=is_stacked).untouched()
    return Halves(joined, plan, emit.setting(route), 1, is_stacked)


def _activations_among(arguments: Sequence[Value], joined: Joined) -> list[Value]:
    """Nothing marks a parameter here. An activation has a result's rank and leading dimension."""
    batched = {(len(value.shape), value.shape[:1]) for value in joined.turn.inputs}
    return [value for value in arguments if (len(value.shape), value.shape[:1]) in batched]


def _actions(joined: Joined, policy: Any, activations: Sequence[Value]) -> dict[Value, Action]:
    nodes = [node for part in joined.body.walk() for node in part.nodes if node.level == 0]
    actions = {value: Action.RECOMPUTE for node in nodes for value in node.outputs}
    if isinstance(policy, Policy):
        selected = selection.select(joined.body, policy._rules, activations)
        return actions | {value: rule.action for value, rule in selected.items()}

    # JAX's policies answer for an equation, and a name is an equation of its own there.
    for node in nodes:
        avals = [value.aval for value in node.inputs]
        for value in node.outputs:
            answers = [policy(name_p, value.aval, name=name) for name in sorted(value.names)]
            if primitives.makes_activations(node):
                answers.append(policy(node.eqn.primitive, *avals, **node.eqn.params))
            if action := next(filter(None, map(_saving, answers)), None):
                actions[primitives.base(value)] = action
    return actions


def _saving(answer: Any) -> Action | None:
    if isinstance(answer, jax.ad_checkpoint.Offloadable):
        return Action.OFFLOAD
    return Action.KEEP if answer is True or answer is jax.ad_checkpoint.Saveable else None
