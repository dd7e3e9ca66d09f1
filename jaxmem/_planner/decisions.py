"""A plan as the few numbers from which it can be built again without a search.

The order and the copies are derived anew from these, so no stored number can make a step wrong.
"""

import dataclasses
from typing import Any

import numpy as np

from jaxmem._planner.calls import CallSearch
from jaxmem._planner.graph import Graph
from jaxmem._planner.loops import PairSearch
from jaxmem._planner.plans import GraphPlan, NestPlan, PairPlan, Range
from jaxmem._planner.schedule import Chunks
from jaxmem._planner.search import Search


def encode(plan: GraphPlan) -> dict[str, Any]:
    ops = plan.schedule.graph.ops
    return {
        "recompute": [ops[at].label for at in np.flatnonzero(plan.choice).tolist()],
        "chunks": [[ops[start].label, ops[end - 1].label] for start, end in plan.chunks],
        "temporaries": plan.budget,
        "repeat": plan.repeat,
        "loose": plan.is_loose,
        "joined": plan.is_joined,
        "inner": [
            [encode(body) for body in inner.bodies]
            if isinstance(inner, NestPlan)
            else list(map(_encode_range, inner.ranges))
            for inner in plan.inner_plans()
        ],
    }


def _encode_range(part: Range) -> dict[str, Any]:
    own = {"count": part.count, "chunk": part.chunk, "unrolled": part.is_unrolled}
    return own | encode(part.body)


def _decode_range(search: Search, data: Any) -> Range:
    body = decode(search, data)
    return Range(int(data["count"]), body, int(data["chunk"]), bool(data.get("unrolled")))


def decode(search: Search, data: Any) -> GraphPlan:
    """Raises `ValueError`, `TypeError` or `LookupError` if `data` is not for this graph."""
    inner: list[PairPlan | NestPlan] = []
    for loop, parts in zip(search.loops, data["inner"], strict=True):
        if isinstance(loop, PairSearch):
            (body,) = loop.bodies
            inner.append(loop.checked([_decode_range(body, part) for part in parts]))
            continue
        bodies = tuple(decode(body, part) for body, part in zip(loop.bodies, parts, strict=True))
        inner.append(
            loop.of(bodies) if isinstance(loop, CallSearch) else NestPlan(bodies, loop.trips)
        )
    labels = set(data["recompute"]) if search.means.recompute else set()
    choice = np.array([op.repeatable and op.label in labels for op in search.graph.ops], bool)
    repeat = int(data["repeat"]) if search.graph.turn is not None else 1
    chunks = _chunks(search.graph, data.get("chunks", ())) if search.means.recompute else ()
    plan = search.evaluate(choice, tuple(inner), int(data["temporaries"]), max(repeat, 1), chunks)
    return dataclasses.replace(
        plan,
        is_loose=plan.is_loose and bool(data.get("loose")),
        is_joined=plan.is_joined and bool(data.get("joined")),
    )


def _chunks(graph: Graph, labels: Any) -> Chunks:
    place = {op.label: at for at, op in enumerate(graph.ops)}
    chunks = tuple((place[first], place[last] + 1) for first, last in labels)
    earliest = 0
    for start, end in chunks:
        if not earliest <= start < end or graph.ops[start].phase != graph.ops[end - 1].phase:
            raise ValueError("its chunks are out of order, or reach into a later pass")
        earliest = end
    return chunks
