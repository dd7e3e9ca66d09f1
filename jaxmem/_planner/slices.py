"""Decides when a scan's iteration reads and writes the large rows of its stacks.

Left to the loop, a layer's weights and saved values are all copied out at the start of an
iteration, and the weights' gradients can wait for its end. A row that is read in its own stage
takes no memory until then, and none at all if it melts into its readers.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from jaxmem._planner.graph import Kind
from jaxmem._planner.schedule import Schedule

_LARGE = 2**16


class Slice(NamedTuple):
    """One read from a stack, which serves the stages `first` to `last`."""

    buffer: int
    first: int
    last: int
    is_copy: bool
    """False if it melts into its readers."""
    is_repeat: bool = False
    """Whether the same half has made a copy of it before."""


def of_inputs(schedule: Schedule) -> list[Slice]:
    """In both halves."""
    return _slices(schedule, schedule.graph.sliced or frozenset(), 0)


def of_saved(schedule: Schedule, kept: frozenset[int]) -> list[Slice]:
    """In the backward half. A body of small ops is spared the kernels that this can add."""
    if schedule.graph.sliced is None or schedule.turn is None or schedule.graph.launch_seconds:
        return []
    return _slices(schedule, kept, schedule.turn + 1)


def of_outputs(schedule: Schedule) -> set[int]:
    """The large ones, but for those that the backward half is given and only passes on."""
    graph = schedule.graph
    made = (buffer for buffer in graph.stacked if graph.producer.get(buffer) != graph.turn)
    return {buffer for buffer in made if schedule.size(buffer) >= _LARGE}


def _slices(schedule: Schedule, buffers: frozenset[int], start: int) -> list[Slice]:
    graph, turn = schedule.graph, schedule.turn or 0
    large = {buffer for buffer in buffers if schedule.size(buffer) >= _LARGE}
    least_copied = Kind.REDUCE if graph.on_cpu else Kind.HEAVY
    # For a buffer in one half, the stages that read it, and whether each needs it in memory.
    reads: dict[tuple[int, bool], dict[int, bool]] = defaultdict(lambda: defaultdict(bool))
    for at, stage in enumerate(schedule.stages[start:] if large else (), start):
        for step in stage:
            for buffer in large.intersection(step.inputs):
                reads[buffer, at > turn][at] |= graph.ops[step.op].kind >= least_copied
    return [
        found
        for (buffer, _), stages in reads.items()
        for found in _serving(buffer, stages, may_repeat=buffer in graph.lasting)
    ]


def _serving(buffer: int, stages: dict[int, bool], *, may_repeat: bool) -> Iterator[Slice]:
    """A weight is copied twice at most, so that it does not wait from its rerun to its gradient."""
    copied = [at for at, is_copy in stages.items() if is_copy]
    first, last = (copied[0], copied[-1]) if copied else (0, -1)
    yield from (Slice(buffer, at, at, False) for at in stages if not first <= at <= last)
    inside = [at for at in stages if first <= at <= last]
    before, after = max(pairwise(inside), key=lambda gap: gap[1] - gap[0], default=(0, 0))
    if may_repeat and after - before > 1:
        yield Slice(buffer, first, before, True)
        yield Slice(buffer, after, last, True, is_repeat=True)
    elif copied:
        yield Slice(buffer, first, last, True)
