"""Chooses what to offload from a schedule, and when each copy starts and ends."""

import dataclasses
from collections import Counter, defaultdict

import numpy as np
from numpy.typing import NDArray

from jaxmem._planner.graph import Link
from jaxmem._planner.timeline import Gap, Overwrite, Timeline

_NEGLIGIBLE = 0.01  # The smallest buffers, up to this share of the peak in all, stay.
# The ops that a small copy spares are small too. They run on one core, at about this share of the
# rates by which they are priced.
_SMALL_OPS_SPEED = 0.5


@dataclasses.dataclass(eq=False)
class Copy:
    """A buffer's trip off the device. Each call comes just before the stage that it names."""

    buffer: int
    nbytes: int
    store_start: int
    store_done: int
    fetch_start: int
    fetch_done: int
    crosses: bool
    """Whether the store is in a pair's forward loop and the fetch in its backward loop."""
    ahead: bool = False
    """Whether the backward iteration before the one that reads the buffer fetches it."""

    @property
    def calls(self) -> dict[str, int]:
        names = "store_start", "store_done", "fetch_start", "fetch_done"
        return {name: getattr(self, name) for name in names}


@dataclasses.dataclass(frozen=True, eq=False)
class Offload:
    copies: list[Copy]
    nbytes: NDArray[np.int64]
    """The temporaries at each stage, with what the other iterations have saved."""
    kept_bytes: int
    """What one iteration of a pair saves on the device."""
    seconds: float
    """The time that the copies add to one iteration."""

    @property
    def host_bytes(self) -> tuple[int, int]:
        """The space that each iteration takes, and the space that all of them share."""
        each = sum(copy.nbytes for copy in self.copies if copy.crosses)
        return each, sum(copy.nbytes for copy in self.copies) - each


def choose(
    timeline: Timeline, link: Link | None, budget: int, host_budget: float, repeat: int
) -> Offload:
    """Offloads as little as brings every stage within `budget`, or as near to it as can be.

    If the schedule is a pair's body, `repeat` iterations of it wait for the backward loop.
    """
    turn = timeline.schedule.turn
    kept = sum(timeline.saved.values()) if turn is not None else 0
    nbytes = timeline.nbytes + (repeat - 1) * kept
    if repeat > 1:
        nbytes += timeline.doubled(timeline.saved)
    if link is None or (nbytes.max() <= budget and not timeline.schedule.graph.demands.offload):
        return Offload([], nbytes, kept, 0.0)
    profile = _Profile(timeline, nbytes, repeat)
    gaps = profile.select(budget, host_budget)
    copies = _copies(gaps, profile)
    _widen(copies, timeline, link, nbytes, max(budget, int(nbytes.max())), repeat)
    kept -= sum(copy.nbytes for copy in copies if copy.crosses)
    spot = timeline.schedule.graph.spot_bytes
    seconds = _seconds([copy for copy in copies if copy.nbytes >= spot], timeline, link)
    seconds += sum(_spot_seconds(copy, link) for copy in copies if copy.nbytes < spot)
    return Offload(copies, nbytes, kept, seconds)


class _Profile:
    """The memory at each stage, as buffers leave and come back."""

    def __init__(self, timeline: Timeline, nbytes: NDArray[np.int64], repeat: int) -> None:
        self.timeline, self.nbytes, self.repeat = timeline, nbytes, repeat
        self._trips: Counter[int] = Counter()
        self._in_stage: dict[int, list[Overwrite]] = defaultdict(list)
        self._stages_of: dict[int, list[int]] = defaultdict(list)
        self._lost: Counter[int] = Counter()
        for overwrite in timeline.overwrites:
            self._in_stage[overwrite.stage].append(overwrite)
            for buffer in (overwrite.result, *overwrite.operands):
                self._stages_of[buffer].append(overwrite.stage)

    def crosses(self, gap: Gap) -> bool:
        turn = self.timeline.schedule.turn
        return turn is not None and gap.first <= turn < gap.end

    def stacked(self, gap: Gap) -> int:
        return (self.repeat - 1) * gap.nbytes if self.crosses(gap) else 0

    def shift(self, gap: Gap, sign: int) -> None:
        if stacked := self.stacked(gap):
            self.nbytes += sign * (stacked + gap.nbytes)
        else:
            self.nbytes[gap.first : gap.end] += sign * gap.nbytes
        self._trips[gap.buffer] -= sign
        for stage in self._stages_of.get(gap.buffer, ()):
            lost = max((o.nbytes for o in self._in_stage[stage] if self._is_lost(o)), default=0)
            self.nbytes[stage] += lost - self._lost[stage]
            self._lost[stage] = lost

    def _is_lost(self, overwrite: Overwrite) -> bool:
        """XLA shares no buffer that a copy call aliases."""
        trips = self._trips
        return bool(trips[overwrite.result]) or all(trips[b] for b in overwrite.operands)

    def worst(self, gap: Gap) -> int:
        """The fullest of the stages that `gap` weighs on."""
        return int((self.nbytes if self.stacked(gap) else self.nbytes[gap.first : gap.end]).max())

    def select(self, budget: int, host_budget: float) -> list[Gap]:
        # The longest-idle buffers go first: they relieve the most stages, and hide best.
        left = sorted(self.timeline.gaps, key=lambda g: (not g.demanded, not self.crosses(g)))
        chosen: list[Gap] = []
        while True:
            waiting, left = left, []
            for gap in waiting:
                space = gap.nbytes + self.stacked(gap)
                if gap.demanded or (space <= host_budget and self.worst(gap) > budget):
                    self.shift(gap, -1)
                    host_budget -= space
                    chosen.append(gap)
                else:
                    left.append(gap)
            # A lost overwrite can fill a stage that had room.
            if len(left) == len(waiting) or self.nbytes.max() <= budget:
                break
        chosen.sort(key=lambda gap: (gap.nbytes, gap.end - gap.first))
        limit = int(self.nbytes.max())
        if limit > budget:
            chosen = self._without(chosen, limit - 1, self._fills_to(limit))
            limit = int(self.nbytes.max())
        # Later choices can make earlier ones needless. Small buffers return first, since each
        # copy has a fixed cost.
        limit = budget if limit <= budget else limit + int(limit * _NEGLIGIBLE)
        return self._without(chosen, limit, {gap.buffer for gap in chosen})

    def _fills_to(self, peak: int) -> set[int]:
        """The buffers whose copies may have raised a stage to `peak`."""
        stages = [at for at, lost in self._lost.items() if lost and self.nbytes[at] == peak]
        return {b for at in stages for o in self._in_stage[at] for b in (o.result, *o.operands)}

    def _without(self, gaps: list[Gap], limit: int, buffers: set[int]) -> list[Gap]:
        """Takes back each copy of `buffers` that `limit` leaves room for."""
        needed = []
        for gap in gaps:
            if gap.buffer in buffers and not gap.demanded:
                self.shift(gap, +1)
                if self.worst(gap) <= limit:
                    continue
                self.shift(gap, -1)
            needed.append(gap)
        return needed


