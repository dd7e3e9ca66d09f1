"""Traces a forward scan and its backward scan, range by range."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax

from jaxmem._graph.bodies import Role, roles
from jaxmem._graph.program import Joint, Node
from jaxmem._planner.plans import GraphPlan, PairPlan, Range
from jaxmem._rewrite import fills, skims, stacks, substitutes
from jaxmem._rewrite.halves import Halves
from jaxmem._rewrite.replay import Scope
from jaxmem._rewrite.stages import Setting
from jaxmem._rewrite.sweeps import Body, Sweep
from jaxmem._transfer.barrier import barrier

_FEW_ITERATIONS = 8
"""In a trip. Of more, each gets a barrier, or XLA could make all of their reruns first."""


def _halves(joint: Joint, index: int, part: Range, setting: Setting) -> Halves:
    setting = setting.within(index, part.waiting)
    return Halves(joint.ways[0], part.body, setting, part.waiting, is_stacked=True)


def _saving(sweep: Sweep, halves: Halves) -> Body:
    def body(inputs: dict[int, Any], tickets: Any, *_: Any) -> tuple[Sequence[Any], Any, Any]:
        results, saved, tickets = halves.forward([inputs[at] for at in sorted(inputs)], tickets)
        return results[: len(sweep.outputs)], tickets, saved

    return body


def _advancing(sweep: Sweep, setting: Setting, plan: GraphPlan | None) -> Body:
    """An iteration that saves nothing: as it was written, but for the tiles of a pair's `plan`."""
    if plan and sweep.node.joint and skims.applies(plan):
        run: Callable[..., Sequence[Any]] = functools.partial(
            skims.forward, sweep.node.joint.ways[0], plan, setting, sweep.zero
        )
        places: Sequence[int] = range(len(sweep.outputs))
    else:
        run, places = substitutes.body(sweep.node, setting.substitute), sweep.outputs

    def body(inputs: dict[int, Any], *_: Any) -> tuple[Sequence[Any], None, None]:
        results = run(*(inputs[at] for at in sorted(inputs)))
        return [results[at] for at in places], None, None

    return body


def _restoring(halves: Halves, *, is_pinned: bool) -> Body:
    def body(inputs: dict[int, Any], incoming: Any, saved: Any, targets: Any) -> Any:
        rereads = {~at: array for at, array in inputs.items() if at < 0}
        operands = [inputs[at] for at in sorted(inputs) if at >= 0]
        if is_pinned:
            operands, saved = barrier((operands, saved))
        return *halves.backward(rereads, operands, saved, incoming, targets), None

    return body


def _own_rows(sweep: Sweep, halves: Halves) -> tuple[Collection[int], Collection[int]]:
    """The inputs that a backward iteration slices itself, and the outputs that it stacks."""
    is_plain = all(stacks.is_plain(var.aval) for var in sweep.eqn.outvars)
    return {~at for at in halves.late_inputs}, halves.early_outputs if is_plain else []


def _between(state: Any, saved: Any = None) -> tuple[Any, Any]:
    """What stands for the end of a trip where a chunk is unrolled.

    Without it, XLA would fuse each iteration of a stencil into all its readers in the next. The
    position stays outside: a GPU's compiler may work it out beforehand, and fails at a barrier.
    """
    carry, stacked, saved = barrier((*state[1:], saved))
    return (state[0], carry, stacked), saved


def _unroll(sweep: Sweep, halves: Halves) -> int:
    """XLA removes a loop of one trip, and its stacks, unless that holds the engine's calls."""
    if halves.setting.inlines_lone_trips and halves.iterations == 1 and halves.plan.host_bytes(1):
        return 2  # JAX writes out what does not fill a trip.
    return sweep.unroll(halves.plan, halves.iterations)


def _save(sweep: Sweep, halves: Halves, state: Any) -> tuple[Any, Any]:
    body, count, tickets = _saving(sweep, halves), halves.iterations, halves.first_tickets()
    unroll = _unroll(sweep, halves)
    state, tickets, saved = sweep.run(body, count, unroll, state, tickets, None, halves.late_inputs)
    return state, (saved, tickets)


def _skim(sweep: Sweep, part: Range, state: Any, setting: Setting) -> tuple[Any, Any]:
    """Runs a range forward, saving only the carry at the start of each chunk."""
    body = _advancing(sweep, setting, part.body)

    def looped(state: Any, _: None) -> tuple[Any, Any]:
        unroll = sweep.unroll(part.body, part.chunk)
        return sweep.run(body, part.chunk, unroll, state, None, None)[0], state[:2]

    def unrolled(start: Any, _: None) -> tuple[Any, Any]:
        state = sweep.step(body, start, None, None)[0]
        for _at in range(1, part.chunk):
            state = sweep.step(body, _between(state)[0], None, None)[0]
        return state, start[:2]

    chunk, chunks = unrolled if part.is_unrolled else looped, part.count // part.chunk
    return stacks.scan(sweep.zero, chunk, sweep.with_room(state), None, chunks, False)


