"""A step planned for one set of argument types: by a given plan, the cache or a search."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax

from jaxmem._errors import BudgetError
from jaxmem._fit import cache, rates, retries, stored, tiling
from jaxmem._fit.problem import Executable, Problem
from jaxmem._fit.request import Request
from jaxmem._fit.runner import Runner
from jaxmem._fit.solver import UNLIMITED, Solver
from jaxmem._fit.summary import summarise
from jaxmem._report import storage, text
from jaxmem._report.plan import Plan
from jaxmem._report.progress import progress
from jaxmem._units import format_bytes

_NEAR_MISS = 0.2  # Of the temporaries.


class Outcome:
    """A compiled step. Describing one that was left alone takes work that few callers want."""

    def __init__(self, problem: Problem, executable: Executable, describe: Callable[[], Plan]):
        self.executable, self._describe = executable, describe
        self.runner = Runner(problem, executable)

    @functools.cached_property
    def plan(self) -> Plan:
        return self._describe()


class Planned:
    def __init__(self, problem: Problem, request: Request, budget: int | None) -> None:
        """`budget` is None for no limit, and for "min"."""
        self.problem, self.request, self.budget = problem, request, budget
        self.is_settled = True
        """Whether tuning has nothing to try."""
        with progress(f"Planning {problem.traced.fun_name}") as say:
            self.outcome = self._given() or self._cached() or self._searched(say)

    def _given(self) -> Outcome | None:
        plan = self.request.plan
        ours = stored.arguments_digest(self.problem) if plan else None
        if plan is None or dict(plan._details.made_for).get("arguments") != ours:
            return None
        stored.check(plan, self.problem, self.request)
        outcome = self._rebuilt(plan)
        peak = outcome.plan.peak_bytes
        if self.budget is not None and peak > self.budget:
            raise BudgetError(
                f"The given plan has a peak of {format_bytes(peak)} here, over the budget of "
                f"{format_bytes(self.budget)}. budget={peak:_} works; or leave plan= out.",
                peak,
            )
        return outcome

    def _rebuilt(self, plan: Plan) -> Outcome:
        executable, plan = stored.rebuild(plan, self.problem, self.request)
        budget = plan.peak_bytes if self.request.budget == "min" else self.budget
        return Outcome(
            self.problem, executable, lambda: dataclasses.replace(plan, budget_bytes=budget)
        )

    def _file(self, *, tuned: bool) -> Any:
        request, problem = self.request, self.problem
        is_trivial = self.budget is None and request.budget != "min" and not request.rules
        if is_trivial or cache.directory() is None:
            return None
        # What is free differs a little from run to run. The peak is checked in any case.
        rough = self.budget and (self.budget if request.budget else float(f"{self.budget:.2g}"))
        key = [
            stored.made_for(problem, request),
            cache.versions(tuned=tuned),
            [rough, request.budget == "min", request.recompute, request.offload],
            [request.host_budget, repr(request.target), problem.likely_devices[0].device_kind],
            [info.donated for info in jax.tree.leaves(problem.traced.args_info)],
            problem.options_digest,
        ]
        return cache.path("tuned" if tuned else "plan", key)

    def _cached(self) -> Outcome | None:
        for tuned in (True, False):
            file = self._file(tuned=tuned)
            outcome = cache.read(file, lambda data: self._rebuilt(storage.from_json(data)))
            if outcome and outcome.plan.peak_bytes <= (self.budget or UNLIMITED):
                self.is_settled = tuned
                return outcome
        return None

    def solver(self) -> Solver:
        plain, budget, room = self.problem.plain, self.budget or UNLIMITED, 0
        is_planned = self.request.rules or self.request.budget == "min"
        if self.request.is_tuned and plain and (is_planned or plain.memory.peak > budget):
            room = budget - plain.memory.arguments
        return Solver(self.problem, self.request, rates.for_device(self.problem.devices[0], room))

    def solve(self, solver: Solver, budget: int | None) -> Outcome:
        """The best that `solver` finds, which may be over `budget`."""
        is_min = budget is None and self.request.budget == "min"
        executable = (
            tiling.leanest(solver) if is_min else tiling.within(solver, budget or UNLIMITED)
        )
        shown = executable.memory.peak if is_min else budget

        def describe() -> Plan:
            return stored.attach(summarise(solver, executable, shown), solver, executable)

        if executable.plan is None:
            return Outcome(self.problem, executable, describe)
        plan = describe()  # Now, so that the search and the other compiles can be freed.
        return Outcome(self.problem, executable, lambda: plan)

    def _searched(self, say: Callable[[str], None]) -> Outcome:
        say("compiling the plain step")
        solver = dataclasses.replace(self.solver(), say=say)
        outcome = self.solve(solver, self.budget)
        if self.budget is not None and outcome.executable.memory.peak > self.budget:
            outcome = self._after_a_miss(solver, outcome, self.budget)
        self.is_settled = outcome.executable.plan is None
        if not self.is_settled:
            self.remember(outcome, tuned=False)
        return outcome

    def _after_a_miss(self, solver: Solver, leanest: Outcome, budget: int) -> Outcome:
        """A step inside `budget` by an earlier edition, or else the error.

        Any new rule moves the holes in XLA's heap, and so raises some step's lowest peak. The
        `lowest_bytes` that a user took from the last release should still work.
        """
        memory = leanest.executable.memory
        is_near = memory.peak - budget <= _NEAR_MISS * memory.temporaries
        for before in retries.earlier_editions(solver) if is_near else ():
            earlier = dataclasses.replace(solver, edition=before, program_edition=before)
            outcome = self.solve(earlier, budget)
            if outcome.executable.memory.peak <= budget:
                return outcome
        message = text.unreachable(leanest.plan)
        if rules := solver.costly_rules():
            message += f"\n\nThe peak would be lower without {' and '.join(map(repr, rules))}."
        raise BudgetError(message, memory.peak)

    def remember(self, outcome: Outcome, *, tuned: bool) -> None:
        cache.write(self._file(tuned=tuned), lambda: storage.to_json(outcome.plan))
