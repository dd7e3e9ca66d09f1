"""Traces a forward scan and its backward scan, range by range."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import numpy as np

from jaxmem._graph import launches
from jaxmem._graph.bodies import Role, roles
from jaxmem._graph.program import Joint, Node
from jaxmem._planner.plans import GraphPlan, PairPlan, Range
from jaxmem._rewrite import fills, stacks, substitutes
from jaxmem._rewrite.halves import Halves
from jaxmem._rewrite.replay import Scope
from jaxmem._rewrite.stages import Setting
from jaxmem._transfer.barrier import barrier

Body = Callable[[dict[int, Any], Any, Any, dict[int, stacks.Row]], tuple[Sequence[Any], Any, Any]]
"""(inputs by position, own carry, own slice, rows to write) -> (outputs, own carry, own slice)."""
_FEW_ITERATIONS = 8
"""In a trip. Of more, each gets a barrier, or XLA could make all of their reruns first."""


class _Sweep:
    """Runs a scan equation's iterations, some at a time, with any body.

    A part of a scan indexes the whole arrays, since slicing them would copy the weights. The
    state between parts is (the position, the carries, the stacked outputs so far).
    """

    def __init__(
        self, node: Node, inputs: dict[int, Any], outputs: Sequence[int], zero: Any = None
    ) -> None:
        """`inputs` and `outputs` are those of the equation's that the body has, by position."""
        self.node, self.eqn, self.outputs, self.zero = node, node.eqn, outputs, zero
        self._unroll = launches.unroll(node)
        taken = roles(node.eqn)[0]
        self._carries = [at for at, role in enumerate(taken) if role == Role.CARRY]
        self.whole = {at: array for at, array in inputs.items() if taken[at] == Role.WHOLE}
        self.scanned = {at: array for at, array in inputs.items() if taken[at] == Role.SLICE}
        self.start: Any = np.int32(0), [inputs.get(at) for at in self._carries], None

    def with_room(self, state: Any) -> Any:
        position, carry, stacked = state
        if stacked is None:
            outvars = self.eqn.outvars
            stacked = [
                stacks.room(self.zero, outvars[at].aval) for at in self.outputs[len(carry) :]
            ]
        return position, carry, stacked

    def unroll(self, plan: GraphPlan, count: int) -> int:
        """As near to the user's as divides `count`: for a remainder, JAX would copy the stacks."""
        most = self._unroll if plan.is_loose else 1
        return next(each for each in range(most, 0, -1) if count % each == 0)

    def run(
        self,
        body: Body,
        count: int,
        unroll: int,
        state: Any,
        own: Any,
        slices: Any,
        late: Collection[int] = (),
        early: Collection[int] = (),
    ) -> tuple[Any, Any, Any]:
        """The body itself slices the inputs at `late`, and stacks the outputs at `early`."""
        length, reverse = self.eqn.params["length"], self.eqn.params["reverse"]
        scanned = {at: stacks.by_row(a) if at in late else a for at, a in self.scanned.items()}

        def iterate(carry: Any, own: Any, rows: Any, own_row: Any, targets: Any) -> Any:
            inputs = self.whole | rows | dict(zip(self._carries, carry, strict=True))
            outputs, own, own_row = body(inputs, own, own_row, targets)
            return list(outputs[: len(carry)]), own, list(outputs[len(carry) :]), own_row

        def whole(both: Any, xs: Any) -> Any:
            (carry, own), (rows, own_row) = both, xs
            carry, own, rows, own_row = iterate(carry, own, rows, own_row, {})
            return (carry, own), (rows, own_row)

        def part(both: Any, own_row: Any) -> Any:
            (position, carry, stacked), own = both
            index = length - 1 - position if reverse else position
            rows = {at: stacks.row(array, index) for at, array in scanned.items()}
            targets = {at: stacks.Row(stacked[at - len(carry)], index) for at in early}
            carry, own, rows, own_row = iterate(carry, own, rows, own_row, targets)
            stacked = [stacks.with_row(a, row, index) for a, row in zip(stacked, rows, strict=True)]
            return ((position + 1, carry, stacked), own), own_row

        if count == length and not early:
            (carry, own), (stacked, slices) = stacks.scan(
                self.zero, whole, (state[1], own), (scanned, slices), count, reverse, unroll
            )
            return (None, carry, stacked), own, slices
        (state, own), slices = stacks.scan(
            self.zero, part, (self.with_room(state), own), slices, count, reverse, unroll
        )
        return state, own, slices


def _halves(joint: Joint, index: int, part: Range, setting: Setting) -> Halves:
    setting = setting.within(index, part.waiting)
    return Halves(joint.ways[0], part.body, setting, part.waiting, is_stacked=True)


