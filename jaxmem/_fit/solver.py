"""Searches, compiles, compares with XLA's own figures, and corrects.

The planner's peak is an estimate: XLA fuses in its own way, and its heap has holes. Only a compiled
peak is ever held against the budget. Compiles dominate the wait, so there are few of them.
"""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax

from jaxmem._fit.problem import Executable, Problem, is_out_of_memory
from jaxmem._fit.request import Request
from jaxmem._graph.costs import Rates
from jaxmem._graph.program import Program
from jaxmem._planner import editions
from jaxmem._planner.graph import Graph, Means, Tiling
from jaxmem._planner.plans import GraphPlan
from jaxmem._planner.search import Search
from jaxmem._rules import Rule
from jaxmem._transfer import selfcheck
from jaxmem._transfer.routes import DevicePutRoute, EngineRoute, Route
from jaxmem._units import format_bytes

UNLIMITED = 2**61
_ATTEMPTS = 4
_WORTH_A_COMPILE = 0.015  # Of the step's estimated time.
_WELL_AHEAD = 0.95  # A missed plan under this share of the found one's time earns a new search.
_FIRST_TARGET = 0.95  # Estimates tend to be low, and a plan that misses costs a compile.
_DOUBT = 1.3  # An estimate may be this much too high.
_WELL_BELOW = 1.2  # An estimate must be this many times below the lowest peak to earn a compile.
_SECTIONS_GAIN = 0.9  # With fewer barriers, XLA may need only this much of an estimate.
_TIE = 1.002  # Among peaks this close, "min" takes the fastest plan.
_LEANEST = (1.03, 1.25)
"""Targets for the lowest peak, over the leanest estimate. The last few percent of that estimate
cost much time, and are often lost again in the heap's holes."""
_LEANEST_COPIES = 1.1
"""One between them. At the floor, copies fill every stage to the brim, which leaves most holes."""


def _no_rival() -> float:
    return math.inf


def _is_well_ahead(plan: GraphPlan, found: Executable | None) -> bool:
    return plan.seconds < _WELL_AHEAD * (found.plan.seconds if found and found.plan else math.inf)


