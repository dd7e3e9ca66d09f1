"""What the planner decides."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from jaxmem._planner import sections, slices
from jaxmem._planner.cuts import Choice
from jaxmem._planner.offload import Offload
from jaxmem._planner.schedule import Chunks, Schedule
from jaxmem._planner.timeline import Timeline


@dataclasses.dataclass(frozen=True, eq=False)
class GraphPlan:
    """How to run one graph: a whole step, or one iteration of a loop in it."""

    choice: Choice
    chunks: Chunks
    budget: int
    """The temporaries that its copies were chosen for."""
    timeline: Timeline
    offload: Offload
    repeat: int
    """How many runs of a pair's forward half wait for its backward half."""
    inner: dict[int, "PairPlan | NestPlan"]
    """By op. A pair's plan is there for both of its ops."""
    is_loose: bool = False
    """Whether no barriers hold its order. XLA then fuses more, and may pass the estimated peak."""
    is_joined: bool = False
    """Whether barriers stand only between sections of several stages, with the same effects."""

    @property
    def schedule(self) -> Schedule:
        return self.timeline.schedule

    @functools.cached_property
    def peak(self) -> int:
        """The estimated bytes of temporaries."""
        return int(self.offload.nbytes.max())

    @property
    def kept(self) -> set[int]:
        """The buffers that pass its turn on the device."""
        away = {copy.buffer for copy in self.offload.copies if copy.crosses}
        return self.timeline.saved.keys() - away

    @functools.cached_property
    def late(self) -> list[slices.Slice]:
        """Its own reads from its scan's stacks. The loop makes the others."""
        saved = slices.of_saved(self.schedule, frozenset(self.timeline.saved.keys() - self._copied))
        return [*slices.of_inputs(self.schedule), *saved] if self._has_all_barriers else saved

    @functools.cached_property
    def early(self) -> set[int]:
        """The outputs that it writes to its scan's stacks itself."""
        return slices.of_outputs(self.schedule) if self._has_all_barriers else set()

    @functools.cached_property
    def unsummed(self) -> set[int]:
        """The buffers of `Graph.unsummed`, but for those that are saved or copied."""
        partial = self.schedule.graph.unsummed
        found = {b for b, value in enumerate(self.schedule.origin) if value in partial}
        return found - self.timeline.saved.keys() - self._copied

    @functools.cached_property
    def trailing(self) -> frozenset[int]:
        """The buffers that skip a barrier. With all the barriers, memory comes before overlap."""
        return self.schedule.graph.trailing - self._copied if self.is_joined else frozenset()

    @property
    def _copied(self) -> set[int]:
        return {copy.buffer for copy in self.offload.copies}

    @property
    def _has_all_barriers(self) -> bool:
        """In sections, a scan's weights pass none, so that their gathers can start early."""
        return not (self.is_joined or self.is_loose)

    @functools.cached_property
    def doubled(self) -> NDArray[np.int64]:
        """At each stage, the bytes that it keeps which stand in its loop's stack as well."""
        return self.timeline.doubled(self.kept)

    @functools.cached_property
    def unstacked(self) -> NDArray[np.int64]:
        """What each stage needs more if it keeps them in a stack of one row, which XLA removes.

        A reshape is left in its place, through which a GPU writes over nothing.
        """
        nbytes, kept = np.zeros_like(self.timeline.nbytes), self.kept
        for stage, _, operands, more in self.timeline.overwrites:
            if self.schedule.graph.fuses_freely and kept.issuperset(operands):
                nbytes[stage] = max(nbytes[stage], more)
        return nbytes

    @functools.cached_property
    def seconds(self) -> float:
        """The estimated time of one run."""
        barriers = 0 if self.is_loose else len(self.schedule.stages) - 1  # Each splits a kernel.
        seconds = float(self.timeline.clock[-1]) + self.offload.seconds + self.stacking_seconds
        seconds += self.schedule.graph.overlap_seconds if self._has_all_barriers else 0
        return seconds + barriers * self.schedule.graph.launch_seconds

    @property
    def stacking_seconds(self) -> float:
        """The part of `seconds` in which its loop stacks what it keeps, and unstacks that."""
        graph = self.schedule.graph
        kernels = graph.launch_seconds and 2 * len(self.kept) * graph.launch_seconds
        return kernels + 2 * max(self.offload.kept_bytes - graph.hot_bytes, 0) * graph.byte_seconds

    @functools.cached_property
    def saving_stages(self) -> int:
        """After this many, its forward half has made all that it saves."""
        return max(
            (self.timeline.spans[buffer][0] + 1 for buffer in self.timeline.saved), default=0
        )

    @property
    def lacks_barriers(self) -> bool:
        bodies = (body for plan in self.inner_plans() for body in plan.bodies)
        return self.is_loose or self.is_joined or any(body.lacks_barriers for body in bodies)

    @property
    def has_chunks(self) -> bool:
        inner = [*self.inner_plans()]
        ranges = (part for plan in inner if isinstance(plan, PairPlan) for part in plan.ranges)
        is_here = bool(self.chunks) or any(part.chunk for part in ranges)
        return is_here or any(body.has_chunks for plan in inner for body in plan.bodies)

    @functools.cached_property
    def bounds(self) -> Sequence[int]:
        """The stage at which each section begins, and then the end."""
        stages = self.schedule.stages
        if not self.is_joined:
            return range(len(stages) + 1)
        alone = {*self.inner, self.schedule.graph.turn}
        fixed = [at for copy in self.offload.copies for at in copy.calls.values()]
        for at, stage in enumerate(stages):
            fixed += [at, at + 1] if stage[-1].op in alone else []
        return sections.bounds(self.timeline, fixed)

    def host_bytes(self, repeat: int) -> int:
        each, shared = self.offload.host_bytes
        return repeat * each + shared + sum(repeat * p.host_bytes for p in self.inner_plans())

    def inner_plans(self) -> Iterator["PairPlan | NestPlan"]:
        return iter(dict.fromkeys(self.inner.values()))


