"""Plans for ops with bodies, each within an allowance that the search around it hands out."""

import abc
import bisect
import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Generic, TypeVar

import numpy as np

from jaxmem._planner.graph import Pair
from jaxmem._planner.plans import NestPlan, PairPlan, Range, rank
from jaxmem._planner.ranges import added_up, rerun_flops

if TYPE_CHECKING:
    from jaxmem._planner.search import Search

LEVELS = 7
UNLIMITED = 2**62
_STEP_DOWN = 1.1
_SMALL_BODY = 40  # In ops. It has few seeds, and a full search of it is quick.
_WORTH_A_SPLIT = 0.99  # Each range is compiled apart, so a split has to gain this much.
_FEWER_FLOPS = 0.9
_UNROLLED_SIZES = (2, 4)  # Longer chunks gain next to nothing, and take longer to compile.
_UNROLLED_OPS = 160  # In a chunk, at most.
_UNROLLED_CHUNKS = 8  # At least. Fewer would spare little of what the carries take.

P = TypeVar("P", bound=PairPlan | NestPlan)


def _unrolled(part: Range) -> Range:
    """With its chunks unrolled if they can be."""
    can = part.chunk in _UNROLLED_SIZES and not (part.body.offload.copies or part.body.inner)
    return dataclasses.replace(part, is_unrolled=can)


class InnerSearch(abc.ABC, Generic[P]):
    def __init__(self, bodies: Sequence["Search"], trips: int) -> None:
        self.bodies, self.trips = bodies, trips
        self.model: InnerSearch[P] = self
        """The first loop with the same outline, which searches for all of them."""

    def best(self, budget: int, *, thorough: bool) -> P:
        plan = self.model._best(budget, thorough=thorough)
        return plan if self.model is self else self.adopt(plan)

    @abc.abstractmethod
    def _best(self, budget: int, *, thorough: bool) -> P: ...

    @abc.abstractmethod
    def adopt(self, plan: P) -> P:
        """The plan with the decisions of `plan`, which is for a loop with the same outline."""

    @abc.abstractmethod
    def untouched(self) -> P: ...

    def size(self, plan: P) -> int:
        """What `best` holds to its budget."""
        return plan.peak

    @functools.cached_property
    def levels(self) -> list[P]:
        """Plans from the leanest to the fastest."""
        if self.model is not self:
            return list(map(self.adopt, self.model.levels))
        leanest, fastest = self.best(0, thorough=False), self.best(UNLIMITED, thorough=False)
        budgets = np.geomspace(max(self.size(leanest), 1), max(self.size(fastest), 1), LEVELS)[1:-1]
        return [leanest, *(self.best(int(budget), thorough=False) for budget in budgets), fastest]


class NestSearch(InnerSearch[NestPlan]):
    def _best(self, budget: int, *, thorough: bool) -> NestPlan:
        bodies = tuple(body.best(budget, thorough=thorough) for body in self.bodies)
        return NestPlan(bodies, self.trips)

    def adopt(self, plan: NestPlan) -> NestPlan:
        both = zip(self.bodies, plan.bodies, strict=True)
        return NestPlan(tuple(body.adopt(theirs) for body, theirs in both), self.trips)

    def untouched(self) -> NestPlan:
        return NestPlan(tuple(body.untouched() for body in self.bodies), self.trips)


