"""Finds where a matmul's wide result is reduced row by row, as logits are to a loss.

A hidden layer is no such region, since a weight narrows it again in the same pass.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

from jaxmem._graph import axes, borrowing, primitives, regions
from jaxmem._graph.program import Node, Program, Value
from jaxmem._graph.regions import Region, Wiring
from jaxmem._planner import editions
from jaxmem._planner.graph import Kind


def find(program: Program, least_bytes: int, edition: int) -> Iterator[Region]:
    """Each first with all the narrow ops between its passes, then with only those inside one."""
    seeds = [node for node in program.nodes if _is_seed(node, least_bytes)]
    if not seeds:
        return
    wiring, seen = Wiring(program), set[Node]()
    edition = max(edition, editions.QUERIES)  # Logits had sums before scores did.
    ways = [borrowing.of_wide_arrays] + [borrowing.with_masks] * (edition >= editions.GRAMS)
    for seed in (seed for seed in seeds if seed not in seen):
        wide = Region(seed, {seed}, set(), edition, on_logits=True)
        is_closed = _add_wide_ops(wide, wiring)
        seen.update(wide.own)
        if is_closed:
            places = [wiring.position[node] for node in wide.own]
            stretch = program.nodes[min(places) : max(places) + 1]
            passes = [[n for n in stretch if n.level == at] for at in {n.level for n in wide.own}]
            completed = (_completed(wide, way, wiring) for way in ([stretch], passes))
            for region, way in itertools.product(filter(None, completed), ways):
                yield dataclasses.replace(region, borrowed=way(region, wiring))


def _is_seed(node: Node, least_bytes: int) -> bool:
    is_first = not node.level and regions.widens(node) and not regions.is_batched(node)
    return is_first and node.outputs[0].nbytes >= least_bytes


def _add_wide_ops(region: Region, wiring: Wiring) -> bool:
    """All that read its wide arrays, or make their cotangents. False if one cannot be in it."""
    waiting = [region.seed]
    for node in waiting:
        if len(waiting) > regions.MOST_NODES or not _can_hold(region, node):
            return False
        near = [other for v in node.outputs if region.is_wide(v) for other in wiring.readers[v]]
        near += (maker for value in node.inputs for maker in _sources(value, region, wiring))
        waiting += (new := [other for other in dict.fromkeys(near) if other not in region.own])
        region.own.update(new)
    return True


def _can_hold(region: Region, node: Node) -> bool:
    is_known = axes.is_known(node, region.edition) and not primitives.is_rounding(node)
    return is_known and not regions.narrows_at_once(node, region)


def _sources(value: Value, region: Region, wiring: Wiring) -> Iterator[Node]:
    """What has to be in the region for `value` not to be whole. It borrows views and masks."""
    node = wiring.maker.get(value) if region.is_wide(value) else None
    if node is None or node in region.own:
        return
    if node.name in primitives.VIEWS:
        for operand in node.inputs:
            yield from _sources(operand, region, wiring)
    elif node.level and axes.is_known(node, region.edition):
        yield node
    else:  # Such as a teacher's logits.
        yield from regions.widening(value, region, wiring)


def _completed(wide: Region, parts: Sequence[Sequence[Node]], wiring: Wiring) -> Region | None:
    """With the ops by which one of its own leads to another in the same part, as a softmax's do."""
    between = {node for nodes in parts for node in _between(wide.own, nodes)} - wide.own
    if any(primitives.kind(n) == Kind.HEAVY and not primitives.is_scatter(n) for n in between):
        return None
    if not all(_can_hold(wide, node) for node in between):
        return None
    return dataclasses.replace(wide, own=wide.own | between)


def _between(own: set[Node], nodes: Sequence[Node]) -> Iterator[Node]:
    follows: set[Value] = set()
    for node in nodes:
        if node in own or not follows.isdisjoint(node.inputs):
            follows.update(node.outputs)
    leads: set[Value] = set()
    for node in reversed(nodes):
        if node in own or not leads.isdisjoint(follows.intersection(node.outputs)):
            leads.update(node.inputs)
            yield node
