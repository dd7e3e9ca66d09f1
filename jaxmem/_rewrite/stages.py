"""Traces a schedule: its stages, the copies between them, and the barriers that hold the order."""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import jax

from jaxmem._graph.folding import Tiled
from jaxmem._graph.program import Node, Value
from jaxmem._planner.graph import Form, Step
from jaxmem._planner.offload import Copy
from jaxmem._planner.plans import GraphPlan, NestPlan, PairPlan
from jaxmem._rewrite import fills, matrices, overwrites, siblings, sigmoids, stacks, tiles
from jaxmem._rewrite.replay import Scope, as_a_rerun, bind_if_sound
from jaxmem._rewrite.substitutes import Substitute
from jaxmem._transfer.agreement import Agreement
from jaxmem._transfer.barrier import barrier, has_buffer
from jaxmem._transfer.routes import Place, Route

Key = int | Copy | Value | stacks.Row


@dataclasses.dataclass(frozen=True)
class Setting:
    """Where in the whole step a schedule runs."""

    route: Route
    run_inner: Callable[[Node, PairPlan | NestPlan, Scope, "Setting", bool], Sequence[Any]]
    """Traces an op that has a plan of its own. The flag says whether its bundle is wanted."""
    path: tuple[Hashable, ...] = ()
    slots: int = 1
    """How many runs of the schedule can be waiting for their backward half."""
    agreement: Agreement | None = None
    """Set if the step runs on after a failed copy."""
    substitute: Callable[[Node], Substitute | None] | None = None
    """What runs in an op's place, if anything does."""
    spares_overwritten: bool = False
    """Whether a matmul's result passes no barrier if it is to be written over."""
    inlines_lone_trips: bool = False
    """Whether a range of one iteration that copies is traced with no loop."""

    def run(self, node: Node, scope: Scope) -> Sequence[Any]:
        """The results of a node that has no plan of its own."""
        operands = scope.read(node.inputs)
        if isinstance(node, Tiled):
            return tiles.run(node, operands, scope.get(fills.ZERO), self.substitute)
        if sigmoids.has_ones(node, scope):
            return sigmoids.run(node, scope)
        if self.substitute and (form := self.substitute(node)):
            return form(node, operands)
        return bind_if_sound(node, operands, self.agreement)

    def within(self, name: Hashable, waiting: int = 1) -> "Setting":
        return dataclasses.replace(self, path=(*self.path, name), slots=self.slots * waiting)

    def branching(self) -> "Setting":
        """Inside a `cond` or a `while`."""
        return dataclasses.replace(self, agreement=self.agreement and self.agreement.branching())