@dataclasses.dataclass(frozen=True, eq=False)
class Range:
    """Consecutive iterations of a pair that follow one plan."""

    count: int
    body: GraphPlan
    chunk: int = 0
    """If set, the forward loop saves only its carry, once in this many iterations, and each such
    chunk is run again just before its backward pass."""
    is_unrolled: bool = False
    """Whether a chunk is written out, with no loop and no stacks of its own."""

    @property
    def waiting(self) -> int:
        """How many iterations hold their saved values at once."""
        return self.chunk or self.count


@dataclasses.dataclass(frozen=True, eq=False)
class PairPlan:
    ranges: tuple[Range, ...]
    bundle_bytes: int
    workspace: tuple[int, int]
    """Beside the bundle, in the forward and in the backward loop."""
    loop_seconds: tuple[float, float]
    rereads: frozenset[int]
    """The inputs of the body that the backward loop reads from outside."""
    is_choice: bool = False
    """Whether the ranges are branches, of which one runs."""

    @property
    def bodies(self) -> tuple[GraphPlan, ...]:
        return tuple(part.body for part in self.ranges)

    @property
    def peak(self) -> int:
        return self.bundle_bytes + max(self.workspace)

    @property
    def seconds(self) -> float:
        return sum(self.loop_seconds)

    @property
    def host_bytes(self) -> int:
        return sum(part.body.host_bytes(part.waiting) for part in self.ranges)


@dataclasses.dataclass(frozen=True, eq=False)
class NestPlan:
    bodies: tuple[GraphPlan, ...]
    trips: int

    @property
    def peak(self) -> int:
        return max(body.peak for body in self.bodies)

    @property
    def seconds(self) -> float:
        return self.trips * max(body.seconds for body in self.bodies)

    @property
    def host_bytes(self) -> int:
        return sum(body.host_bytes(1) for body in self.bodies)


Inner = tuple[PairPlan | NestPlan, ...]
"""A plan for each of a graph's pairs, and then for each of its nests."""


def rank(peak: int, seconds: float, budget: int) -> tuple[int, float]:
    """Orders plans: those that fit by their time, then the others by their excess."""
    return max(peak - budget, 0), seconds
