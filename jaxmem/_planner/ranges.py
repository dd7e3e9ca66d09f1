"""Adds up the memory and the time of the ranges into which a scan is divided."""

from collections.abc import Sequence

from jaxmem._planner.graph import Pair
from jaxmem._planner.plans import PairPlan, Range


def added_up(pair: Pair, ranges: Sequence[Range]) -> PairPlan:
    held = 0  # The bundles of the ranges so far.
    peaks, seconds = [0, 0], [0.0, 0.0]
    rereads: set[int] = set()
    for part in ranges:
        body, kept = part.body, part.body.offload.kept_bytes
        turn = body.schedule.turn
        assert turn is not None
        own = body.offload.nbytes - (body.repeat - 1) * kept
        if part.waiting == 1 < body.repeat:  # XLA removes a loop of one trip, and its stack.
            own = own - body.doubled + body.unstacked
        stack = (part.waiting - 1) * kept
        halves = int(own[: turn + 1].max()), int(own[turn:].max())
        forward = float(body.timeline.clock[turn])
        seconds[0] += part.count * forward
        seconds[1] += part.count * (body.seconds - (0 if part.chunk else forward))
        if part.chunk:
            seconds[1] += part.count * _nesting_seconds(part)
            held += part.count // part.chunk * pair.carry_bytes
            peaks = [max(peaks[0], held + halves[0]), max(peaks[1], held + stack + max(halves))]
            rereads.update(pair.outer)
        else:
            peaks = [max(p, held + stack + h) for p, h in zip(peaks, halves, strict=True)]
            held += part.count * kept
            rereads.update(body.schedule.read_after_turn)
    return PairPlan(
        tuple(ranges),
        held,
        (max(peaks[0] - held, 0), max(peaks[1] - held, 0)),
        (seconds[0], seconds[1]),
        frozenset(rereads & pair.outer.keys()),
    )


def rerun_flops(plan: PairPlan) -> float:
    """Roughly those of the matmuls that run again, outside any inner loop."""
    total = 0.0
    for part in plan.ranges:
        schedule = part.body.schedule
        steps = (step for stage in schedule.stages for step in stage)
        again = (step for step in steps if step.again or (part.chunk and not step.phase))
        total += part.count * sum(schedule.graph.ops[step.op].flops for step in again)
    return total


def _nesting_seconds(part: Range) -> float:
    """What an iteration of a chunk takes besides its work. That can be below zero."""
    body, graph = part.body, part.body.schedule.graph
    kept, launch = body.offload.kept_bytes, graph.launch_seconds
    # What it saves is read back as soon as it is written.
    cached = min(kept, graph.cache_bytes / part.chunk) if kept <= graph.cache_bytes else 0
    gain = 2 * cached * graph.byte_seconds
    if not part.is_unrolled:
        return max(graph.trip_seconds, launch) - gain  # It runs in one more loop.
    # The two loops count, and stack the carry, once for a chunk and not for each iteration. The
    # last iteration runs again only as far as it saves.
    unsaved = body.timeline.clock[body.schedule.turn] - body.timeline.clock[body.saving_stages]
    return (4 * launch - float(unsaved)) / part.chunk - 2 * launch - body.stacking_seconds - gain