class PairSearch(InnerSearch[PairPlan]):
    def __init__(self, pair: Pair, body: "Search", *, may_rerun: bool) -> None:
        super().__init__([body], pair.length)
        self._pair, self._body, self._may_rerun = pair, body, may_rerun
        unrolls = body.means.loosens and body.graph.launch_seconds and 2 * pair.unroll <= self.trips
        self._trip = pair.unroll if unrolls else 1
        """The iterations in a trip of the loop. Ranges and chunks hold whole trips."""

    def untouched(self) -> PairPlan:
        return self._plan(Range(self._pair.length, self._body.untouched(self._pair.length)))

    def adopt(self, plan: PairPlan) -> PairPlan:
        ours = (dataclasses.replace(r, body=self._body.adopt(r.body)) for r in plan.ranges)
        return self._plan(*ours)

    def _best(self, budget: int, *, thorough: bool) -> PairPlan:
        def order(plan: PairPlan) -> tuple[int, float]:
            return rank(plan.peak, plan.seconds, budget)

        length = self._pair.length
        body = self._body.best(budget, repeat=length, thorough=thorough)
        best = self._plan(Range(length, body))
        if self._body.means.divides:
            best = min([best, *self._chunked(budget)], key=order)
            splits = self._splits(Range(length, body), budget) if thorough else ()
            worthy = (split for split in splits if self._is_worthy(split, best, budget))
            best = min(worthy, key=order, default=best)
        return self._plan(*(piece for part in best.ranges for piece in self._whole_trips(part)))

    def _is_worthy(self, split: PairPlan, best: PairPlan, budget: int) -> bool:
        if best.peak > budget and self._body.means.splits_leanest:
            return split.peak <= max(budget, _WORTH_A_SPLIT * best.peak)
        share = _WORTH_A_SPLIT
        if split.ranges[0].is_unrolled and rerun_flops(split) < _FEWER_FLOPS * rerun_flops(best):
            share = 1  # Such a body is small and compiles quickly, so any gain will do.
        return split.peak <= budget and split.seconds < share * best.seconds

    def _whole_trips(self, part: Range) -> list[Range]:
        rest = part.count % self._trip
        if part.body.is_loose and 0 < rest < part.count and not part.chunk:
            return [Range(part.count - rest, part.body), Range(rest, part.body)]
        return [part]

    def checked(self, ranges: Sequence[Range]) -> PairPlan:
        """The plan with these ranges, which come from a file."""
        whole = sum(part.count for part in ranges) == self.trips
        if not whole or not all(
            part.count > 0 and (part.chunk == 0 or self._can_chunk(part)) for part in ranges
        ):
            raise ValueError("its ranges do not divide the loop")
        return self._plan(*(_unrolled(part) if part.is_unrolled else part for part in ranges))

    def _can_chunk(self, part: Range) -> bool:
        return self._may_rerun and 0 < part.chunk < part.count and part.count % part.chunk == 0

    @functools.cached_property
    def _chunk_sizes(self) -> list[int]:
        """For bodies that save as much as their carry, nine times that, and as little as can be."""
        length, root = self._pair.length, math.isqrt(self._pair.length)
        sizes = set()
        for chunk in {root, max(root // 3, 2)}:
            # A divisor leaves no remainder, which would be compiled as a range of its own.
            near = [k for k in range(max(2, chunk * 3 // 4), chunk * 3 // 2 + 1) if length % k == 0]
            sizes.add(min(near, key=lambda k: abs(k - chunk), default=chunk))
        least = self._body.best(0, repeat=length, thorough=False).offload.kept_bytes
        if 0 < 1.5 * least < self._pair.carry_bytes:
            sizes.add(min(math.isqrt(length * self._pair.carry_bytes // least), length // 2))
        return sorted({max(size // self._trip, 1) * self._trip for size in sizes})

    @property
    def _unrolled_sizes(self) -> list[int]:
        """Of the chunks that are unrolled.

        A CPU runs a body of small ops no faster that way, and the user's own `unroll` comes first.
        """
        graph = self._body.graph
        is_tiny = graph.on_cpu and graph.launch_seconds > 0
        if is_tiny or self._trip > 1 or self._body.loops or not self._body.means.unrolls_chunks:
            return []
        most = min(_UNROLLED_OPS // len(graph.ops), self.trips // _UNROLLED_CHUNKS)
        return [size for size in _UNROLLED_SIZES if size <= most]

    def _chunked(self, budget: int) -> Iterator[PairPlan]:
        """Nested checkpoints, whose memory grows as the square root of the length."""
        length, carry = self._pair.length, self._pair.carry_bytes
        if not self._may_rerun or length < 6:
            return
        for size in sorted({*self._chunk_sizes, *self._unrolled_sizes}):
            rest = length % size
            checkpoints = length // size * carry
            body = self._body.best(max(budget - checkpoints, 0), repeat=size, thorough=False)
            chunks = Range(length - rest, body, size)
            chunks = _unrolled(chunks) if size in self._unrolled_sizes else chunks
            yield self._plan(*(part for part in (chunks, Range(rest, body)) if part.count))

    def _splits(self, fitting: Range, budget: int) -> Iterator[PairPlan]:
        """Plans whose last iterations save more than the others, since they are needed first."""
        wholes = [plan.ranges[0] for plan in self.levels if not plan.ranges[0].chunk]
        wholes += self._between(fitting)
        for lean in (fitting, *wholes, *(plan.ranges[0] for plan in self._chunked(budget))):
            for fast in wholes:
                if lean.chunk or (
                    fast.body.offload.kept_bytes > lean.body.offload.kept_bytes
                    and fast.body.seconds < lean.body.seconds
                ):
                    yield from self._split(lean, fast, budget)

    def _between(self, lean: Range) -> Iterator[Range]:
        """Bodies that save more than `lean`, from the fastest down. The levels may skip them."""
        body = self.levels[-1].ranges[0].body
        is_small = len(self._body.graph.ops) <= _SMALL_BODY and not self._body.loops
        for _ in range(LEVELS):
            less = int(body.peak / _STEP_DOWN)
            if less <= lean.body.peak:
                return
            body = self._body.best(less, repeat=self.trips, thorough=is_small)
            yield Range(self.trips, body)

    def _split(self, lean: Range, fast: Range, budget: int) -> Iterator[PairPlan]:
        """The split with the fewest lean iterations that fits, or else the one with the most."""

        def plan(count: int) -> PairPlan:
            last = Range(self.trips - count, fast.body)
            return self._plan(dataclasses.replace(lean, count=count), last)

        counts = range(2 * lean.chunk or self._trip, self.trips, lean.chunk or self._trip)
        at = bisect.bisect(counts, False, key=lambda count: plan(count).peak <= budget)
        leanest = counts[-1:] if self._body.means.splits_leanest else ()
        return map(plan, counts[at : at + 1] or leanest)

    def _plan(self, *ranges: Range) -> PairPlan:
        return added_up(self._pair, ranges)
