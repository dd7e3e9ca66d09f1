"""One iteration of a pair: its forward half and its backward half, each traced in its own loop."""

import dataclasses
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

from jaxmem._graph.program import Joined
from jaxmem._planner.offload import Copy
from jaxmem._planner.plans import GraphPlan
from jaxmem._rewrite.stacks import Row
from jaxmem._rewrite.stages import Setting, Stages
from jaxmem._transfer.barrier import barrier
from jaxmem._transfer.calls import new_ticket


class Incoming(NamedTuple):
    """What the backward loop carries for one copy."""

    ticket: Any
    array: Any = None
    """If the copy runs ahead, what the iteration before fetched."""


@dataclasses.dataclass(frozen=True)
class Halves:
    """What an iteration saves is stacked by its loop. The engine's tickets are carried instead:
    they hold nothing, and each has to reach the next call at the same place.
    """

    joined: Joined
    plan: GraphPlan
    setting: Setting
    iterations: int
    is_stacked: bool = False
    """Whether it is a scan's iteration."""

    @property
    def turn(self) -> int:
        assert self.plan.schedule.turn is not None
        return self.plan.schedule.turn

    @property
    def _carried(self) -> list[Copy]:
        stacked = self.setting.route.tickets_hold_values
        return [copy for copy in self.plan.offload.copies if copy.crosses and not stacked]

    @property
    def _stacked(self) -> list[int | Copy]:
        away = {copy.buffer: copy for copy in self.plan.offload.copies if copy.crosses}
        keys = [away.get(buffer, buffer) for buffer in self.plan.timeline.saved]
        return [key for key in keys if key not in self._carried]

    @property
    def late_inputs(self) -> set[int]:
        """The positions of the forward inputs that may be given as `Row`s."""
        numbers = self.plan.schedule.graph.numbers
        return self._late_among([numbers[value] for value in self.joined.body.inputs])

    @property
    def late_saved(self) -> set[int]:
        """The same for what `forward` saves."""
        return self._late_among(self._stacked)

    @property
    def early_outputs(self) -> list[int]:
        """The positions of the backward outputs that are best stacked as soon as they are made."""
        numbers, outputs = self.plan.schedule.graph.numbers, self.joined.body.outputs
        return [at for at, value in enumerate(outputs) if numbers.get(value) in self.plan.early]

    def _late_among(self, keys: Sequence[int | Copy]) -> set[int]:
        late = {read.buffer for read in self.plan.late}
        return {at for at, key in enumerate(keys) if key in late}

    def _stages(self) -> Stages:
        return Stages(self.plan, self.setting, period=self.iterations, is_stacked=self.is_stacked)

    def first_tickets(self) -> list[Any]:
        return [new_ticket() for _ in self._carried]

    def forward(
        self, inputs: Sequence[Any], tickets: Sequence[Any]
    ) -> tuple[list[Any], list[Any], list[Any]]:
        """Returns the results, what is saved, and the tickets."""
        stages = self._stages()
        stages.give(self.joined.body.inputs, inputs)
        stages.held.update(zip(self._carried, tickets, strict=True))
        stages.run(0, self.turn)
        saved, tickets = ([stages.held[k] for k in keys] for keys in (self._stacked, self._carried))
        return stages.take(self.joined.turn.inputs), saved, tickets

    def saved_by(self, inputs: Sequence[Any]) -> list[Any]:
        """What `forward` saves, with none of the work that comes after. The plan has no copies."""
        stages = self._stages()
        stages.give(self.joined.body.inputs, inputs)
        stages.run(0, self.plan.saving_stages)
        return [stages.held[key] for key in self._stacked]

    def first_fetches(self, tickets: Sequence[Any]) -> list[Incoming]:
        """Fetches for the first backward iteration what the others get from the one before."""
        route, stages = self.setting.route, self._stages()
        incoming = []
        for copy, ticket in zip(self._carried, tickets, strict=True):
            array = None
            if copy.ahead:
                flight = barrier(route.fetch_start(ticket, stages.place(copy)))
                array, ticket = route.fetch_done(flight, stages.place(copy))
            incoming.append(Incoming(ticket, array))
        return incoming

    def backward(
        self,
        rereads: Mapping[int, Any],
        operands: Sequence[Any],
        saved: Sequence[Any],
        incoming: Sequence[Incoming],
        targets: Mapping[int, Row] = MappingProxyType({}),
    ) -> tuple[list[Any], list[Incoming]]:
        """`rereads` has forward inputs by their position. The outputs at the positions of `targets`
        are written to those rows, and returned in them.
        """
        stages = self._stages()
        for at, row in targets.items():
            stages.stack(self.joined.body.outputs[at], row)
        stages.give([self.joined.body.inputs[at] for at in rereads], list(rereads.values()))
        stages.give(self.joined.turn.outputs, operands)
        stages.hold(self._stacked, saved)
        for copy, (ticket, array) in zip(self._carried, incoming, strict=True):
            stages.held[copy] = ticket
            if copy.ahead:
                stages.held[copy.buffer] = array
        stages.run(self.turn + 1, len(self.plan.schedule.stages))
        incoming = [Incoming(stages.held[copy], stages.next.get(copy)) for copy in self._carried]
        outputs = stages.take(self.joined.body.outputs)
        for at, row in targets.items():
            outputs[at] = Row(stages.held[row], row.index)
        return outputs, incoming