def _save(sweep: _Sweep, halves: Halves, state: Any) -> tuple[Any, Any]:
    def body(inputs: dict[int, Any], tickets: Any, *_: Any) -> tuple[Sequence[Any], Any, Any]:
        results, saved, tickets = halves.forward([inputs[at] for at in sorted(inputs)], tickets)
        return results[: len(sweep.outputs)], tickets, saved

    count, tickets = halves.iterations, halves.first_tickets()
    unroll = sweep.unroll(halves.plan, count)
    state, tickets, saved = sweep.run(body, count, unroll, state, tickets, None, halves.late_inputs)
    return state, (saved, tickets)


def _advance(sweep: _Sweep, count: int, unroll: int, state: Any, setting: Setting) -> Any:
    """Runs iterations forward as they were written, and saves nothing."""
    run = substitutes.body(sweep.node, setting.substitute)

    def body(inputs: dict[int, Any], *_: Any) -> tuple[Sequence[Any], None, None]:
        results = run(*(inputs[at] for at in sorted(inputs)))
        return [results[at] for at in sweep.outputs], None, None

    return sweep.run(body, count, unroll, state, None, None)[0]


def _skim(sweep: _Sweep, part: Range, state: Any, setting: Setting) -> tuple[Any, Any]:
    """Runs a range forward, saving only the carry at the start of each chunk."""

    def chunk(state: Any, _: None) -> tuple[Any, Any]:
        unroll = sweep.unroll(part.body, part.chunk)
        return _advance(sweep, part.chunk, unroll, state, setting), state[:2]

    chunks = part.count // part.chunk
    return stacks.scan(sweep.zero, chunk, sweep.with_room(state), None, chunks, False)


def _restore(sweep: _Sweep, halves: Halves, state: Any, bundle: Any) -> Any:
    count = halves.iterations
    unroll = sweep.unroll(halves.plan, count)

    def body(inputs: dict[int, Any], incoming: Any, saved: Any, targets: Any) -> Any:
        rereads = {~at: array for at, array in inputs.items() if at < 0}
        operands = [inputs[at] for at in sorted(inputs) if at >= 0]
        if unroll > _FEW_ITERATIONS:
            operands, saved = barrier((operands, saved))
        return *halves.backward(rereads, operands, saved, incoming, targets), None

    saved, tickets = bundle
    unread = halves.late_saved
    saved = [stacks.by_row(a) if at in unread else a for at, a in enumerate(saved)]
    late, incoming = {~at for at in halves.late_inputs}, halves.first_fetches(tickets)
    is_plain = all(stacks.is_plain(var.aval) for var in sweep.eqn.outvars)
    early = halves.early_outputs if is_plain else []
    return sweep.run(body, count, unroll, state, incoming, saved, late, early)[0]


def _replay(again: _Sweep, sweep: _Sweep, halves: Halves, state: Any, checkpoints: Any) -> Any:
    """Runs a skimmed range backward: each chunk forward again, saving, and then backward."""

    def chunk(state: Any, checkpoint: Any) -> tuple[Any, None]:
        _, bundle = _save(again, halves, (*checkpoint, []))
        return _restore(sweep, halves, state, bundle), None

    return jax.lax.scan(chunk, sweep.with_room(state), checkpoints, reverse=True)[0]


def results(
    node: Node, outputs: Sequence[int], operands: list[Any], zero: Any, setting: Setting
) -> list[Any]:
    """These `outputs` of a scan that saves nothing for a backward one."""
    sweep = _Sweep(node, dict(enumerate(operands)), outputs, zero)
    _, carry, stacked = _advance(sweep, sweep.eqn.params["length"], 1, sweep.start, setting)
    return [*carry, *stacked]


def forward(joint: Joint, plan: PairPlan, scope: Scope, setting: Setting) -> list[Any]:
    inputs = dict(enumerate(scope.read(joint.forward.inputs)))
    sweep = _Sweep(joint.forward, inputs, joint.results, scope.get(fills.ZERO))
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
    sweep = _Sweep(
        joint.backward, inputs, range(len(joint.backward.outputs)), scope.get(fills.ZERO)
    )
    rereads = {at: scope[joint.forward.inputs[at]] for at in sorted(plan.rereads)}
    again = _Sweep(joint.forward, rereads, range(roles(joint.forward.eqn)[1].count(Role.CARRY)))
    # The backward body finds the forward inputs at negative positions.
    sweep.whole |= {~at: array for at, array in again.whole.items()}
    sweep.scanned |= {~at: array for at, array in again.scanned.items()}

    state = sweep.start
    for index, part in reversed(list(enumerate(plan.ranges))):
        halves, saved = _halves(joint, index, part, setting), bundle[index]
        if state is not sweep.start:
            state, saved = barrier((state, saved))
        if part.chunk:
            state = _replay(again, sweep, halves, state, saved)
        else:
            state = _restore(sweep, halves, state, saved)
    return [*state[1], *state[2]]
