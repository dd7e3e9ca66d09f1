"""Traces a whole program under its plan, and hands each op with a body to its own rewrite."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxmem import _compat
from jaxmem._graph import purity
from jaxmem._graph.program import Node, Program
from jaxmem._planner.plans import GraphPlan, NestPlan, PairPlan
from jaxmem._rewrite import conds, fills, scans, shard_maps, stacks, substitutes
from jaxmem._rewrite.replay import Scope, as_written, bind_if_sound, zeros_of
from jaxmem._rewrite.stages import Setting, Stages
from jaxmem._rewrite.substitutes import Substitute
from jaxmem._transfer.agreement import Agreement
from jaxmem._transfer.routes import Route


def emit(
    program: Program,
    plan: GraphPlan,
    route: Route,
    inputs: Sequence[Any],
    agreement: Agreement | None,
    substitute: Callable[[Node], Substitute | None] | None,
    *,
    spares_overwritten: bool,
    inlines_lone_trips: bool,
) -> list[Any]:
    whole = Setting(
        route,
        _run_inner,
        agreement=agreement,
        substitute=substitute,
        spares_overwritten=spares_overwritten,
        inlines_lone_trips=inlines_lone_trips,
    )
    return _run(program, plan, whole, *inputs)


def setting(route: Route) -> Setting:
    """That of a schedule that no loop holds."""
    return Setting(route, _run_inner, substitute=substitutes.on_any_device)


def _run(program: Program, plan: GraphPlan, setting: Setting, *inputs: Any) -> list[Any]:
    stages = Stages(plan, setting)
    stages.give(program.inputs, inputs)
    stages.run(0, len(plan.schedule.stages))
    return stages.take(program.outputs)


def _run_inner(
    node: Node, plan: PairPlan | NestPlan, scope: Scope, setting: Setting, bundle_is_wanted: bool
) -> Sequence[Any]:
    if isinstance(plan, NestPlan):
        operands, zero = scope.read(node.inputs), scope.get(fills.ZERO)
        if _has_work(plan) or _must_skip_inside(node, setting.agreement):
            with as_written(node):
                return _nest(node, plan, operands, setting, zero)
        if zero is None:
            return bind_if_sound(node, operands, setting.agreement)
        with as_written(node):
            return scans.results(node, range(len(node.outputs)), operands, zero, setting)
    joint = node.joint
    assert joint is not None
    if node is joint.forward and not bundle_is_wanted:
        body = plan.bodies[0]
        is_tiled = node.name == "scan" and body.schedule.graph.tiling
        if (is_tiled or fills.ZERO in scope) and not purity.has_effect(node.eqn):
            with as_written(node):
                operands, zero = scope.read(node.inputs), scope.get(fills.ZERO)
                return [*scans.results(node, joint.results, operands, zero, setting, body), None]
        outputs = bind_if_sound(node, scope.read(node.inputs), setting.agreement)
        return [*(outputs[at] for at in joint.results), None]
    rewrite = {"scan": scans, "shard_map": shard_maps, "cond": conds}[node.name]
    with as_written(node):
        half = rewrite.forward if node is joint.forward else rewrite.backward
        return half(joint, plan, scope, setting)


def _has_work(plan: NestPlan) -> bool:
    """A loop with no backward pass, no copy and no tiles in it is best left without barriers."""
    return any(
        body.offload.copies
        or body.schedule.graph.own_tiling
        or any(op.phase for op in body.schedule.graph.ops)
        or any(isinstance(inner, PairPlan) or _has_work(inner) for inner in body.inner_plans())
        for body in plan.bodies
    )


def _must_skip_inside(node: Node, agreement: Agreement | None) -> bool:
    """Whether its effects have to be skipped one by one after a failed copy, and not the whole."""
    return bool(agreement and purity.has_effect(node.eqn) and not agreement.can_skip(node.eqn))


def _goes_on(node: Node, operands: list[Any], agreement: Agreement | None) -> Any:
    """A `while`'s condition. If that has an effect, a failed copy ends the loop."""
    test, consts = _compat.open_jaxpr(node.eqn.params["cond_jaxpr"])

    def evaluate() -> Any:
        return jax.core.eval_jaxpr(test, consts, *operands)[0]

    if agreement and agreement.can_skip(node.eqn) and any(map(purity.has_effect, test.eqns)):
        stop = functools.partial(zeros_of, test.outvars[0].aval)
        return jax.lax.cond(agreement.is_sound(operands), evaluate, stop)
    return evaluate()


def _nest(
    node: Node, plan: NestPlan, operands: list[Any], setting: Setting, zero: Any
) -> Sequence[Any]:
    params = node.eqn.params
    if node.name in ("cond", "while"):
        setting = setting.branching()
    bodies = [
        functools.partial(_run, program, body, setting.within(index))
        for index, (program, body) in enumerate(zip(node.bodies, plan.bodies, strict=True))
    ]
    if node.name == "cond":
        return jax.lax.switch(operands[0], bodies, *operands[1:])
    (body,) = bodies
    if node.name == "shard_map":
        return shard_maps.like(node, body, params["in_specs"], list(params["out_specs"]))(*operands)
    if node.name == "while":
        first = params["cond_nconsts"]
        end = first + params["body_nconsts"]
        return jax.lax.while_loop(
            lambda carry: _goes_on(node, [*operands[:first], *carry], setting.agreement),
            lambda carry: body(*operands[first:end], *carry),
            operands[end:],
        )
    first, carries = _compat.scan_counts(node.eqn)
    end = first + carries

    def iterate(carry: list[Any], rows: list[Any]) -> tuple[list[Any], list[Any]]:
        outputs = body(*operands[:first], *carry, *rows)
        return outputs[:carries], outputs[carries:]

    carry, stacked = stacks.scan(
        zero, iterate, operands[first:end], operands[end:], params["length"], params["reverse"]
    )
    return [*carry, *stacked]
