"""Finds where matmuls widen a program and narrow it again, as around attention's scores."""

import dataclasses
import math
from collections.abc import Iterator, Set

from jaxmem._graph import axes, borrowing, primitives, regions, splits
from jaxmem._graph.program import Node, Program, Value
from jaxmem._graph.regions import MOST_NODES, Region, Wiring, is_batched
from jaxmem._planner import editions
from jaxmem._planner.graph import Kind


def find(program: Program, least_bytes: int, edition: int, *, is_fine: bool) -> Iterator[Region]:
    """Those whose first matmul gives at least so many bytes, each first with more in it."""
    seeds = _seeds(program, least_bytes, edition)
    if not seeds:
        return
    wiring, seen = Wiring(program), set[Node]()
    may_draw = is_fine and edition >= editions.DRAWS
    for seed in (seed for seed in seeds if seed not in seen):
        bare = Region(seed, set(), set(), edition, may_draw=may_draw)
        near = _around_the_seed(bare, wiring)
        seen.update(near)
        usual = _filled(bare, near, wiring)
        if is_fine and edition >= editions.BIASES:
            bare = dataclasses.replace(bare, is_broad=True)
            for broad in _filled(bare, _around_the_seed(bare, wiring), wiring)[:1]:
                if not any((r.own, r.borrowed) == (broad.own, broad.borrowed) for r in usual):
                    yield broad
        yield from usual


def _filled(bare: Region, near: Set[Node], wiring: Wiring) -> list[Region]:
    """For each way to borrow. Narrow ops are in it where they lead to a wide array again."""
    if len(near) > MOST_NODES:
        return []
    region = dataclasses.replace(bare, own=set())
    for node in sorted(near, key=wiring.position.__getitem__, reverse=True):
        leads_on = any(not region.own.isdisjoint(wiring.readers[v]) for v in node.outputs)
        if leads_on or any(map(region.is_wide, (*node.inputs, *node.outputs))):
            region.own.add(node)
    is_ours = is_batched(bare.seed) or any(regions.narrows_at_once(n, region) for n in region.own)
    if not (is_ours and all(regions.may_run_twice(node, region) for node in region.own)):
        return []
    ways = [borrowing.with_masks] * region.splits_sums + [borrowing.of_wide_arrays]
    return [dataclasses.replace(region, borrowed=way(region, wiring)) for way in ways]


def least_bias(program: Program, least_bytes: int) -> float:
    """The fewest elements that a broad region counts as wide."""
    seeds = _seeds(program, least_bytes, editions.BIASES)
    return min(map(regions.least_widened, seeds), default=math.inf)


def with_slices(
    program: Program, phase: dict[Node, int], least_bytes: int
) -> tuple[Program, dict[Node, int]]:
    """Returns copies. A split of scores, as where a sink's gradient leaves them, becomes slices."""
    sizes = [seed.outputs[0].aval.size for seed in _seeds(program, least_bytes, editions.QUERIES)]
    least = min(sizes, default=math.inf)
    return splits.sliced(program, phase, lambda split: split.inputs[0].aval.size >= least)


def _seeds(program: Program, least_bytes: int, edition: int) -> list[Node]:
    return [
        node
        for node in program.nodes
        if regions.makes_scores(node, edition) and node.outputs[0].nbytes >= least_bytes
        if is_batched(node) or not node.level  # Or else it may be a weight's gradient.
    ]


def _around_the_seed(region: Region, wiring: Wiring) -> set[Node]:
    """It stops soon after `MOST_NODES`."""
    found, waiting = {region.seed}, [region.seed]
    for node in waiting:
        if len(found) > MOST_NODES:
            break
        near = [maker for value in node.inputs for maker in regions.widening(value, region, wiring)]
        for value in node.outputs if axes.is_known(node, region.edition) else ():
            if region.is_wide(value):
                near += wiring.readers[value]
            elif not _is_a_dead_end(node, value, region):
                near += (n for n in wiring.readers[value] if primitives.kind(n) < Kind.HEAVY)
        waiting += (new := [other for other in dict.fromkeys(near) if other not in found])
        found.update(new)
    return found


def _is_a_dead_end(node: Node, narrow: Value, region: Region) -> bool:
    """A scalar or a table's gradient is a sum over all tiles, and may lead into the optimizer."""
    is_total = narrow.aval.size == 1 or primitives.is_scatter(node)
    return node.name == "dot_general" or (is_total and region.edition >= editions.BIASES)
