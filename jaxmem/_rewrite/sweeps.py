"""Runs a scan equation's iterations, some at a time, with any body."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from jaxmem._graph import launches
from jaxmem._graph.bodies import Role, roles
from jaxmem._graph.program import Node
from jaxmem._planner.plans import GraphPlan
from jaxmem._rewrite import stacks

Body = Callable[[dict[int, Any], Any, Any, dict[int, stacks.Row]], tuple[Sequence[Any], Any, Any]]
"""(inputs by position, own carry, own slice, rows to write) -> (outputs, own carry, own slice)."""


class Sweep:
    """A part of a scan indexes the whole arrays, since slicing them would copy the weights. The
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

    def _given(self, carry: Any, rows: dict[int, Any]) -> dict[int, Any]:
        return self.whole | rows | dict(zip(self._carries, carry, strict=True))

    def index(self, position: Any) -> Any:
        params = self.eqn.params
        return params["length"] - 1 - position if params["reverse"] else position

    def inputs(self, index: Any, carry: Any, late: Collection[int]) -> dict[int, Any]:
        """Those of the iteration at `index`. The ones at `late` are left in their stacks."""
        rows = {at: stacks.row(array, index) for at, array in self._by_row(late).items()}
        return self._given(carry, rows)

    def _by_row(self, late: Collection[int]) -> dict[int, Any]:
        return {at: stacks.by_row(a) if at in late else a for at, a in self.scanned.items()}

    def step(
        self,
        body: Body,
        state: Any,
        own: Any,
        own_row: Any,
        late: Collection[int] = (),
        early: Collection[int] = (),
    ) -> tuple[Any, Any, Any]:
        """One iteration. The body itself slices the inputs at `late`, and stacks the outputs at
        `early`.
        """
        position, carry, stacked = state
        index = self.index(position)
        targets = {at: stacks.Row(stacked[at - len(carry)], index) for at in early}
        outputs, own, own_row = body(self.inputs(index, carry, late), own, own_row, targets)
        carry, rows = list(outputs[: len(carry)]), outputs[len(carry) :]
        stacked = [stacks.with_row(a, row, index) for a, row in zip(stacked, rows, strict=True)]
        return (position + 1, carry, stacked), own, own_row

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
        """`count` iterations, in a loop."""
        length, reverse = self.eqn.params["length"], self.eqn.params["reverse"]

        def whole(both: Any, xs: Any) -> Any:
            (carry, own), (rows, own_row) = both, xs
            outputs, own, own_row = body(self._given(carry, rows), own, own_row, {})
            return (list(outputs[: len(carry)]), own), (list(outputs[len(carry) :]), own_row)

        def part(both: Any, own_row: Any) -> Any:
            state, own, own_row = self.step(body, both[0], both[1], own_row, late, early)
            return (state, own), own_row

        if count == length and not early:
            scanned = self._by_row(late)
            (carry, own), (stacked, slices) = stacks.scan(
                self.zero, whole, (state[1], own), (scanned, slices), count, reverse, unroll
            )
            return (None, carry, stacked), own, slices
        (state, own), slices = stacks.scan(
            self.zero, part, (self.with_room(state), own), slices, count, reverse, unroll
        )
        return state, own, slices
