"""Finds the matmuls of a section that XLA must not merge.

On a GPU, XLA runs matmuls that share an operand as one, and their results are slices of one array.
A slice that passes a barrier has to be copied out, and stands in memory twice meanwhile.
"""

from collections import Counter
from collections.abc import Container, Hashable, Sequence

from jaxmem._planner import editions
from jaxmem._planner.graph import Step
from jaxmem._planner.plans import GraphPlan


def unmerged(plan: GraphPlan, section: Sequence[Step], leaving: Container[int]) -> set[Step]:
    """Those for which that copy would take longer than reading the shared operand once more."""
    schedule = plan.schedule
    if not plan.is_joined or schedule.graph.edition < editions.SIBLINGS:
        return set()
    forms: dict[Step, Hashable] = {}
    for step in section:
        node = schedule.graph.ops[step.op].source.nodes[0]
        if node.name == "dot_general":
            forms[step] = node.eqn.params["dimension_numbers"]
    sharers = Counter((buffer, form) for step, form in forms.items() for buffer in step.inputs)
    return {
        step
        for step, form in forms.items()
        for buffer in step.inputs
        if step.outputs[0] in leaving
        and sharers[buffer, form] > 1
        and 2 * schedule.size(step.outputs[0]) > schedule.size(buffer)
    }
