"""Joins a schedule's stages into sections, with no barriers inside.

On a GPU, XLA fuses across matmuls and merges those that share an operand, and a barrier after each
one prevents both. Left alone with one layer, it finds about as lean an order as the planned one.
So barriers stay only where little of the work in hand is alive, which is between layers.
"""

from collections.abc import Iterable, Iterator
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from jaxmem._planner.timeline import Timeline

_LONGEST = 40  # In stages. The backward pass of a transformer's layer has about 30.
_DEEP = 1.5  # At 3, a section holds several of a ResNet's blocks, and the peak rises by a fifth.


def bounds(timeline: Timeline, fixed: Iterable[int]) -> list[int]:
    """The stage at which each section begins, and then the end. All of `fixed` are among them."""
    stages, widths = timeline.schedule.stages, _widths(timeline)
    phases = [stage[-1].phase for stage in stages]
    found = {0, len(stages), *fixed, *(at + 1 for at in np.flatnonzero(np.diff(phases)).tolist())}
    for start, end in pairwise(sorted(found)):
        found.update(_narrows(widths, start, end))
    return sorted(found)


def _widths(timeline: Timeline) -> NDArray[np.int64]:
    """The bytes that enter each stage from the last few of its own phase."""
    schedule = timeline.schedule
    made: dict[int, tuple[int, int]] = {}
    last: dict[int, int] = {}
    for at, stage in enumerate(schedule.stages):
        for step in stage:
            last.update((b, at) for b in step.inputs if b in made and made[b][1] == step.phase)
            made.update(dict.fromkeys(step.outputs, (at, step.phase)))
    change = np.zeros(len(schedule.stages) + 1, np.int64)
    for buffer, end in last.items():
        if buffer in timeline.spans and end - made[buffer][0] <= _LONGEST:
            change[made[buffer][0] + 1] += schedule.size(buffer)
            change[end + 1] -= schedule.size(buffer)
    return np.cumsum(change)


def _narrows(widths: NDArray[np.int64], start: int, end: int) -> Iterator[int]:
    """Divides at the narrowest place that has much wider ones on both sides, again and again."""
    waiting = [(start, end)]
    while waiting:
        start, end = waiting.pop()
        places, inside = np.arange(start + 1, end), widths[start + 1 : end]
        if end - start <= _LONGEST:
            before, after = np.maximum.accumulate(inside), np.maximum.accumulate(inside[::-1])[::-1]
            places = places[_DEEP * inside < np.minimum(before, after)]
        if places.size:
            at = int(places[np.lexsort((abs(2 * places - start - end), widths[places]))[0]])
            waiting += [(start, at), (at, end)]
            yield at