@dataclasses.dataclass(eq=False)
class Solver:
    problem: Problem
    request: Request
    rates: Rates
    prefers_engine: bool = True
    edition: int = editions.LATEST
    program_edition: int = editions.LATEST
    """Apart from `edition`, since a new plan may go by the first edition's estimate."""
    tiling: Tiling = Tiling.NONE
    prefers_tiles: bool | None = None
    """None leaves it to the estimate."""
    say: Callable[[str], None] = lambda text: None

    def __post_init__(self) -> None:
        self._compiled: dict[GraphPlan, Executable | None] = {}

    @functools.cached_property
    def uses_engine(self) -> bool:
        devices, local = self.problem.devices, jax.local_devices()
        if not self.prefers_engine:
            return False
        if self.problem.target is None and (present := [d for d in devices if d in local]):
            return all(selfcheck.engine_works(device) for device in present)
        return selfcheck.engine_works(devices[0], present=False)

    @property
    def program(self) -> Program:
        return self.problem.program(self.program_edition)

    @functools.cached_property
    def graph(self) -> Graph:
        return self._graph_by(self.edition)

    def _graph_by(self, edition: int, rules: tuple[Rule, ...] | None = None) -> Graph:
        rules = self.request.rules if rules is None else rules
        return self.problem.graph(self.rates, rules, edition, self.program_edition, self.tiling)

    def needs_no_plan(self, budget: int) -> bool:
        plain = self.problem.plain
        return bool(plain and plain.memory.peak <= budget and not self.request.rules)

    def _room(self, budget: int) -> int:
        """For the temporaries."""
        plain = self.problem.plain
        return budget - (plain.memory.fixed if plain else self._fixed_estimate())

    @property
    def _host_room(self) -> float:
        """A device's share of what its process may hold."""
        total = self.request.host_budget
        return math.inf if total is None else total // self.problem.devices_per_process

    def _search(self, graph: Graph, *, offload: bool, loosens: bool = False) -> Search:
        link, is_cpu = None, self.problem.devices[0].platform == "cpu"
        if offload and self.uses_engine:
            link = self.rates.link
        elif offload and (self.request.must_offload or not is_cpu):
            # On a CPU that route saves nothing, since the host's memory is the device's.
            link = dataclasses.replace(self.rates.link, prefetch_in_loops=False)
        restacks = link is None or is_cpu or self.uses_engine
        means = Means(
            self.request.recompute,
            link,
            restacks,
            loosens,
            splits_leanest=self.program_edition >= editions.LEAN_SPLITS,
            unrolls_chunks=self.program_edition >= editions.UNROLLED_CHUNKS,
        )
        return Search(graph, means, self._host_room)

    @functools.cached_property
    def search(self) -> Search:
        may_offload = self.request.offload and (self._host_room > 0 or self.request.must_offload)
        return self._search(self.graph, offload=may_offload, loosens=True)

    @functools.cached_property
    def _pinned(self) -> Search:
        """With all the barriers."""
        if not self.untouched.lacks_barriers:
            return self.search
        means = dataclasses.replace(self.search.means, loosens=False)
        return Search(self.graph, means, self._host_room)

    @functools.cached_property
    def _undivided(self) -> list[Search]:
        """With one plan for all of a scan's iterations. The last has all the barriers."""
        searches = list(dict.fromkeys([self.search, self._pinned]))
        if not self.graph.has_scans:
            return searches
        means = (dataclasses.replace(search.means, divides=False) for search in searches)
        return [Search(self.graph, each, self._host_room) for each in means]

    @functools.cached_property
    def _lean(self) -> Search:
        """For the lowest peak. It needs all the barriers, and rerunning rows' sums leaves holes."""
        if not self.graph.has_row_statistics:
            return self._pinned
        graph = self._graph_by(editions.ROW_STATISTICS - 1)
        return Search(graph, self._pinned.means, self._host_room)

    @functools.cached_property
    def untouched(self) -> GraphPlan:
        """The plan that keeps everything, which the others are measured against."""
        return Search(self.graph, Means(recompute=False, link=None, loosens=True)).untouched()

    @property
    def least_seconds(self) -> float:
        """With no budget. XLA reruns what is cheaper to rerun than to read, and so does this."""
        return min(self.untouched.seconds, self.search.least_seconds())

    def _best(self, target: int, search: Search) -> GraphPlan:
        self.say("searching")
        return search.best(target)

    def compile(self, plan: GraphPlan) -> Executable | None:
        """None if the plan cannot be used on this device."""
        if plan.host_bytes(1) > self._host_room:
            needs = plan.host_bytes(1) * self.problem.devices_per_process
            raise MemoryError(
                f"The policy or plan offloads {format_bytes(needs)}, which is more than "
                f"host_budget={self.request.host_budget:_}. Nothing has run."
            )
        if plan not in self._compiled:
            self.say(f"compiling plan {len(self._compiled) + 1}")
            by_engine = plan.host_bytes(1) > 0 and self.uses_engine
            route: Route = EngineRoute() if by_engine else DevicePutRoute()
            try:
                found = self.problem.compile(plan, route, self.program_edition)
            except jax.errors.JaxRuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                found = None
            self._compiled[plan] = found
        return self._compiled[plan]

    def _first_target(self, budget: int) -> int:
        room = self._room(budget)
        target = int(room * _FIRST_TARGET)
        return room if room >= 0 and self._best(target, self.search).peak > target else target

    def first_seconds(self, budget: int) -> float:
        """Of the plan that would be compiled first. Infinite if none is estimated to fit."""
        target = self._first_target(budget)
        plan = self._best(target, self.search) if target >= 0 else None
        return plan.seconds if plan and plan.peak <= target else math.inf

    @functools.cached_property
    def rough_floor(self) -> int:
        return self._lean.best(0, thorough=False).peak

    def briefly(self, budget: int, rival: Callable[[], float] = _no_rival) -> Executable | None:
        """As `within`, but with no last resorts. After a miss, it stops at a `rival`'s seconds."""
        return self._corrected(self.search, budget, self._first_target(budget), rival=rival)

    def within(self, budget: int) -> Executable:
        """The fastest step found inside `budget`, or else the leanest."""
        if (plain := self.problem.plain) and self.needs_no_plan(budget):
            return plain
        room, target = self._room(budget), self._first_target(budget)
        found = self._corrected(self.search, budget, target)
        if self._may_need_barriers(budget, found):
            found = self._corrected(self._pinned, budget, target, found)
        found = found or self._near_the_floor(budget, room)
        if room > 0 and (found is None or (found.plan and found.plan.has_chunks)):
            found = self._with_layers_alike(budget, room, found)
        if found:
            return found
        found = self.leanest(budget)
        spare = budget - found.memory.peak
        edition = found.plan.schedule.graph.edition if found.plan else self.edition
        if spare > 0 and found.plan and edition != self.edition:
            search = self._bolder if edition == editions.FIRST else self._lean
            return self._corrected(search, budget, found.plan.peak + spare, found) or found
        return found

    def _may_need_barriers(self, budget: int, found: Executable | None) -> bool:
        """Whether a plan that lacks barriers was over the budget, and well ahead of `found`."""
        return any(
            plan.lacks_barriers and _is_well_ahead(plan, found)
            for plan, step in self._compiled.items()
            if step is None or step.memory.peak > budget
        )

    def _layers_alike(self, search: Search, room: int) -> GraphPlan:
        """A plan that treats all layers the same, as a checkpoint per block does.

        They then leave the same holes in the heap, so it may fit where a lower estimate does not.
        """
        target = max(room, int(search.best(0, thorough=False).peak * _LEANEST[0]))
        # A thorough search makes unrolled layers differ.
        return search.best(target, thorough=self.graph.has_scans)

    def _with_layers_alike(
        self, budget: int, room: int, found: Executable | None
    ) -> Executable | None:
        """That plan, if it fits and gains enough, or else `found`."""
        for tried, search in enumerate(self._undivided):
            plan = self._layers_alike(search, room)
            # A second compile on the chance of a high estimate is worth it only to avoid a refusal.
            doubt = _DOUBT if plan.lacks_barriers or (tried and not found) else 1
            if plan.peak > doubt * room or not _is_well_ahead(plan, found):
                break
            if (step := self.compile(plan)) and step.memory.peak <= budget:
                return step
        return found

    def _corrected(
        self,
        search: Search,
        budget: int,
        target: int,
        best: Executable | None = None,
        rival: Callable[[], float] = _no_rival,
    ) -> Executable | None:
        """Moves the estimate's target by what each compile shows. `best` is known to fit."""
        # The estimates that were seen to.
        fits, fails = best.plan.peak if best and best.plan else -math.inf, math.inf
        for _ in range(_ATTEMPTS if target >= 0 else 0):
            plan = self._best(max(target, 0), search)
            if plan.peak > target or plan.peak <= fits:
                break
            if best and best.plan and plan.seconds > (1 - _WORTH_A_COMPILE) * best.plan.seconds:
                break
            if not best and math.isfinite(fails) and plan.seconds > rival():
                break
            found = self.compile(plan)
            spare = budget - found.memory.peak if found else -plan.peak // 10
            if spare >= 0:
                best, fits = found, plan.peak
                if plan.peak + spare <= 1.02 * target:
                    break
                target = plan.peak + spare
            else:
                fails = plan.peak
                target = plan.peak + spare - plan.peak // 50
            if not fits < target < fails and math.isfinite(fails - fits):
                target = int(fits + fails) // 2
        return best

    def _near_the_floor(self, budget: int, room: int) -> Executable | None:
        """The leanest plan can be many times as slow as these, and the estimates can be wrong."""
        floor = self._lean.best(0).peak
        is_near = floor <= _DOUBT * room
        plans = [self._best(int(floor * _LEANEST[-1]), self._lean)] if is_near else []
        if plans and self._without_offload:
            plans.append(self._without_offload)
        for plan in sorted(plans, key=lambda plan: plan.seconds):
            found = self.compile(plan) if plan.peak <= _DOUBT * room else None
            if found and found.memory.peak <= budget:
                return found
        return None

    @functools.cached_property
    def _without_offload(self) -> GraphPlan | None:
        """The leanest such plan. Offload leaves the most holes in the heap, so it can be lower."""
        is_other = (
            self.search.means.link and self.request.recompute and not self.request.must_offload
        )
        return self._search(self._lean.graph, offload=False).best(0) if is_other else None

    def leanest(self, budget: int = 0) -> Executable:
        """The lowest peak found. It stops early inside `budget`, and is the same otherwise."""
        plain, floor = self.problem.plain, self._lean.best(0).peak
        found = [plain] if plain and not self.request.rules else []

        def is_promising(estimate: float) -> bool:
            """Whether a plan with this estimate may well beat all that were compiled."""
            return all(s.memory.peak > budget and s.memory.temporaries > estimate for s in found)

        def consider(plan: GraphPlan, margin: float = _WELL_BELOW) -> None:
            if is_promising(margin * plan.peak) and (step := self.compile(plan)):
                found.append(step)

        # Beside XLA's figure for the plain step, an estimate that is too high would hide any gain.
        gains = _LEANEST[0] * floor < self.untouched.peak
        if is_promising(0 if gains else _WELL_BELOW * floor):
            consider(self._best(int(floor * _LEANEST[0]), self._lean), margin=0)
        # From here on, the estimate has proved too low. The next plan may tie, and be much faster.
        if is_promising(floor * _LEANEST[1]) and self._lean.best(0).host_bytes(1):
            consider(self._best(int(floor * _LEANEST_COPIES), self._lean), margin=1)
        if is_promising(floor * _LEANEST[1]):
            consider(self._best(int(floor * _LEANEST[1]), self._lean), margin=1)
        if is_promising(_WELL_BELOW * floor):
            consider(self._best(int(self._bolder.best(0).peak * _LEANEST[0]), self._bolder))
        if is_promising(_WELL_BELOW * floor * _LEANEST[1]) and self._without_offload:
            consider(self._without_offload)
        if self._lean is not self._pinned and is_promising(0):  # Its rules may know of much less.
            consider(self._best(int(self._pinned.best(0).peak * _LEANEST[0]), self._pinned))
        if self._joins_scans and is_promising(0):
            least = self.search.best(0).peak
            consider(self._best(int(least * _LEANEST[0]), self.search), margin=_LEANEST[0])
            if (alike := self._layers_alike(self._undivided[0], 0)).peak > least:
                consider(alike, margin=_SECTIONS_GAIN)
        if not found:
            raise MemoryError("The step does not compile for this device under any plan found.")
        lowest = min(step.memory.peak for step in found)
        limit = budget if lowest <= budget else _TIE * lowest
        ties = (step for step in found if step.memory.peak <= limit)
        return min(ties, key=lambda step: step.plan.seconds if step.plan else 0)

    @property
    def _joins_scans(self) -> bool:
        """XLA can then fuse a layer's work into its matmuls, which may be leaner than any order."""
        bodies = (body for loop in self.untouched.inner_plans() for body in loop.bodies)
        return any(body.is_joined for body in bodies)

    @functools.cached_property
    def _bolder(self) -> Search:
        """By the first edition. Its floor is too low, so its plans leave more room for holes."""
        return Search(self._graph_by(editions.FIRST), self.search.means, self._host_room)

    def costly_rules(self) -> list[Rule]:
        """The rules without any one of which the leanest plan would be leaner."""

        def floor(rules: tuple[Rule, ...]) -> int:
            graph = self._graph_by(self.edition, rules)
            return self._search(graph, offload=self.request.offload).best(0, thorough=False).peak

        rules = self.request.rules
        with_all = floor(rules) if rules else 0
        costly = [r for r in rules if floor(tuple(x for x in rules if x != r)) < 0.98 * with_all]
        return costly or (list(rules) if rules and floor(()) < 0.98 * with_all else [])

    def _fixed_estimate(self) -> int:
        graph = self.graph
        inputs = sum(graph.sizes[value] for value in graph.inputs if value not in graph.donated)
        return inputs + sum(graph.sizes[value] for value in graph.outputs)
