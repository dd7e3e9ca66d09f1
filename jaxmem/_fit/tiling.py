"""Chooses among a step's graphs: as it was written, with its logits in tiles, and its scores too.

Tiles cost time, and need far less memory. So they win at low budgets, and where XLA needs more for
the whole arrays than the estimate had it. Those of logits usually cost little. A further graph has
fine tiles of scores, which are smaller on a GPU, and make dropout's mask and a learned bias.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence

from jaxmem._fit.problem import Executable
from jaxmem._fit.solver import Solver
from jaxmem._graph import tiles
from jaxmem._planner import editions
from jaxmem._planner.graph import Tiling

_WORTH_TILES = 0.97  # Of the lowest estimate without them.
_SECOND_TRY = 1.2  # A lowest peak so many times another graph's estimate earns that one a try.
_SINCE = {  # In the order in which they are added.
    Tiling.LOGITS: editions.LOGITS,
    Tiling.SCORES: editions.TILES,
    Tiling.FINE_SCORES: editions.QUERIES,
}


def within(whole: Solver, budget: int) -> Executable:
    """The fastest step found inside `budget`, or else what `leanest` gives."""
    solvers = [whole] if whole.needs_no_plan(budget) else _solvers(whole)
    if len(solvers) == 1:
        return whole.within(budget)
    if whole.prefers_tiles is not None:
        for solver in solvers[::-1] if whole.prefers_tiles else solvers:
            if found := solver.briefly(budget):
                return found
    for at, solver in enumerate(solvers[:-1]):
        rivals, seconds = solvers[at + 1 :], solver.first_seconds(budget)
        # The first test needs no search.
        is_first = all(
            seconds <= r.least_seconds or seconds <= r.first_seconds(budget) for r in rivals
        )
        rival = functools.partial(_fastest, rivals, budget)
        if is_first and (found := solver.briefly(budget, rival)):
            return found
    return solvers[-1].briefly(budget) or _lowest(solvers, lambda s: s.within(budget), budget)


def leanest(whole: Solver) -> Executable:
    solvers = _solvers(whole)
    return _lowest(solvers, Solver.leanest) if len(solvers) > 1 else whole.leanest()


def may_tile(whole: Solver, kind: Tiling) -> bool:
    is_allowed = whole.request.recompute or kind == Tiling.LOGITS  # Scores are always made twice.
    if not is_allowed or whole.program_edition < _SINCE[kind]:
        return False
    platform = whole.problem.devices[0].platform
    return tiles.may_apply(whole.program, platform, kind, whole.program_edition)


def _solvers(whole: Solver) -> list[Solver]:
    """Each has more tiles than the one before."""
    found = [whole]
    for kind in _SINCE:
        if may_tile(whole, kind):
            tiled = dataclasses.replace(whole, tiling=found[-1].tiling & Tiling.LOGITS | kind)
            reruns = any(op.again for op in tiles.ops_in(tiled.graph))
            if kind in tiled.graph.tiling and (whole.request.recompute or not reruns):
                found.append(tiled)
    return found


def _fastest(solvers: Sequence[Solver], budget: int) -> float:
    return min(solver.first_seconds(budget) for solver in solvers)


def _lowest(
    solvers: Sequence[Solver], solve: Callable[[Solver], Executable], budget: int = 0
) -> Executable:
    """By the graph with the lowest estimate, unless XLA shows that to be far off."""
    first = functools.reduce(
        lambda best, tiled: tiled if tiled.rough_floor < _WORTH_TILES * best.rough_floor else best,
        solvers,
    )
    other = min((s for s in solvers if s is not first), key=lambda solver: solver.rough_floor)
    found = solve(first)
    if found.memory.peak <= budget or found.memory.temporaries <= _SECOND_TRY * other.rough_floor:
        return found
    return min(found, solve(other), key=lambda step: step.memory.peak)