class Stages:
    """One trace of some of a plan's stages.

    `held` has the arrays by buffer, and what a copy is holding (its ticket, or its bytes in flight)
    by the copy itself. By a `Row` it has the index to read at, or the stack once that is written.
    Whatever passes through a barrier is replaced there by the barrier's result.
    """

    def __init__(
        self, plan: GraphPlan, setting: Setting, *, period: int = 0, is_stacked: bool = False
    ) -> None:
        """`is_stacked` says that a scan stacks what passes the turn."""
        self.plan, self.setting, self._period = plan, setting, period
        self.held: dict[Key, Any] = {}
        self._unread: dict[Key, stacks.Row] = {}
        self._unwritten: dict[int, list[stacks.Row]] = collections.defaultdict(list)
        self._unpinned: list[Key] = []  # Made since the last barrier.
        self._skipping: list[Key] = []  # The same, but they pass the barrier after the next.
        self._read_later = _read_in_other_sections(plan)
        self._calls: dict[tuple[str, int], list[Copy]] = collections.defaultdict(list)
        for copy in plan.offload.copies:
            for call in copy.calls.items():
                self._calls[call].append(copy)
        is_bare = is_stacked and setting.route.stacks_bare
        # What passes no barrier.
        self._bare: set[Key] = {*plan.schedule.graph.melted, *plan.unsummed}
        self._bare.update(copy for copy in plan.offload.copies if copy.crosses and is_bare)
        self._bare.update(overwrites.of_matmuls(plan) if setting.spares_overwritten else ())
        # A scan's halves are in two loops, so there a rerun cannot be merged with its first run.
        self._is_apart = is_stacked and plan.is_joined
        self._bare.update(plan.schedule.graph.lasting if self._is_apart else ())
        self.next: dict[Copy, Any] = {}
        """What was fetched for the next iteration."""

    def give(self, values: Sequence[Value], arrays: Sequence[Any]) -> None:
        number = self.plan.schedule.graph.numbers
        self.hold([number[value] for value in values], arrays)

    def hold(self, keys: Sequence[Key], arrays: Sequence[Any]) -> None:
        for key, array in zip(keys, arrays, strict=True):
            if isinstance(array, stacks.Row):
                self._unread[key], self.held[array] = array, array.index
                # A GPU's compiler may work an index out beforehand, and fails at a barrier.
                self._bare.update(() if self.plan.schedule.graph.on_cpu else [array])
            else:
                self.held[key] = array

    def stack(self, value: Value, row: stacks.Row) -> None:
        """Has the value written to this row before the stage after its own begins."""
        self._unwritten[self.plan.schedule.graph.numbers[value]].append(row)

    def take(self, values: Sequence[Value]) -> list[Any]:
        """The arrays of values that are constants, or that the schedule holds for its end."""
        number = self.plan.schedule.graph.numbers
        return [self.held[number[v]] if v.constant is None else v.constant for v in values]

    def run(self, first: int, end: int) -> None:
        """Traces the stages `first <= stage < end`, and the copy calls before and after each."""
        is_free = self._is_apart and not self.plan.offload.copies
        for start, stop in itertools.pairwise(self.plan.bounds):
            if first <= start < end:
                self._copy_calls(start)
                stages = self.plan.schedule.stages[start:stop]
                due = (read.buffer for read in self.plan.late if start <= read.first < stop)
                unread = {buffer: self._unread[buffer] for buffer in due if buffer in self._unread}
                self._section(stages, unread, is_pinned=start > first or not is_free)
        self._copy_calls(end)

    def place(self, copy: Copy) -> Place:
        schedule = self.plan.schedule
        return Place(
            (self.setting.path, copy),
            schedule.graph.values[schedule.origin[copy.buffer]].sharding,
            self.setting.slots if copy.crosses else 1,
            self._period if copy.ahead else 0,
        )

    def _pin(self, needed: Iterable[Key]) -> None:
        """Makes whatever reads `needed` wait for all that has been traced so far."""
        keys = [key for key in needed if key in self.held and key not in self._bare]
        keys = [key for key in keys if key not in self._skipping]
        if not self.plan.is_loose and any(has_buffer(self.held[key]) for key in keys):
            keys = list(dict.fromkeys(keys + self._unpinned))
            self.held.update(zip(keys, self._through_barrier(keys), strict=True))
            self._unpinned, self._skipping = self._skipping, []

    def _through_barrier(self, keys: Sequence[Key]) -> list[Any]:
        forms = {key: form for key in keys if (form := self._form(key))}
        given = {key: matrices.merged(self.held[key], form) for key, form in forms.items()}
        passed = barrier([given.get(key, self.held[key]) for key in keys])
        return [
            matrices.like(jax.typeof(self.held[key]), array) if key in forms else array
            for key, array in zip(keys, passed, strict=True)
        ]

    def _form(self, key: Key) -> Form | None:
        schedule = self.plan.schedule
        return schedule.graph.forms.get(schedule.origin[key]) if isinstance(key, int) else None

    def _put(self, key: Key, array: Any) -> None:
        self.held[key] = array
        if key not in self._bare:
            self._unpinned.append(key)

    def _copy_calls(self, stage: int) -> None:
        route, held = self.setting.route, self.held
        starts, dones = self._calls["store_start", stage], self._calls["store_done", stage]
        self._pin(key for copy in starts + dones for key in (copy.buffer, copy))
        for copy in starts:
            array, flight = route.store_start(held[copy.buffer], held.get(copy), self.place(copy))
            self._put(copy.buffer, array)
            self._put(copy, flight)
        for copy in dones:
            self._put(copy, route.store_done(held[copy.buffer], held[copy], self.place(copy)))
        # Through one more barrier, a stored buffer would live on.
        gone = {copy.buffer for copy in dones}
        self._unpinned = [key for key in self._unpinned if key not in gone]

        starts, dones = self._calls["fetch_start", stage], self._calls["fetch_done", stage]
        self._pin(starts + dones)
        for copy in starts:
            self._put(copy, route.fetch_start(held[copy], self.place(copy)))
        for copy in dones:
            array, ticket = route.fetch_done(held[copy], self.place(copy))
            self._put(copy, ticket)
            if copy.ahead:
                self.next[copy] = array
            else:
                self._put(copy.buffer, array)

    def _section(
        self, stages: Sequence[list[Step]], unread: dict[int, stacks.Row], *, is_pinned: bool
    ) -> None:
        """The buffers of `unread` are sliced first. They themselves pass no barrier here."""
        steps, graph = [step for stage in stages for step in stage], self.plan.schedule.graph
        made = {buffer for step in steps for buffer in step.outputs}
        needed = [unread.get(b, b) for step in steps for b in step.inputs if b not in made]
        own_fills = [these for stage in stages for these in fills.by_step(graph, stage)]
        filling = [fill for these in own_fills for fill in these]
        self.held.update({fill: jax.lax.copy_p.bind(fill.constant) for fill in filling})
        if is_pinned:
            self._pin([*needed, *filling])
        self.held.update({b: stacks.row(u.stack, self.held[u]) for b, u in unread.items()})
        # A scan slices a merged result as it stacks it, which costs nothing more.
        alone = () if self._is_apart else siblings.unmerged(self.plan, steps, self._read_later)
        for step, these in zip(steps, own_fills, strict=True):
            with as_a_rerun(step.again):
                arrays = self._step(step, these, is_alone=step in alone)
            for buffer, array in zip(step.outputs, arrays, strict=True):
                self.held[buffer] = array
                # Results go through the next barrier too. If the weights' gradients did not, their
                # matmuls would drift to the end and hold every activation until then.
                if buffer in self._unwritten:
                    for row in self._unwritten[buffer]:
                        self._put(row, stacks.with_row(row.stack, array, row.index))
                elif buffer in self.plan.unsummed:  # As below, but no other partial sum may pass.
                    self._unpinned += [b for b in step.inputs if b not in self._bare]
                elif buffer in self._bare:
                    self._unpinned += step.inputs  # They tie the next barrier to the last one.
                elif buffer in self._read_later:
                    waiting = self._skipping if buffer in self.plan.trailing else self._unpinned
                    waiting.append(buffer)

    def _step(self, step: Step, filling: Sequence[Value], *, is_alone: bool) -> Sequence[Any]:
        graph = self.plan.schedule.graph
        op = graph.ops[step.op]
        arrays = [self.held[buffer] for buffer in step.inputs]
        if is_alone:  # With both operands, since XLA would merge two equal barriers as well.
            arrays = self._through_barrier(step.inputs)
        scope = Scope(zip([graph.values[value] for value in op.inputs], arrays, strict=True))
        scope.update({fill: self.held[fill] for fill in filling})
        if inner := self.plan.inner.get(step.op):
            node = op.source.nodes[0]
            # Both ops of a pair know their bundle's buffer, so that names the pair's copies.
            buffers = zip((*op.outputs, *op.inputs), (*step.outputs, *step.inputs), strict=True)
            bundle = next((b for value, b in buffers if graph.values[value].aval is None), None)
            setting = self.setting.within(step.outputs if bundle is None else bundle)
            return self.setting.run_inner(node, inner, scope, setting, bundle in self._read_later)
        for node in op.source.nodes:
            scope.update(zip(node.outputs, self.setting.run(node, scope), strict=True))
        return scope.read(op.source.outputs)


def _read_in_other_sections(plan: GraphPlan) -> set[int]:
    found = set(plan.schedule.graph.outputs)
    for start, stop in itertools.pairwise(plan.bounds):
        steps = [step for stage in plan.schedule.stages[start:stop] for step in stage]
        made = {buffer for step in steps for buffer in step.outputs}
        found.update(buffer for step in steps for buffer in step.inputs if buffer not in made)
    return found
