"""Puts a step's decisions into its `Plan`, and builds the step again from them with one compile."""

import dataclasses
import hashlib
import json
from typing import Any

import jax

from jaxmem._fit.problem import Executable, Problem
from jaxmem._fit.request import Request
from jaxmem._fit.solver import Solver
from jaxmem._graph.costs import Rates
from jaxmem._graph.fingerprint import fingerprint
from jaxmem._planner import decisions, editions
from jaxmem._planner.graph import Tiling
from jaxmem._report.plan import Plan

DAMAGE = (ValueError, TypeError, LookupError, OverflowError)
"""What reading a file with the wrong contents raises."""
_TILES = {"tiled": Tiling.SCORES, "tiled_finely": Tiling.FINE_SCORES, "tiled_logits": Tiling.LOGITS}


def arguments_digest(problem: Problem) -> str:
    """The arguments' types and shardings, whichever devices they are on."""
    parts = []
    for leaf in jax.tree.leaves(problem.call.trees()):
        shape = leaf.sharding.shard_shape(leaf.shape) if leaf.sharding else leaf.shape
        parts.append(f"{leaf.dtype}{leaf.shape}{shape}")
    return hashlib.sha256(" ".join(parts).encode()).hexdigest()


def made_for(problem: Problem, request: Request) -> dict[str, str]:
    return {
        "arguments": arguments_digest(problem),
        "graph": fingerprint(problem.structure(editions.FIRST)),
        "policy": " | ".join(map(repr, request.rules)),
        "jax": jax.__version__,
    }


def attach(plan: Plan, solver: Solver, executable: Executable) -> Plan:
    problem, encoded = solver.problem, ""
    if executable.plan is not None:
        data = {
            "edition": executable.plan.schedule.graph.edition,
            "rates": solver.rates.to_json(),
            "engine": solver.prefers_engine,
            "program": solver.program_edition,
            **{key: kind in executable.plan.schedule.graph.tiling for key, kind in _TILES.items()},
            "may_recompute": solver.request.recompute,
            "host_budget": solver.request.host_budget,
            "placement": problem.placement(solver.program),
            "step": decisions.encode(executable.plan),
        }
        encoded = json.dumps(data, separators=(",", ":"))
    keys = tuple(made_for(problem, solver.request).items())
    details = dataclasses.replace(plan._details, made_for=keys, decisions=encoded)
    return dataclasses.replace(plan, _details=details)


def check(plan: Plan, problem: Problem, request: Request) -> None:
    """Raises unless `plan`, which is for these arguments, is also for this step."""
    theirs, ours = dict(plan._details.made_for), made_for(problem, request)
    reason = None
    if theirs.get("graph") != ours["graph"]:
        reason = f"it was made for another graph, that of {plan._details.name!r}"
        if theirs.get("jax") != ours["jax"]:
            reason += f" as JAX {theirs.get('jax')} traced it"
    elif theirs.get("policy") != ours["policy"]:
        reason = f"it was made under another policy, {theirs.get('policy') or None}"
    elif plan.offloaded_bytes and not request.offload:
        reason = "it offloads, which contradicts offload=False"
    elif plan.recomputed_bytes and not request.recompute:
        reason = "it recomputes, which contradicts recompute=False"
    if reason:
        raise ValueError(f"The plan cannot be used: {reason}. Leave plan= out to plan afresh.")


def _edition(data: Any, key: str) -> int:
    edition = dict(data).get(key, editions.FIRST)
    if edition not in range(editions.FIRST, editions.LATEST + 1):
        raise ValueError(f"edition {edition!r} is unknown; a newer jaxmem may know it")
    return edition


def _as_it_was_made(request: Request, plan: Plan, data: Any) -> Request:
    """With more means than the plan had, it would get other copies than it says."""
    limits = [
        int(limit) for limit in (request.host_budget, data.get("host_budget")) if limit is not None
    ]
    has_copies = plan._details.route != "none" or request.must_offload
    return dataclasses.replace(
        request,
        recompute=request.recompute and bool(data.get("may_recompute", True)),
        offload=request.offload and has_copies,
        host_budget=min(limits, default=None),
    )


def rebuild(plan: Plan, problem: Problem, request: Request) -> tuple[Executable, Plan]:
    """The step that `plan` describes, and the plan with the figures that XLA gives now."""
    executable = problem.plain if not plan._details.decisions else None
    if plan._details.decisions:
        try:
            data: Any = json.loads(plan._details.decisions)
            edition, program = _edition(data, "edition"), _edition(data, "program")
            problem.assume(data["placement"], program)
            rates = Rates.from_json(data["rates"])
            tiling = Tiling(sum(kind.value for key, kind in _TILES.items() if data.get(key)))
            request = _as_it_was_made(request, plan, data)
            solver = Solver(problem, request, rates, bool(data["engine"]), edition, program, tiling)
            found = decisions.decode(solver.search, data["step"])
        except DAMAGE as error:
            raise ValueError(
                f"The plan cannot be used: its decisions are damaged ({error!r})."
            ) from error
        executable = solver.compile(found)
    if executable is None:
        raise ValueError("The plan cannot be used: it does not compile for this device.")
    details = dataclasses.replace(
        plan._details,
        after=executable.memory,
        device=problem.devices[0].device_kind,
        is_target=problem.target is not None,
    )
    return executable, dataclasses.replace(
        plan, peak_bytes=executable.memory.peak, _details=details
    )
