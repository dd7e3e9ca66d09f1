"""Chooses between a step's two graphs: as it was written, and with its regions in tiles.

Tiles cost time, and need far less memory. So they win at low budgets, and where XLA needs more for
the whole arrays than the estimate had it.
"""

import dataclasses
import functools
from collections.abc import Callable

from jaxmem._fit.problem import Executable
from jaxmem._fit.solver import Solver
from jaxmem._graph import tiles
from jaxmem._planner import editions

_WORTH_TILES = 0.97  # Of the lowest estimate without them.
_SECOND_TRY = 1.2  # A lowest peak so many times the other graph's estimate earns that one a try.


def within(whole: Solver, budget: int) -> Executable:
    """The fastest step found inside `budget`, or else what `leanest` gives."""
    tiled = None if whole.needs_no_plan(budget) else _twin(whole)
    if tiled is None:
        return whole.within(budget)
    rival = functools.partial(tiled.first_seconds, budget)
    seconds = whole.first_seconds(budget)
    is_first = seconds <= tiled.least_seconds or seconds <= rival()  # The first needs no search.
    if is_first and (found := whole.briefly(budget, rival)):
        return found
    return tiled.briefly(budget) or _lower(whole, tiled, lambda s: s.within(budget), budget)


def leanest(whole: Solver) -> Executable:
    tiled = _twin(whole)
    return _lower(whole, tiled, Solver.leanest) if tiled else whole.leanest()


def _twin(whole: Solver) -> Solver | None:
    """None if it would have no tiles. Those always recompute."""
    may_tile = whole.request.recompute and whole.program_edition >= editions.TILES
    if not (may_tile and tiles.may_apply(whole.program, whole.problem.devices[0].platform)):
        return None
    tiled = dataclasses.replace(whole, is_tiled=True)
    return tiled if tiled.graph.is_tiled else None


def _lower(
    whole: Solver, tiled: Solver, solve: Callable[[Solver], Executable], budget: int = 0
) -> Executable:
    """By the graph with the lower estimate, unless XLA shows that to be far off."""
    is_worth = tiled.rough_floor < _WORTH_TILES * whole.rough_floor
    first, other = (tiled, whole) if is_worth else (whole, tiled)
    found = solve(first)
    if found.memory.peak <= budget or found.memory.temporaries <= _SECOND_TRY * other.rough_floor:
        return found
    return min(found, solve(other), key=lambda step: step.memory.peak)
