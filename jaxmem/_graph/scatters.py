"""Turns `x + scatter_add(zeros, ...)` into `scatter_add(x, ...)`.

That is how the gradient of a lookup joins another: a label's logit, or a tied embedding's row. XLA
folds it so too, but not across a barrier. The zeros would then be one more array of all the logits.
"""

import collections
import dataclasses

import jax
import numpy as np

from jaxmem._graph import primitives
from jaxmem._graph.program import Node, Program, Value


def fold(program: Program, phase: dict[Node, int]) -> tuple[Program, dict[Node, int]]:
    """A copy of both, in which each such scatter stands in the place of its sum."""
    reads = collections.Counter(value for node in program.nodes for value in node.inputs)
    reads.update(program.outputs)
    standing = {node: node for node in program.nodes}
    for node in program.nodes:
        for term, other in (node.inputs[::-1], node.inputs) if node.name == "add_any" else ():
            scatter = term.node
            is_own = scatter and reads[term] == 1 and phase[scatter] == phase[node]
            if scatter and is_own and _can_start_from(scatter, other):
                del standing[scatter]
                inputs = [other, *scatter.inputs[1:]]
                standing[node] = dataclasses.replace(scatter, inputs=inputs, outputs=node.outputs)
                break
    folded = Program(program.inputs, list(standing.values()), program.outputs)
    return folded, {new: phase[old] for old, new in standing.items()}


def _can_start_from(scatter: Node, other: Value) -> bool:
    if scatter.name != "scatter-add":
        return False
    operand, _, updates = scatter.inputs
    fill = primitives.base(operand)
    is_literal = fill.constant is not None and not isinstance(fill.constant, jax.Array)
    is_zero = is_literal and not fill.shape and not np.any(fill.constant)
    # The updates wait for `other` in place of the result.
    return is_zero and operand.aval == other.aval and updates.nbytes < operand.nbytes
