"""Which of a program's regions get tiles of a kind, and how large those are."""

import functools
from collections.abc import Callable, Iterator

from jaxmem._graph import aliases, biases, grams, logits, lookups, scores, tile_cuts
from jaxmem._graph.folding import Folding, Tiled
from jaxmem._graph.program import Node, Program, Value
from jaxmem._graph.regions import Region
from jaxmem._graph.tile_cuts import Least
from jaxmem._planner import editions
from jaxmem._planner.graph import Graph, Tiling


def least_bytes(platform: str) -> int:
    """Of a tile. On a GPU, a smaller one's kernels would not long outlast their start."""
    return 2**21 if platform == "cpu" else 2**27


def over_sums(platform: str) -> int:
    """For tiles of scores that are not fine. A CPU runs small ones faster, from its cache."""
    return 1 if platform == "cpu" else 8


def _least(platform: str, kind: Tiling) -> Least:
    return Least(least_bytes(platform), over_sums(platform) if kind == Tiling.SCORES else 1)


def may_apply(program: Program, platform: str, kind: Tiling, edition: int) -> bool:
    """Whether it has such a region, at any depth. That is quicker to find than to `fold` it."""
    found = _at_any_depth(program, platform, kind, edition)
    if kind != Tiling.FINE_SCORES:
        return any(found)
    if edition >= editions.BIASES and _has_shared_biases(program, platform):
        return True
    return any(r.has_draws or r.is_broad or _has_finer_tiles(r, platform) for r in found)


def _at_any_depth(program: Program, platform: str, kind: Tiling, edition: int) -> Iterator[Region]:
    least = least_bytes(platform)
    parts = (_prepared(p, dict.fromkeys(p.nodes, 0), least, kind, edition) for p in program.walk())
    return (region for part, _ in parts for region in _find(part, least, kind, edition))


def _has_shared_biases(program: Program, platform: str) -> bool:
    return any(biases.is_any_shared(part, least_bytes(platform)) for part in program.walk())


def has_draws(program: Program, platform: str) -> bool:
    """Whether fine tiles could make a dropout's mask."""
    found = _at_any_depth(program, platform, Tiling.FINE_SCORES, editions.DRAWS)
    return any(region.has_draws for region in found)


def _has_finer_tiles(region: Region, platform: str) -> bool:
    if over_sums(platform) == 1:
        return False
    fine, usual = (
        tile_cuts.choose(region, _least(platform, kind), set())
        for kind in (Tiling.FINE_SCORES, Tiling.SCORES)
    )
    return bool(fine and (not usual or fine.count >= 2 * usual.count))


def kinds(folded: Program) -> Tiling:
    found = (node.kind for node in folded.nodes if isinstance(node, Tiled))
    return functools.reduce(Tiling.__or__, found, Tiling.NONE)


def ops_in(graph: Graph, *, nested: bool = True) -> Iterator[Tiled]:
    yield from (node for op in graph.ops if isinstance(node := op.source.nodes[0], Tiled))
    for loop in graph.pairs + graph.nests if nested else ():
        for body in loop.bodies:
            yield from ops_in(body)


def _prepared(
    program: Program, phase: dict[Node, int], least: int, kind: Tiling, edition: int
) -> tuple[Program, dict[Node, int]]:
    """With ops in the forms that an axis can be followed through."""
    if edition >= editions.GRAMS:
        program, phase = grams.with_own_views(program, phase, least)
    if kind == Tiling.LOGITS:
        return aliases.rename(program, phase, lookups.batched)
    if kind == Tiling.FINE_SCORES and edition >= editions.BIASES:
        program, phase = biases.separate(program, phase, least)
    is_recent = edition >= editions.QUERIES
    return scores.with_slices(program, phase, least) if is_recent else (program, phase)


def _find(program: Program, least: int, kind: Tiling, edition: int) -> Iterator[Region]:
    if kind == Tiling.LOGITS:
        return logits.find(program, least, edition)
    return scores.find(program, least, edition, is_fine=kind == Tiling.FINE_SCORES)


def fold(
    program: Program,
    phase: dict[Node, int],
    platform: str,
    is_placed: Callable[[Value], bool],
    is_saved: Callable[[Value], bool],
    kind: Tiling,
    edition: int,
) -> tuple[Program, dict[Node, int]]:
    """Returns copies. The same values are there or inside, but a value's `node` may not be.

    A value is not cut unless it `is_placed`, nor if a rule says that it `is_saved`, though
    attention's result can be: that is whole in the end.
    """
    least, given = _least(platform, kind), (program, phase)
    program, phase = _prepared(program, phase, least.nbytes, kind, edition)
    found = list(_find(program, least.nbytes, kind, edition))
    if not found:
        return given
    folding, taken = Folding(program, phase, kind), set[Node]()
    for region in (region for region in found if taken.isdisjoint(region.own)):
        if region.has_draws and any(is_saved(node.outputs[0]) for node in region.borrowed):
            continue
        whole = folding.leaving(region) if region.splits_sums and not region.on_logits else ()
        made = (value for node in region.own for value in node.outputs)
        barred = {v for v in made if not is_placed(v) or (is_saved(v) and v not in whole)}
        if cut := tile_cuts.choose(region, least, barred):
            if folding.overlaps(region):
                folding = Folding(*folding.result(), kind)
            if folding.add(region, cut) or not (region.on_logits or region.is_broad):
                taken |= region.own
    return folding.result() if taken else given
