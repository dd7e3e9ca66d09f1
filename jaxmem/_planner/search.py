"""The search of one graph: its seeds and loops, and what a set of decisions amounts to."""

import contextlib
import dataclasses
import functools
import gc
import math
from collections.abc import Hashable, Iterator

import numpy as np

from jaxmem._planner import cuts, editions, offload, schedule
from jaxmem._planner.calls import CallSearch
from jaxmem._planner.cuts import Choice, Seed
from jaxmem._planner.descent import Descent
from jaxmem._planner.graph import Graph, Means, Pair, outline
from jaxmem._planner.loops import LEVELS, UNLIMITED, InnerSearch, NestSearch, PairSearch
from jaxmem._planner.plans import GraphPlan, Inner, NestPlan
from jaxmem._planner.schedule import Chunks
from jaxmem._planner.timeline import Timeline, measure

_FASTEST_SEEDS = 3  # Their rough times can be a few percent out of order.


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """A search makes millions of small objects and keeps most. Python's collector would go over
    them again and again, which adds about a fifth to a large graph's time.
    """
    if not gc.isenabled():  # Whoever turned it off will turn it on, perhaps in another thread.
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


class Search:
    """Plans one graph, for any number of budgets."""

    def __init__(
        self,
        graph: Graph,
        means: Means,
        host_budget: float = math.inf,
        runs: int = 1,
        *,
        is_stacked: bool = False,
    ) -> None:
        """`runs` of the graph wait for their backward halves at once, if all of them save. With
        `is_stacked`, they wait in a scan's stack.
        """
        self.graph, self.means, self.host_budget = graph, means, host_budget
        self._timelines: dict[Hashable, Timeline] = {}
        self._graphs: dict[Inner, Graph] = {}
        self._plans: dict[tuple[int, int, bool], GraphPlan] = {}
        share = host_budget / max(len(graph.pairs) + len(graph.nests), 1)
        self.loops = [self._pair_search(pair, share, runs, is_stacked) for pair in graph.pairs]
        for nest in graph.nests:
            bodies = [Search(body, means, share / len(nest.bodies)) for body in nest.bodies]
            self.loops.append(NestSearch(bodies, nest.trips))
        if len(self.loops) > 1:
            self._share_searches()

    def _share_searches(self) -> None:
        """Unrolled layers may each have a loop, and then most of those are alike."""
        ops = self.graph.ops
        parts: list[tuple[object, ...]] = [
            (
                p.bodies,
                p.length,
                p.unroll,
                p.carry_bytes,
                [*p.outer],
                p.is_choice,
                ops[p.forward].repeatable,
            )
            for p in self.graph.pairs
        ]
        parts += [(nest.bodies, nest.trips) for nest in self.graph.nests]
        models: dict[Hashable, InnerSearch] = {}
        for loop, part in zip(self.loops, parts, strict=True):
            loop.model = models.setdefault(outline(part), loop)

    def _pair_search(
        self, pair: Pair, host_budget: float, runs: int, is_stacked: bool
    ) -> InnerSearch:
        graph, means = self.graph, self.means
        if is_stacked and not means.restacks:
            means = dataclasses.replace(means, link=None)
        is_stacked |= pair.length > 1
        if pair.length > 1 or not (pair.is_choice or graph.edition >= editions.CROWDS):
            body = Search(
                pair.bodies[0], means, host_budget, runs * pair.length, is_stacked=is_stacked
            )
            may_rerun = means.recompute and graph.ops[pair.forward].repeatable
            return PairSearch(pair, body, may_rerun=may_rerun)
        alike = sum(other.length == 1 and 2 * other.bulk >= pair.bulk for other in graph.pairs)
        link = means.link and dataclasses.replace(means.link, prefetch_in_loops=False)
        means, host_budget = (
            dataclasses.replace(means, link=link),
            host_budget * alike / len(pair.bodies),
        )
        bodies = [
            Search(body, means, host_budget, runs * alike, is_stacked=is_stacked)
            for body in pair.bodies
        ]
        return CallSearch(pair, bodies, runs * alike)

    def untouched(self, repeat: int = 1) -> GraphPlan:
        """The plan that keeps all that no rule says otherwise about."""
        inner = tuple(loop.untouched() for loop in self.loops)
        return self.evaluate(np.zeros(len(self.graph.ops), bool), inner, UNLIMITED, repeat)

    def best(self, budget: int, *, repeat: int = 1, thorough: bool = True) -> GraphPlan:
        """The fastest plan found whose temporaries fit `budget`, or else the leanest."""
        key = budget, repeat, thorough
        if key not in self._plans:
            with _collector_paused():
                descent = Descent(self, budget, repeat)
                if thorough:
                    descent.improve()
                    descent.nest()
            self._plans[key] = descent.plan
        return self._plans[key]

    def least_seconds(self) -> float:
        """About the time of the fastest plan, with no budget."""
        seeds = sorted(self.seeds, key=lambda seed: seed.seconds)[:_FASTEST_SEEDS]
        inner = self.level(LEVELS - 1)
        return min(self.evaluate(seed.choice, inner, UNLIMITED, 1).seconds for seed in seeds)

    def adopt(self, plan: GraphPlan) -> GraphPlan:
        """The plan with the decisions of `plan`, which is for a graph with the same outline."""
        both = zip(self.loops, plan.inner_plans(), strict=True)
        inner = tuple(loop.adopt(theirs) for loop, theirs in both)
        return self.evaluate(plan.choice, inner, plan.budget, plan.repeat, plan.chunks)

    def level(self, level: int) -> Inner:
        return tuple(loop.levels[level] for loop in self.loops)

    @functools.cached_property
    def seeds(self) -> list[Seed]:
        if not self.means.recompute:
            return [Seed(np.zeros(len(self.graph.ops), bool), 0, 0)]
        return cuts.seeds(self._using(self.level(0)))

    def timeline(self, choice: Choice, inner: Inner, chunks: Chunks = ()) -> Timeline:
        key = choice.tobytes(), inner, chunks
        if key not in self._timelines:
            demands = self.graph.demands
            recomputed = set(np.flatnonzero(choice).tolist())
            recomputed.update(demands.recompute | demands.derive if self.means.recompute else ())
            graph = self._using(inner)
            # Many choices differ only in ops that nothing would run again.
            same = key if chunks else (schedule.effective(graph, recomputed), inner)
            if same not in self._timelines:
                self._timelines[same] = measure(schedule.build(graph, recomputed, chunks))
            self._timelines[key] = self._timelines[same]
        return self._timelines[key]

    def evaluate(
        self, choice: Choice, inner: Inner, budget: int, repeat: int, chunks: Chunks = ()
    ) -> GraphPlan:
        measured = self.timeline(choice, inner, chunks)
        room = self.host_budget - repeat * sum(plan.host_bytes for plan in inner)
        copies = offload.choose(measured, self.means.link, budget, room, repeat)
        owners = [(p.forward, p.backward) for p in self.graph.pairs]
        owners += [(nest.op, nest.op) for nest in self.graph.nests]
        by_op = {op: plan for ops, plan in zip(owners, inner, strict=True) for op in ops}
        is_loose = self.means.loosens and self.graph.launch_seconds > 0 and not copies.copies
        is_joined = self.means.loosens and self.graph.joins_stages and not is_loose
        return GraphPlan(
            choice, chunks, budget, measured, copies, repeat, by_op, is_loose, is_joined
        )

    def _using(self, inner: Inner) -> Graph:
        """The graph with the sizes and times that its loops have under these plans."""
        if not inner:
            return self.graph
        if inner not in self._graphs:
            ops, sizes = list(self.graph.ops), list(self.graph.sizes)
            pairs, nests = iter(self.graph.pairs), iter(self.graph.nests)
            for plan in inner:
                if isinstance(plan, NestPlan):
                    at = next(nests).op
                    ops[at] = dataclasses.replace(
                        ops[at], workspace=plan.peak, seconds=plan.seconds
                    )
                    continue
                pair = next(pairs)
                sizes[pair.bundle] = plan.bundle_bytes
                reread = [value for inside in sorted(plan.rereads) for value in pair.outer[inside]]
                for half, at in enumerate((pair.forward, pair.backward)):
                    ops[at] = dataclasses.replace(
                        ops[at],
                        inputs=tuple(dict.fromkeys([*ops[at].inputs, *(reread if half else ())])),
                        workspace=plan.workspace[half],
                        seconds=plan.loop_seconds[half],
                    )
            self._graphs[inner] = dataclasses.replace(self.graph, ops=ops, sizes=sizes)
        return self._graphs[inner]
