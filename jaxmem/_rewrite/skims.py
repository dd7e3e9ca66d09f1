"""Traces a forward iteration that saves nothing, where its wide arrays have to be tiles.

Any other such iteration runs as it was written. This one has no barriers and no copies either.
"""

from collections.abc import Sequence
from typing import Any

from jaxmem._graph.program import Joined
from jaxmem._planner.plans import GraphPlan
from jaxmem._rewrite import fills
from jaxmem._rewrite.replay import Scope
from jaxmem._rewrite.stages import Setting


def applies(plan: GraphPlan) -> bool:
    """Not if a loop that ends in its forward half has copies, which one run alone may make."""
    graph, saving = plan.schedule.graph, _saving(plan)
    assert graph.turn is not None
    ending = (inner for at, inner in plan.inner.items() if at < graph.turn and at not in saving)
    return bool(graph.tiling) and not any(inner.host_bytes for inner in ending)


def forward(
    joined: Joined, plan: GraphPlan, setting: Setting, zero: Any, *inputs: Any
) -> Sequence[Any]:
    """`zero` is as for `stacks.room`."""
    graph, saving = plan.schedule.graph, _saving(plan)
    scope = Scope(zip(joined.body.inputs, inputs, strict=True))
    if zero is not None:
        scope[fills.ZERO] = zero
    for at, op in enumerate(graph.ops[: graph.turn]):
        for node in op.source.nodes:
            if inner := plan.inner.get(at):
                read = [graph.values[value] for value in op.inputs]
                operands = Scope(zip(read, scope.read(read), strict=True))
                results = setting.run_inner(node, inner, operands, setting, at not in saving)
            else:
                results = setting.run(node, scope)
            scope.update(zip(node.outputs, results, strict=True))
    return scope.read(joined.turn.inputs)


def _saving(plan: GraphPlan) -> set[int]:
    """The forward ops of the pairs inside that save for its own backward half."""
    graph = plan.schedule.graph
    assert graph.turn is not None
    return {pair.forward for pair in graph.pairs if pair.backward > graph.turn}
