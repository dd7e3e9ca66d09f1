"""Which earlier editions may hold a budget that the latest one narrowly misses."""

from jaxmem._fit import tiling
from jaxmem._fit.solver import Solver
from jaxmem._graph import primitives, rectifiers, tiles
from jaxmem._planner import editions
from jaxmem._planner.graph import Tiling

_CHANGED_IN_26 = primitives.POOLS | {"conv_general_dilated", "logistic", "select_and_scatter_add"}


def earlier_editions(solver: Solver) -> list[int]:
    """The latest first. One is left out if it treats this step as the next one does."""
    problem, program = solver.problem, solver.program
    nodes = (node for part in program.walk() for node in part.nodes)
    differs = {
        26: any(tiling.may_tile(solver, kind) for kind in Tiling),
        25: any(node.name in _CHANGED_IN_26 or rectifiers.is_relu(node) for node in nodes),
        24: problem.structure(editions.CROPS - 1) is not program
        or tiles.has_draws(program, problem.devices[0].platform),
        23: problem.structure(editions.LIFTED_MASKS - 1) is not program
        or tiling.may_tile(solver, Tiling.SCORES),
        22: tiling.may_tile(solver, Tiling.LOGITS),
        21: True,
        20: len(problem.devices) > 1,
        19: True,
    }
    return [edition for edition, is_other in differs.items() if is_other]
