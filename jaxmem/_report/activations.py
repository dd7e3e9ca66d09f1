"""What becomes of each activation, added up by layer and by source line."""

import collections
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from jaxmem._graph import primitives, tiles
from jaxmem._graph.program import Node, Program, Value
from jaxmem._planner.graph import Graph, Kind
from jaxmem._planner.plans import GraphPlan, NestPlan, PairPlan
from jaxmem._report import names
from jaxmem._report.plan import Layer

_CARRY = "a loop's carry"


class _Span(NamedTuple):
    """Iterations of a scan, which stand for layers."""

    scan: Node
    first: int
    last: int


class Entry(NamedTuple):
    """One value, in bytes over all the iterations that save it."""

    value: Value
    span: _Span | None
    kept: int
    recomputed: int
    offloaded: int
    choice: Node | None
    """The op that cannot run twice, if the value is its result or stands for that."""


def ledger(before: GraphPlan, after: GraphPlan) -> list[Entry]:
    """What `before` saves and `after` does not counts as recomputed, unless it never waits."""
    return list(_entries(before, after, 1, 1, None))


def _saved(plan: GraphPlan) -> tuple[collections.Counter[Value], collections.Counter[Value]]:
    """The bytes that wait on the device, and those that wait off it."""
    away = {copy.buffer: copy.nbytes for copy in plan.offload.copies}
    kept: collections.Counter[Value] = collections.Counter()
    offloaded: collections.Counter[Value] = collections.Counter()
    for buffer, nbytes in (plan.timeline.saved | away).items():
        value = plan.schedule.graph.values[plan.schedule.origin[buffer]]
        if value.aval is not None:  # A loop's bundle is counted by its parts.
            (offloaded if buffer in away else kept)[value] += nbytes
    return kept, offloaded


def _entries(
    before: GraphPlan, after: GraphPlan, runs: int, waiting: int, span: _Span | None
) -> Iterator[Entry]:
    """Of a graph that runs `runs` times, of which `waiting` hold their values at once."""
    wanted = sum(_saved(before), collections.Counter[Value]())
    on_device, off_device = _saved(after)
    graph = after.schedule.graph
    choices = _choices(graph)
    for value in _used_at_once(graph):
        del wanted[value]
    for value in dict.fromkeys([*wanted, *on_device, *off_device]):
        kept, offloaded = on_device[value] * waiting, off_device[value] * waiting
        recomputed = max(wanted[value] * runs - kept - offloaded, 0)
        yield Entry(value, span, kept, recomputed, offloaded, choices.get(value))

    # The two graphs have the same loops, though tiles give their ops other numbers.
    for was_nest, nest in zip(before.schedule.graph.nests, graph.nests, strict=True):
        old, new = before.inner.get(was_nest.op), after.inner.get(nest.op)
        if isinstance(old, NestPlan) and isinstance(new, NestPlan):
            branch = max(range(len(old.bodies)), key=[b.peak for b in old.bodies].__getitem__)
            yield from _entries(old.bodies[branch], new.bodies[branch], runs, waiting, span)
    for was_pair, pair in zip(before.schedule.graph.pairs, graph.pairs, strict=True):
        old, new = before.inner.get(was_pair.forward), after.inner.get(pair.forward)
        if isinstance(old, PairPlan) and isinstance(new, PairPlan) and pair.is_choice:
            both = zip(old.ranges, new.ranges, strict=True)
            was, now = max(both, key=lambda parts: parts[0].body.offload.kept_bytes)
            yield from _entries(was.body, now.body, runs, waiting, span)
        elif isinstance(old, PairPlan) and isinstance(new, PairPlan):
            node, first = graph.values[pair.bundle].node, 0
            for part in new.ranges:
                own = _Span(node, first, first + part.count - 1) if node.name == "scan" else None
                counts = runs * part.count, waiting * part.waiting
                yield from _entries(old.ranges[0].body, part.body, *counts, span or own)
                first += part.count


