"""Moves attention's masks into the scans over layers that read them.

Made outside, by the user or by JAX, a mask has an element for each query and key, and waits through
the whole step. Inside, it melts into its reader, or is made a tile at a time.
"""

from typing import Any

import jax
import numpy as np
from jax.extend import core

from jaxmem import _compat
from jaxmem._graph import comparisons, primitives
from jaxmem._graph.program import Node, Value
from jaxmem._planner.graph import Kind

_LARGE = 2**20  # Elements.
_SMALLER = 16  # Times, that what a mask is made of has to be.
_MOST_NODES = 48


def may_apply(jaxpr: Any) -> bool:
    eqns = _compat.all_equations(_compat.open_jaxpr(jaxpr)[0].eqns)
    return any(eqn.primitive.name == "scan" and _candidates(eqn) for eqn in eqns)


def sink(scan: core.JaxprEqn, inputs: list[Value]) -> tuple[core.JaxprEqn, list[Value]]:
    """The equation and its operands, with each such mask replaced by its source."""
    found = {at: recipe for at in _candidates(scan) if (recipe := _recipe(inputs[at]))}
    if not found:
        return scan, inputs
    body, consts = _compat.open_jaxpr(scan.params["jaxpr"])
    inputs, outer, inner, added = list(inputs), list(scan.invars), list(body.invars), []
    for at, (source, nodes) in found.items():
        atoms: dict[Value, Any] = {source: core.Var(source.aval), inputs[at]: inner[at]}
        for node in nodes:
            operands = [atoms.get(v) or core.Literal(v.constant, v.aval) for v in node.inputs]
            results = [atoms.setdefault(v, core.Var(v.aval)) for v in node.outputs]
            added.append(node.eqn.replace(invars=operands, outvars=results))
        inputs[at], outer[at], inner[at] = source, core.Var(source.aval), atoms[source]
    body = body.replace(invars=inner, eqns=[*added, *body.eqns])
    params = {**scan.params, "jaxpr": core.ClosedJaxpr(body, list(consts))}
    return scan.replace(invars=outer, params=params), inputs


def _candidates(scan: core.JaxprEqn) -> list[int]:
    """The large constants, if each iteration has a batched matmul that is at least as large.

    To make one again then costs little, as it might not for the weights of a recurrent cell.
    """
    sizes = [_size(var) for var in scan.invars[: _compat.scan_counts(scan)[0]]]
    if max(sizes, default=0) < _LARGE:
        return []
    eqns = _compat.all_equations(_compat.open_jaxpr(scan.params["jaxpr"])[0].eqns)
    widest = max(map(_batched_size, eqns), default=0)
    return [at for at, size in enumerate(sizes) if _LARGE <= size <= widest]


def _batched_size(eqn: core.JaxprEqn) -> int:
    is_batched = eqn.primitive.name == "dot_general" and eqn.params["dimension_numbers"][1][0]
    return _size(eqn.outvars[0]) if is_batched else 0


def _size(atom: Any) -> int:
    return atom.aval.size if isinstance(atom.aval, jax.core.ShapedArray) else 0


def _recipe(mask: Value) -> tuple[Value, list[Node]] | None:
    """One small array, which takes the mask's place as an operand, and the nodes in their order."""
    nodes: set[Node] = set()
    while len(nodes) <= _MOST_NODES:
        sources, ordered = _walk(mask, nodes)
        large = [value for value in sources if _SMALLER * value.aval.size > mask.aval.size]
        if not large and len(sources) <= 1:
            unused = Value(jax.core.ShapedArray((), np.dtype(bool)), constant=np.False_)
            return next(iter(sources), unused), ordered
        makers = [value.node for value in large or sources if value.node and can_move(value.node)]
        if not makers:
            break
        # A source of another source waits, since the two may end as one.
        nodes.add(max(makers, key=_depth))
    return None


def _walk(mask: Value, nodes: set[Node]) -> tuple[list[Value], list[Node]]:
    """What those nodes need to make the mask, but for scalar constants, and their order."""
    sources: dict[Value, None] = {}
    ordered: dict[Node, None] = {}

    def visit(value: Value) -> None:
        if value.node is None or value.node not in nodes:
            if value.constant is None or value.aval.shape:
                sources[value] = None
        elif value.node not in ordered:
            for operand in value.node.inputs:
                visit(operand)
            ordered[value.node] = None

    visit(mask)
    return list(sources), list(ordered)


def _depth(node: Node) -> int:
    """Of the ops that could move with it, as far as that can matter."""
    depth, level = 0, {node}
    while level and depth < _MOST_NODES:
        makers = {value.node for later in level for value in later.inputs}
        depth, level = depth + 1, {maker for maker in makers if maker and can_move(maker)}
    return depth


def can_move(node: Node) -> bool:
    """A CPU would take long over an `exp` or a `pow` of each element in each layer."""
    if node.level or len(node.outputs) != 1 or node.outputs[0].names:
        return False
    dearest = Kind.CHEAP if node.outputs[0].aval.size >= _LARGE else Kind.DEAR
    is_light = primitives.kind(node) <= dearest
    return is_light and primitives.is_repeatable(node) and not comparisons.may_tie(node)
