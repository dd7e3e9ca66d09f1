"""Plans for a pair that runs once: a `shard_map`, or a `cond` with a plan for each branch."""

import collections
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from jaxmem._planner.graph import Pair
from jaxmem._planner.loops import UNLIMITED, InnerSearch
from jaxmem._planner.plans import GraphPlan, PairPlan, Range

if TYPE_CHECKING:
    from jaxmem._planner.search import Search


class CallSearch(InnerSearch[PairPlan]):
    """In a stack of layers, `crowd` such bundles wait while one body works. So a body is planned as
    that of a loop of this length, and a budget is the share of one iteration.
    """

    def __init__(self, pair: Pair, bodies: Sequence["Search"], crowd: int) -> None:
        super().__init__(bodies, 1)
        self._pair, self._crowd = pair, crowd

    def size(self, plan: PairPlan) -> int:
        return max(part.body.peak for part in plan.ranges) // self._crowd

    def untouched(self) -> PairPlan:
        return self.of(body.untouched() for body in self.bodies)

    def adopt(self, plan: PairPlan) -> PairPlan:
        return self.of(b.adopt(r.body) for b, r in zip(self.bodies, plan.ranges, strict=True))

    def _best(self, budget: int, *, thorough: bool) -> PairPlan:
        room, repeat = min(budget * self._crowd, UNLIMITED), self._crowd
        return self.of(body.best(room, repeat=repeat, thorough=thorough) for body in self.bodies)

    def of(self, bodies: Iterable[GraphPlan]) -> PairPlan:
        ranges = tuple(Range(1, body) for body in bodies)
        slots: collections.Counter[int] = collections.Counter()  # Branches share those of a size.
        workspace, seconds = [0, 0], [0.0, 0.0]
        rereads: set[int] = set()
        for body in (part.body for part in ranges):
            turn, kept = body.schedule.turn, body.offload.kept_bytes
            assert turn is not None
            slots |= collections.Counter(body.timeline.saved[buffer] for buffer in body.kept)
            own = body.offload.nbytes - (body.repeat - 1) * kept - body.doubled * (body.repeat > 1)
            # XLA holds a `cond`'s operands to its end, as it does a loop's stack.
            backward = own + body.doubled * self._pair.is_choice
            halves = int(own[: turn + 1].max()), int(backward[turn:].max())
            workspace = [max(w, half - kept) for w, half in zip(workspace, halves, strict=True)]
            forward = float(body.timeline.clock[turn])
            seconds = max(seconds, [forward, body.seconds - forward], key=sum)
            rereads.update(body.schedule.read_after_turn)
        return PairPlan(
            ranges,
            sum(slots.elements()),
            (workspace[0], workspace[1]),
            (seconds[0], seconds[1]),
            frozenset(rereads & self._pair.outer.keys()),
            is_choice=self._pair.is_choice,
        )
