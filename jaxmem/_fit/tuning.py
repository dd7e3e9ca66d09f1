"""The other plans that tuning tries: what the planner would choose if its rates were wrong."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

from jaxmem._fit.call import Call
from jaxmem._fit.planned import Outcome, Planned
from jaxmem._fit.solver import UNLIMITED, Solver
from jaxmem._graph import tiles
from jaxmem._planner import editions
from jaxmem._planner.graph import Tiling
from jaxmem.autotune._tuner import Offer, Search, Unfit

_FIRST = "first choice"
Variant = Callable[[Solver], Solver]


def _link(speed: float = 1, lead: float = 1) -> Variant:
    def vary(solver: Solver) -> Solver:
        link = solver.rates.link
        link = dataclasses.replace(
            link, bytes_per_second=link.bytes_per_second * speed, lead=link.lead * lead
        )
        return dataclasses.replace(solver, rates=dataclasses.replace(solver.rates, link=link))

    return vary


def _variants(planned: Planned) -> Iterator[tuple[str, Variant]]:
    program, platform = planned.problem.structure(), planned.problem.devices[0].platform
    if any(tiles.may_apply(program, platform, kind, editions.LATEST) for kind in Tiling):
        yield "most tiles", functools.partial(dataclasses.replace, prefers_tiles=True)
        yield "fewest tiles", functools.partial(dataclasses.replace, prefers_tiles=False)
    if not planned.request.offload:
        return
    if planned.request.recompute:
        yield "more recompute", _link(speed=1 / 4)
        yield "more offload", _link(speed=4)
        yield "least offload", _link(speed=1e-4)
        yield "most offload", _link(speed=1e4, lead=1e4)
    yield "fetch earlier", _link(lead=4)
    yield "fetch later", _link(lead=1 / 4)
    if platform != "cpu":
        yield "device_put route", functools.partial(dataclasses.replace, prefers_engine=False)


def offer(planned: Planned) -> Offer:
    outcomes = {_FIRST: planned.outcome}

    def make(name: str, vary: Variant, *_: Any) -> Callable[..., Any]:
        if name != _FIRST:
            # Under "min", the budget is the first choice's peak.
            budget = planned.outcome.plan.budget_bytes
            outcome = planned.solve(vary(planned.solver()), budget)
            if outcome.executable.memory.peak > (budget or UNLIMITED):
                raise Unfit("it does not fit the budget")
            for other, known in outcomes.items():
                if _shape(known) == _shape(outcome):
                    raise Unfit(f"it is the same plan as {other!r}")
            outcomes[name] = outcome
        return functools.partial(_run, outcomes[name])

    def keep(search: Search) -> None:
        assert search.winner is not None
        planned.outcome = outcomes[search.winner]
        outcomes.clear()
        if len(search.seconds) > 1:
            planned.remember(planned.outcome, tuned=True)

    is_open = planned.request.is_tuned and not planned.is_settled
    variants = {_FIRST: _link(), **dict(_variants(planned) if is_open else ())}
    makers = {name: functools.partial(make, name, vary) for name, vary in variants.items()}
    return Offer(planned.problem.shapes, makers, search=is_open, on_winner=keep)


def _run(outcome: Outcome, call: Call, *arrays: Any) -> Any:
    return outcome.runner(call)


def _shape(outcome: Outcome) -> Any:
    """Equal for two plans that compile to the same program."""

    def of(plan: Any) -> Any:
        copies = [dataclasses.astuple(copy) for copy in plan.offload.copies]
        inner = [
            [(r.count, r.chunk, r.is_unrolled, of(r.body)) for r in p.ranges]
            if hasattr(p, "ranges")
            else [of(body) for body in p.bodies]
            for p in plan.inner_plans()
        ]
        order = plan.schedule.stages, plan.is_loose, plan.is_joined
        return plan.schedule.graph.tiling, order, copies, inner

    executable = outcome.executable
    return executable.plan and of(executable.plan), bool(executable.engine_bytes)