def _restore(sweep: Sweep, halves: Halves, state: Any, bundle: Any) -> Any:
    count, (saved, tickets) = halves.iterations, bundle
    unroll, unread = _unroll(sweep, halves), halves.late_saved
    body = _restoring(halves, is_pinned=unroll > _FEW_ITERATIONS)
    saved = [stacks.by_row(a) if at in unread else a for at, a in enumerate(saved)]
    incoming = halves.first_fetches(tickets)
    return sweep.run(body, count, unroll, state, incoming, saved, *_own_rows(sweep, halves))[0]


def _replay(
    again: Sweep, sweep: Sweep, part: Range, halves: Halves, state: Any, checkpoints: Any
) -> Any:
    """Runs a skimmed range backward: each chunk forward again, saving, and then backward."""

    def looped(state: Any, checkpoint: Any) -> tuple[Any, None]:
        _, bundle = _save(again, halves, (*checkpoint, []))
        return _restore(sweep, halves, state, bundle), None

    def unrolled(state: Any, checkpoint: Any) -> tuple[Any, None]:
        saving, restoring = _saving(again, halves), _restoring(halves, is_pinned=False)
        ahead: Any = *checkpoint, []
        waiting = []
        for _at in range(1, part.chunk):
            ahead, _, saved = again.step(saving, ahead, [], None, halves.late_inputs)
            ahead, saved = _between(ahead, saved)
            waiting.append(saved)
        inputs = again.inputs(again.index(ahead[0]), ahead[1], halves.late_inputs)
        waiting.append(halves.saved_by([inputs[at] for at in sorted(inputs)]))
        for saved in reversed(waiting):
            state, saved = _between(state, saved)
            state = sweep.step(restoring, state, [], saved, *_own_rows(sweep, halves))[0]
        return state, None

    chunk = unrolled if part.is_unrolled else looped
    return jax.lax.scan(chunk, sweep.with_room(state), checkpoints, reverse=True)[0]


def results(
    node: Node,
    outputs: Sequence[int],
    operands: list[Any],
    zero: Any,
    setting: Setting,
    plan: GraphPlan | None = None,
) -> list[Any]:
    """These `outputs` of a scan that saves nothing for a backward one."""
    sweep = Sweep(node, dict(enumerate(operands)), outputs, zero)
    body, length = _advancing(sweep, setting, plan), sweep.eqn.params["length"]
    _, carry, stacked = sweep.run(body, length, 1, sweep.start, None, None)[0]
    return [*carry, *stacked]


def forward(joint: Joint, plan: PairPlan, scope: Scope, setting: Setting) -> list[Any]:
    inputs = dict(enumerate(scope.read(joint.forward.inputs)))
    sweep = Sweep(joint.forward, inputs, joint.results, scope.get(fills.ZERO))
    state, bundle = sweep.start, []
    for index, part in enumerate(plan.ranges):
        if part.chunk:
            state, saved = _skim(sweep, part, state, setting)
        else:
            state, saved = _save(sweep, _halves(joint, index, part, setting), state)
        bundle.append(saved)
    return [*state[1], *state[2], bundle]


def backward(joint: Joint, plan: PairPlan, scope: Scope, setting: Setting) -> list[Any]:
    *operands, bundle = scope.read(joint.backward.inputs)
    inputs = dict(zip(joint.operands, operands, strict=True))
    sweep = Sweep(joint.backward, inputs, range(len(joint.backward.outputs)), scope.get(fills.ZERO))
    rereads = {at: scope[joint.forward.inputs[at]] for at in sorted(plan.rereads)}
    again = Sweep(joint.forward, rereads, range(roles(joint.forward.eqn)[1].count(Role.CARRY)))
    # The backward body finds the forward inputs at negative positions.
    sweep.whole |= {~at: array for at, array in again.whole.items()}
    sweep.scanned |= {~at: array for at, array in again.scanned.items()}

    state = sweep.start
    for index, part in reversed(list(enumerate(plan.ranges))):
        halves, saved = _halves(joint, index, part, setting), bundle[index]
        if state is not sweep.start:
            state, saved = barrier((state, saved))
        if part.chunk:
            state = _replay(again, sweep, part, halves, state, saved)
        else:
            state = _restore(sweep, halves, state, saved)
    return [*state[1], *state[2]]
