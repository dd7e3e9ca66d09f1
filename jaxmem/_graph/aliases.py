"""Lets the planner see an op as another, which is bound in another way."""

import dataclasses
from collections.abc import Callable
from typing import Any

from jax.extend import core

from jaxmem._graph.program import Node, Program


class Alias(core.Primitive):
    """It never appears in a jaxpr: to bind it is to call `function`."""

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        super().__init__(name)
        self._function = function

    def bind(self, *args: Any, **params: Any) -> Any:
        return self._function(*args, **params)

    def replacing(self, node: Node, **changes: Any) -> Node:
        """A copy of `node`, with these changes to its equation."""
        return dataclasses.replace(node, eqn=node.eqn.replace(primitive=self, **changes))


def rename(
    program: Program, phase: dict[Node, int], renamed: Callable[[Node], Node]
) -> tuple[Program, dict[Node, int]]:
    """Returns copies. The same values are there, but a value's `node` may not be.

    `renamed` is given each node once, in the program's order.
    """
    phase = {renamed(node): phase[node] for node in program.nodes}
    return Program(program.inputs, list(phase), program.outputs), phase