def _copies(gaps: list[Gap], profile: _Profile) -> list[Copy]:
    """The copies with their shortest windows."""
    copies = []
    back: dict[int, int] = {}  # When each buffer was last fetched.
    turn = profile.timeline.schedule.turn
    for gap in sorted(gaps, key=lambda gap: gap.first):
        start = max(gap.ready, back.get(gap.buffer, 0))
        if turn is not None and gap.first > turn:
            start = max(start, turn + 1)  # No copy is in flight between the two loops.
        back[gap.buffer] = gap.end + 1
        crosses = profile.crosses(gap)
        copies.append(Copy(gap.buffer, gap.nbytes, start, gap.first, gap.end, gap.end, crosses))
    return copies


def _widen(
    copies: list[Copy],
    timeline: Timeline,
    link: Link,
    nbytes: NDArray[np.int64],
    limit: int,
    repeat: int,
) -> None:
    """Lengthens each window until compute hides the copy, as far as `limit` allows."""
    clock, turn = timeline.clock, timeline.schedule.turn

    free = 0.0  # When the link has finished the stores so far.
    for copy in sorted(copies, key=lambda copy: (copy.store_start, copy.store_done)):
        free = max(free, clock[copy.store_start]) + link.lead * copy.nbytes / link.bytes_per_second
        latest = turn if turn is not None and copy.crosses else copy.fetch_start - 1
        while (
            copy.store_done < latest
            and clock[copy.store_done] < free
            and nbytes[copy.store_done] + copy.nbytes <= limit
        ):
            nbytes[copy.store_done] += copy.nbytes
            copy.store_done += 1

    due = np.inf  # When the link must be free for the fetches that follow.
    for copy in sorted(copies, key=lambda copy: -copy.fetch_done):
        due = min(due, clock[copy.fetch_done]) - link.lead * copy.nbytes / link.bytes_per_second
        earliest = turn + 1 if turn is not None and copy.crosses else copy.store_done + 1
        while (
            copy.fetch_start > earliest
            and clock[copy.fetch_start] > due
            and nbytes[copy.fetch_start - 1] + copy.nbytes <= limit
        ):
            copy.fetch_start -= 1
            nbytes[copy.fetch_start] += copy.nbytes

    if turn is None or repeat == 1 or not link.prefetch_in_loops:
        return
    # What an iteration needs first has no compute before it, except that of the iteration before.
    # That takes a buffer to fetch into, and the loop's carry.
    for copy in sorted(copies, key=lambda copy: copy.fetch_done):
        window = clock[copy.fetch_done] - clock[copy.fetch_start]
        if (
            copy.crosses
            and copy.nbytes >= timeline.schedule.graph.spot_bytes
            and window < copy.nbytes / link.bytes_per_second
            and nbytes[turn:].max() + 2 * copy.nbytes <= limit
        ):
            nbytes[turn:] += 2 * copy.nbytes
            copy.ahead, copy.fetch_start, copy.fetch_done = True, turn + 1, len(nbytes)


def _spot_seconds(copy: Copy, link: Link) -> float:
    """It wakes no thread, so its four calls cost about as much as one that does."""
    return _SMALL_OPS_SPEED * (2 * copy.nbytes / link.bytes_per_second + link.call_seconds)


def _seconds(copies: list[Copy], timeline: Timeline, link: Link) -> float:
    """Plays the copies against the compute, with one queue for each direction."""
    calls = defaultdict(list)
    for copy in copies:
        stages = copy.store_start, copy.store_done, copy.fetch_start, copy.fetch_done
        for call, stage in enumerate(stages):
            calls[stage, call].append(copy)
    stalled, free = 0.0, [0.0, 0.0]
    arrival: dict[Copy, float] = {}
    for (stage, call), group in sorted(calls.items()):
        direction, is_done = divmod(call, 2)
        for copy in sorted(group, key=lambda copy: (copy.store_done, copy.fetch_done)[direction]):
            now = timeline.clock[stage] + stalled
            if is_done:
                stalled += max(0.0, arrival[copy] - now)
            else:
                free[direction] = max(free[direction], now) + copy.nbytes / link.bytes_per_second
                arrival[copy] = free[direction]
    moving = 2 * sum(copy.nbytes for copy in copies) / link.bytes_per_second
    calling = 4 * len(copies) * link.call_seconds
    return float(link.exposed * moving + (1 - link.exposed) * stalled + calling)
