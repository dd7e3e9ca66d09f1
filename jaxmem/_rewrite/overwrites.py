"""Finds the results of matmuls that have to stay out of barriers to be written over.

Where barriers last until buffers are assigned, XLA writes over nothing that has passed one. An
activation function's gradient would then take a third array beside its two operands.
"""

from collections.abc import Iterator
from itertools import pairwise

from jaxmem._planner.graph import Kind
from jaxmem._planner.plans import GraphPlan


def of_matmuls(plan: GraphPlan) -> Iterator[int]:
    """Those that only elementwise ops of the next stage read, which keeps the two in order."""
    schedule, graph = plan.schedule, plan.schedule.graph
    stay = {*graph.outputs, *graph.intact, *(copy.buffer for copy in plan.offload.copies)}
    for at, (stage, following) in enumerate(pairwise(schedule.stages)):
        matmul = stage[-1]
        if not graph.ops[matmul.op].flops or len(matmul.outputs) > 1:  # Tiles give several.
            continue
        (result,) = matmul.outputs
        readers = [step for step in following if result in step.inputs]
        if (
            stay.isdisjoint((result, schedule.origin[result]))
            and plan.timeline.spans.get(result) == (at, at + 1)
            and all(graph.ops[s.op].kind <= Kind.DEAR and s.phase == matmul.phase for s in readers)
        ):
            yield result
