"""Gathers what was decided into a `Plan`."""

from jaxmem import _compat
from jaxmem._fit.problem import Executable
from jaxmem._fit.solver import Solver
from jaxmem._report import accounts, activations, names
from jaxmem._report.plan import Details, Plan


def summarise(solver: Solver, executable: Executable, budget: int | None) -> Plan:
    problem = solver.problem
    before = solver.untouched
    after = executable.plan or before
    given = _compat.open_jaxpr(problem.traced.lojax.jaxpr)[0].debug_info.arg_names
    paths = names.argument_paths(solver.program, given)
    ledger = activations.ledger(before, after)
    if not solver.request.recompute:  # Beside tiles, some values just need not wait any more.
        ledger = [entry._replace(recomputed=0) for entry in ledger]
    layers = activations.by_layer(ledger, solver.program, paths)
    device = problem.devices[0]
    least = solver.least_seconds if executable.plan else before.seconds
    route = "none"
    if after.host_bytes(1):
        place = "a spill file" if device.platform == "cpu" else "pinned host memory"
        route = f"{place}, by {'the copy engine' if solver.uses_engine else 'jax.device_put'}"
    details = Details(
        name=problem.traced.fun_name,
        device=device.device_kind,
        device_count=len(problem.devices),
        is_target=problem.target is not None,
        is_rewritten=executable.plan is not None,
        has_checkpoints=accounts.has_checkpoints(solver.program),
        route=route,
        before=problem.plain.memory if problem.plain else None,
        after=executable.memory,
        estimated_temporaries=after.peak,
        estimated_slowdown=max(after.seconds / least, 1.0) if least else 1.0,
        flops=(accounts.flops(before), accounts.flops(after)),
        arguments=names.arguments(paths),
        layers=layers,
        lines=activations.by_line(ledger),
        largest=accounts.largest(after),
        notes=(
            *dict.fromkeys(activations.in_tiles(after.schedule.graph)),
            *activations.unplanned(ledger, after.peak),
        ),
        curves=(accounts.curve(before), accounts.curve(after)),
        copies=accounts.copies(after),
    )
    return Plan(
        peak_bytes=executable.memory.peak,
        baseline_peak_bytes=problem.plain.memory.peak if problem.plain else None,
        budget_bytes=budget,
        kept_bytes=sum(layer.kept for layer in layers),
        recomputed_bytes=sum(layer.recomputed for layer in layers),
        offloaded_bytes=sum(layer.offloaded for layer in layers),
        _details=details,
    )
