"""Finds where matmuls widen a program and narrow it again, as around attention's scores."""

import dataclasses
import math
from collections.abc import Iterator

from jaxmem._graph import axes, borrowing, primitives, regions, splits
from jaxmem._graph.program import Node, Program
from jaxmem._graph.regions import MOST_NODES, Region, Wiring, is_batched
from jaxmem._planner.graph import Kind


def find(
    program: Program, least_bytes: int, *, splits_sums: bool, may_draw: bool
) -> Iterator[Region]:
    """Those whose first matmul gives at least so many bytes, each first with more borrowed."""
    seeds = _seeds(program, least_bytes, splits_sums=splits_sums)
    if not seeds:
        return
    wiring, seen = Wiring(program), set[Node]()
    for seed in (seed for seed in seeds if seed not in seen):
        region = Region(seed, set(), set(), splits_sums, may_draw=may_draw)
        near = _around_the_seed(region, wiring)
        seen.update(near)
        if len(near) > MOST_NODES:
            continue
        # Narrow ops are in it where they lead to a wide array again, as a softmax's do.
        for node in sorted(near, key=wiring.position.__getitem__, reverse=True):
            leads_on = any(not region.own.isdisjoint(wiring.readers[v]) for v in node.outputs)
            if leads_on or any(map(region.is_wide, (*node.inputs, *node.outputs))):
                region.own.add(node)
        is_ours = is_batched(seed) or any(
            regions.narrows_at_once(node, region) for node in region.own
        )
        if is_ours and all(regions.may_run_twice(node, region) for node in region.own):
            ways = [borrowing.with_masks] * splits_sums + [borrowing.of_wide_arrays]
            yield from (dataclasses.replace(region, borrowed=way(region, wiring)) for way in ways)


def with_slices(
    program: Program, phase: dict[Node, int], least_bytes: int
) -> tuple[Program, dict[Node, int]]:
    """Returns copies. A split of scores, as where a sink's gradient leaves them, becomes slices."""
    sizes = [seed.outputs[0].aval.size for seed in _seeds(program, least_bytes, splits_sums=True)]
    least = min(sizes, default=math.inf)
    return splits.sliced(program, phase, lambda split: split.inputs[0].aval.size >= least)


def _seeds(program: Program, least_bytes: int, *, splits_sums: bool) -> list[Node]:
    return [
        node
        for node in program.nodes
        if regions.makes_scores(node, splits_sums=splits_sums)
        and node.outputs[0].nbytes >= least_bytes
        if is_batched(node) or not node.level  # Or else it may be a weight's gradient.
    ]


def _around_the_seed(region: Region, wiring: Wiring) -> set[Node]:
    """It stops soon after `MOST_NODES`."""
    found, waiting = {region.seed}, [region.seed]
    for node in waiting:
        if len(found) > MOST_NODES:
            break
        near = [maker for value in node.inputs for maker in regions.widening(value, region, wiring)]
        for value in node.outputs if axes.is_known(node, splits_sums=region.splits_sums) else ():
            if region.is_wide(value):
                near += wiring.readers[value]
            elif node.name != "dot_general":
                near += (n for n in wiring.readers[value] if primitives.kind(n) < Kind.HEAVY)
        waiting += (new := [other for other in dict.fromkeys(near) if other not in found])
        found.update(new)
    return found