def _used_at_once(graph: Graph) -> set[Value]:
    """The values inside tiles that no later pass makes again."""
    ops = list(tiles.ops_in(graph, nested=False))
    made = {value for op in ops for node in op.whole.nodes for value in node.outputs}
    again = {value for op in ops for node in op.again for value in node.outputs}
    return made.difference(again, graph.values)


def _choices(graph: Graph) -> dict[Value, Node]:
    """The results of ops that cannot run twice, and what their only readers make of them."""
    reads = collections.Counter(number for op in graph.ops for number in op.inputs)
    found: dict[int, Node] = {}
    for op in graph.ops:
        node = op.source.nodes[0]
        if not (op.repeatable or primitives.is_repeatable(node)):
            found.update(dict.fromkeys(op.outputs, node))
        elif op.kind <= Kind.DEAR:
            for source, result in itertools.product(found.keys() & op.inputs, op.outputs):
                if reads[source] == 1 and graph.sizes[result] <= graph.sizes[source]:
                    found[result] = found[source]
    return {graph.values[number]: node for number, node in found.items()}


def by_layer(
    entries: list[Entry], program: Program, paths: dict[Value, names.Path]
) -> tuple[Layer, ...]:
    """In the order of the forward pass."""
    saved = {entry.value.node for entry in entries if entry.value.node and not entry.span}
    layers = names.Layers(program, paths, saved)

    def placed(entry: Entry) -> tuple[tuple[int, int], str]:
        if entry.span is not None:
            scan, first, last = entry.span
            steps = f"iteration {first}" if first == last else f"iterations {first}-{last}"
            return (layers.order[scan], first), f"scan at {names.source_line(scan)}, {steps}"
        node = entry.value.node
        return ((layers.order[node], 0), layers.name(node)) if node else ((-1, 0), _CARRY)

    rows = sorted(((*placed(entry), entry) for entry in entries), key=lambda row: row[0])
    return _summed((name, entry) for _, name, entry in rows)


def by_line(entries: list[Entry]) -> tuple[Layer, ...]:
    """The largest first."""
    lines = _summed(
        (names.source_line(e.value.node) if e.value.node else _CARRY, e) for e in entries
    )
    return tuple(sorted(lines, key=lambda line: -sum(line[1:])))


def _summed(named: Iterable[tuple[str, Entry]]) -> tuple[Layer, ...]:
    groups = collections.defaultdict(list)
    for name, entry in named:
        groups[name].append((entry.kept, entry.recomputed, entry.offloaded))
    return tuple(
        Layer(name, *map(sum, zip(*rows, strict=True)))
        for name, rows in groups.items()
        if any(itertools.chain(*rows))
    )


def in_tiles(graph: Graph) -> Iterator[str]:
    """Says which wide arrays exist only a tile at a time, once for each op."""
    for op in tiles.ops_in(graph):
        (wide,), where = op.seed.outputs, names.source_line(op.seed)
        count = math.ceil(op.cut.units / op.cut.size)
        yield f"In {count} tiles: {wide.aval.dtype.name}{list(wide.shape)} from {where}."


def unplanned(entries: list[Entry], peak: int) -> tuple[str, ...]:
    """Says which lines hold a twentieth of `peak` or more that the planner had no choice about."""
    held: collections.Counter[str] = collections.Counter()
    for entry in entries:
        node = entry.choice or entry.value.node
        if node is None or node.joint or not entry.kept:
            continue
        if not node.is_function:
            reason = "has an effect or may differ between runs, so it is never recomputed"
        elif node.name in primitives.CONTROL_FLOW:
            reason = "saves its activations as a whole; the planner does not choose among them"
        elif entry.choice:
            reason = "could choose otherwise in a second run, so it is never recomputed"
        else:
            continue
        held[f"Not planned: {node.name} at {names.source_line(node)} {reason}."] += entry.kept
    return tuple(note for note, nbytes in held.items() if nbytes * 20 >= peak)
