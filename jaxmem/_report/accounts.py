"""Reads the work, the memory over time and the copies out of the planner's result."""

import collections
import itertools
from collections.abc import Iterator

from jaxmem._graph.folding import Tiled
from jaxmem._graph.program import Program, Value
from jaxmem._planner.plans import GraphPlan, NestPlan, PairPlan
from jaxmem._report.names import source_line
from jaxmem._report.plan import Buffer, Curve, Transfer

_MOST_BUFFERS = 5


def _value(plan: GraphPlan, buffer: int) -> Value:
    return plan.schedule.graph.values[plan.schedule.origin[buffer]]


def has_checkpoints(program: Program) -> bool:
    nodes = (node for body in program.walk() for node in body.nodes)
    return any(call.primitive.name == "remat2" for node in nodes for call in node.callers)


def flops(plan: GraphPlan, *, forward_only: bool = False) -> float:
    """Of the matmuls and convolutions, with every iteration of every loop counted."""
    schedule, total = plan.schedule, 0.0
    for stage in schedule.stages[: schedule.turn if forward_only else None]:
        for step in stage:
            op, inner = schedule.graph.ops[step.op], plan.inner.get(step.op)
            if isinstance(inner, NestPlan):
                total += inner.trips * max(map(flops, inner.bodies))
            elif isinstance(inner, PairPlan):
                is_forward = any(pair.forward == step.op for pair in schedule.graph.pairs)
                parts = inner.ranges
                for part in [max(parts, key=lambda p: flops(p.body))] if inner.is_choice else parts:
                    first = flops(part.body, forward_only=True)
                    second = flops(part.body) - (0 if part.chunk else first)
                    second -= _spared_flops(part.body) / part.chunk if part.is_unrolled else 0
                    total += part.count * (first if is_forward else second)
            total += op.flops
    return total


def _spared_flops(plan: GraphPlan) -> float:
    """Of the forward ops after the last that saves, which end an unrolled chunk and do not run."""
    steps = [step for stage in plan.schedule.stages[: plan.schedule.turn] for step in stage]
    after = itertools.takewhile(
        lambda step: plan.timeline.saved.keys().isdisjoint(step.outputs), reversed(steps)
    )
    return sum(plan.schedule.graph.ops[step.op].flops for step in after)


def _at_peak(plan: GraphPlan) -> Iterator[Buffer]:
    peak = int(plan.offload.nbytes.argmax())
    away = {c.buffer for c in plan.offload.copies if c.store_done <= peak < c.fetch_start}
    for buffer, (first, last) in plan.timeline.spans.items():
        value = _value(plan, buffer)
        if first <= peak <= last and buffer not in away and value.node:
            what = f"activations saved by {value.node.name}"
            if value.is_array:
                what = f"{value.aval.dtype.name}{list(value.shape)} from {value.node.name}"
            yield Buffer(plan.schedule.size(buffer), what, source_line(value.node))
    for step in plan.schedule.stages[peak] if plan.schedule.stages else ():
        if inner := plan.inner.get(step.op):
            bodies = inner.bodies if isinstance(inner, NestPlan) else [r.body for r in inner.ranges]
            yield from _at_peak(max(bodies, key=lambda body: body.peak))
        op = plan.schedule.graph.ops[step.op]
        if isinstance(node := op.source.nodes[0], Tiled):
            yield Buffer(op.workspace, "a tile's work and sums", source_line(node.seed))


def largest(plan: GraphPlan) -> tuple[Buffer, ...]:
    """Like buffers from one line, as each layer makes, are one entry."""
    counts = collections.Counter(buffer for buffer in _at_peak(plan) if buffer.nbytes)
    found = [
        Buffer(count * nbytes, f"{count} x {what}" if count > 1 else what, where)
        for (nbytes, what, where), count in counts.items()
    ]
    return tuple(sorted(found, key=lambda buffer: -buffer.nbytes)[:_MOST_BUFFERS])


def curve(plan: GraphPlan) -> Curve:
    """A point for each change, and one for the end."""
    clock, levels = _clock(plan), plan.offload.nbytes.tolist()
    changes = [at for at, level in enumerate(levels) if not at or level != levels[at - 1]]
    return (*((clock[at], levels[at]) for at in changes), (clock[-1], 0))


def _clock(plan: GraphPlan) -> list[float]:
    """The stages' times, stretched by what the copies cost."""
    return (plan.timeline.clock * plan.seconds / (plan.timeline.clock[-1] or 1)).tolist()


def copies(plan: GraphPlan) -> tuple[Transfer, ...]:
    """Those in a loop are one transfer, as long as the loop."""
    clock, found = _clock(plan), []
    for copy in plan.offload.copies:
        found.append(Transfer(True, clock[copy.store_start], clock[copy.store_done], copy.nbytes))
        found.append(Transfer(False, clock[copy.fetch_start], clock[copy.fetch_done], copy.nbytes))
    forward = {pair.forward for pair in plan.schedule.graph.pairs}
    for at, stage in enumerate(plan.schedule.stages):
        inner = plan.inner.get(stage[-1].op)
        if inner and inner.host_bytes:
            both = isinstance(inner, NestPlan)
            for is_store in (True, False) if both else (stage[-1].op in forward,):
                found.append(Transfer(is_store, clock[at], clock[at + 1], inner.host_bytes))
    return tuple(found)
