"""Does for the gradients of lookups what XLA would do if no barriers stood in its way."""

import collections
import dataclasses

import jax
import numpy as np

from jaxmem._graph import primitives, splits
from jaxmem._graph.program import Node, Program, Value, readers_of

_Phases = dict[Node, int]
"""In the order of the nodes."""


def simplify(program: Program, phase: _Phases) -> tuple[Program, _Phases]:
    """Returns copies. The same values are there, but a value's `node` may not be."""
    phase = _with_late_slices(_folded({node: phase[node] for node in program.nodes}, program))
    return Program(program.inputs, list(phase), program.outputs), phase


def _folded(phase: _Phases, program: Program) -> _Phases:
    """Turns `x + scatter_add(zeros, ...)` into `scatter_add(x, ...)`.

    For the logit of a label, the zeros would be one more array of all the logits.
    """
    uses = program.uses()
    standing = {node: node for node in phase}
    for node in phase:
        for term, other in (node.inputs[::-1], node.inputs) if node.name == "add_any" else ():
            scatter = term.node
            is_own = scatter and uses[term] == 1 and phase[scatter] == phase[node]
            if scatter and is_own and _can_start_from(scatter, other):
                del standing[scatter]
                inputs = [other, *scatter.inputs[1:]]
                standing[node] = dataclasses.replace(scatter, inputs=inputs, outputs=node.outputs)
                break
    return {new: phase[old] for old, new in standing.items()}


def _can_start_from(scatter: Node, other: Value) -> bool:
    if scatter.name != "scatter-add":
        return False
    operand, _, updates = scatter.inputs
    fill = primitives.base(operand)
    is_literal = fill.constant is not None and not isinstance(fill.constant, jax.Array)
    is_zero = is_literal and not fill.shape and not np.any(fill.constant)
    # The updates wait for `other` in place of the result.
    return is_zero and operand.aval == other.aval and updates.nbytes < operand.nbytes


def _with_late_slices(phase: _Phases) -> _Phases:
    """Where lookups were concatenated, each scatter cuts out its own part of the gradient.

    One split for all would hold that gradient twice.
    """
    readers = readers_of(phase)
    before: dict[Node, list[Node]] = collections.defaultdict(list)
    gone = set()
    for node in phase:
        if splits.can_be_sliced(node) and not any(node.inputs[0].aval.sharding.spec):
            found = [readers[part] for part in node.outputs]
            scatters = [own[0] for own in found if len(own) == 1 and primitives.is_scatter(own[0])]
            if len(scatters) == len(found) and all(phase[s] == phase[node] for s in scatters):
                gone.add(node)
                for scatter, part in zip(scatters, splits.slices(node), strict=True):
                    before[scatter].append(part)
    return {new: phase[old] for old in phase if old not in gone for new in (*before[old], old)}
