"""Finds the constants that a stage has to take through its barrier.

A constant that fills a whole array depends on nothing. So XLA would make that array at the very
start of the step, and one array would serve every layer until the end.
"""

import math
from collections.abc import Iterable, Sequence

import jax
import numpy as np

from jaxmem._graph import primitives, purity
from jaxmem._graph.bodies import Role, roles
from jaxmem._graph.folding import Tiled
from jaxmem._graph.program import Node, Value
from jaxmem._planner import editions
from jaxmem._planner.graph import Graph, Kind, Step
from jaxmem._rewrite import sigmoids

ZERO = Value(jax.core.ShapedArray((), bool), constant=np.False_)
"""What a scan's stacks are filled with."""

_LARGE = 1024
# With a known operand, others such as `pow` become much cheaper.
_ARITHMETIC = frozenset({"add", "sub", "mul", "div", "max", "min", "select_n"})


def by_step(graph: Graph, stage: Sequence[Step]) -> list[list[Value]]:
    kernels = [graph.ops[step.op].source.nodes for step in stage]
    extent = math.prod if graph.edition >= editions.RESHAPED_FILLS else tuple
    knows_pools = graph.edition >= editions.POOLED_FILLS
    # A CPU's reduction takes in the work on its operand's shape. Of a broadcast that is read
    # elsewhere too, it takes the full array.
    reduced = {
        extent(node.inputs[0].shape)
        for nodes in (kernels if graph.on_cpu else ())
        for node in nodes
        if primitives.kind(node) == Kind.REDUCE or (knows_pools and node.name in primitives.POOLS)
        if node.inputs[0].nbytes >= _LARGE
    }

    def taken_in(node: Node) -> list[Value]:
        if node.name in _ARITHMETIC and extent(node.outputs[0].shape) in reduced:
            return _scalars(node.inputs)
        if knows_pools and sigmoids.applies(node) and extent(node.outputs[0].shape) in reduced:
            return sigmoids.ones(node)
        return []

    found = [[value for node in nodes for value in taken_in(node)] for nodes in kernels]
    last = kernels[-1][0]
    found[-1] += _laid_out(last)
    if isinstance(last, Tiled):
        found[-1].append(ZERO)
    if graph.on_cpu and last.name == "scan":
        is_recent = graph.edition >= editions.LONE_STACKS
        if last.joint or (is_recent and _stacks_much(last)):
            found[-1].append(ZERO)
    return found


def _stacks_much(node: Node) -> bool:
    """Whether a scan in no pair has large stacks, and can be traced again as it is."""
    if not node.bodies or purity.has_effect(node.eqn) or node.eqn.params["unroll"] != 1:
        return False
    given = zip(node.outputs, roles(node.eqn)[1], strict=True)
    return any(role == Role.SLICE and value.nbytes >= _LARGE for value, role in given)


def _laid_out(node: Node) -> list[Value]:
    """The constants whose broadcasts a scatter or a loop needs in memory."""
    if not (node.bodies or node.joint or primitives.is_scatter(node)):
        return []
    operands = node.inputs[:1] if primitives.is_scatter(node) else node.inputs
    return _scalars(value for value in operands if value.nbytes >= _LARGE)


def _scalars(values: Iterable[Value]) -> list[Value]:
    bases = map(primitives.base, values)
    return [base for base in bases if base.constant is not None and not base.shape]
