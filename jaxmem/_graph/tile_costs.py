"""The time and the memory of a `Tiled` op."""

import dataclasses
import itertools
from collections.abc import Callable, Set

from jaxmem._graph import tile_sums
from jaxmem._graph.costs import Rates
from jaxmem._graph.folding import Tiled
from jaxmem._graph.program import Node, Program, Value
from jaxmem._planner import editions, schedule, timeline
from jaxmem._planner.graph import Graph, Kind, Op, Tiling

_Lower = Callable[[Program, dict[Node, int]], Graph]
_CPU_TILES = 4
"""An axis of one element leaves reshapes around the matmuls, and a CPU then holds so many."""


def priced(op: Op, tiled: Tiled, lower: _Lower, rates: Rates) -> Op:
    """A tile takes its share of what the whole would, and is copied in and out."""
    graph = lower(*_apart(tiled, tiled.again))
    reruns = {at for at, inner in enumerate(graph.ops) if not inner.phase}
    measured = timeline.measure(schedule.build(graph, reruns))
    ends = [value for value in (*tiled.inputs, *tiled.outputs) if value in tiled.cut.axis]
    starts = (tiled.cut.count - 1) * len(measured.spans.keys() - graph.inputs)
    seconds = float(measured.clock[-1]) + starts * rates.op_seconds
    seconds += 2 * sum(value.nbytes for value in ends) / rates.memory_bytes
    running = sum(total.nbytes for total in tiled.sums.values())
    seconds += 2 * tiled.cut.count * running / rates.memory_bytes
    if tiled.kind == Tiling.LOGITS or tiled.sums:
        seconds += graph.overlap_seconds  # Nothing hides them.
    copies = sum(
        value.aval.size * value.aval.dtype.itemsize // tile_sums.ways(value, split)
        for value, split in tiled.gathered.items()
    )
    whole = int(measured.nbytes.max())
    if graph.fuses_freely and tiled.kind == Tiling.LOGITS and not tiled.again:
        whole = min(whole, _fused_bytes(tiled, lower))
    if graph.on_cpu and tiled.kind != Tiling.LOGITS and tiled.again:
        if _has_a_unit_axis(tiled, graph.edition):
            whole = max(whole, _CPU_TILES * tiled.seed.outputs[0].nbytes)
        copies += sum(value.nbytes for value in _shared_operands(tiled)) if tiled.sums else 0
    # The sums' results are written last, where the tiles were.
    tile = max(whole // tiled.cut.count - sum(value.nbytes for value in tiled.sums), 0)
    return dataclasses.replace(
        op,
        seconds=seconds,
        least_seconds=seconds,
        flops=sum(inner.flops for inner in graph.ops),
        workspace=op.workspace + tile + running + copies,
        repeatable=op.repeatable and tiled.kind != Tiling.LOGITS,  # Those may hold an `argmax`.
    )


def _has_a_unit_axis(tiled: Tiled, edition: int) -> bool:
    """In a tile of its scores."""
    (scores,), cut = tiled.seed.outputs, tiled.cut
    if edition < editions.UNIT_TILES:
        return bool(tiled.sums) and 1 in scores.shape
    return 1 in scores.shape or scores.shape[cut.axis[scores]] * cut.size == cut.units


def _shared_operands(tiled: Tiled) -> list[Value]:
    """Such as the keys. A CPU makes a copy for each matmul, in the layout that it needs."""
    matmuls = (node for node in tiled.whole.nodes if node.name == "dot_general")
    return [value for node in matmuls for value in node.inputs if value not in tiled.cut.axis]


def _fused_bytes(tiled: Tiled, lower: _Lower) -> int:
    """With both passes in one loop, a GPU runs elementwise work again inside its readers."""
    forward = set(itertools.takewhile(lambda node: not node.level, tiled.whole.nodes))
    graph = lower(*_apart(tiled, forward))
    reruns = {at for at, op in enumerate(graph.ops) if not op.phase and op.kind <= Kind.DEAR}
    return int(timeline.measure(schedule.build(graph, reruns)).nbytes.max())


def _apart(tiled: Tiled, first: Set[Node]) -> tuple[Program, dict[Node, int]]:
    """A copy in which no value leads to a node outside, with those nodes as its first phase."""
    whole, phase = tiled.whole, {}
    copies = {value: dataclasses.replace(value, node=None) for value in whole.inputs}
    for node in whole.nodes:
        copy = dataclasses.replace(node, inputs=[copies[v] for v in node.inputs], outputs=[])
        for value in node.outputs:
            copies[value] = dataclasses.replace(value, node=copy)
            copy.outputs.append(copies[value])
        phase[copy] = int(node not in first)
    inputs, outputs = ([copies[v] for v in ends] for ends in (whole.inputs, whole.outputs))
    return Program(inputs, list(phase), outputs), phase
