"""Ops that no pairing covers, since several others read what one saves. Scans can be unrolled."""

import collections
from collections.abc import Iterable

from jax.extend import core

from jaxmem import _compat
from jaxmem._graph import pairs, purity
from jaxmem._graph.bodies import jaxprs
from jaxmem._graph.program import Node, Value, readers_of

_MOST_UNROLLED = 20_000  # Equations.
_MUCH_SHARED = 0.25  # Of the bytes that are saved. Less is not worth the longer compile.
_NEARLY_ALL = 0.75  # The next recurrent layer reads outputs, which can be half of them.


def is_a_short_second_derivative(scans: list[Node]) -> bool:
    """It has four scans, each of which reads stacks from several others."""
    bodies = [(node.eqn.params["length"], jaxprs(node)) for node in scans]
    if not all(body for _, body in bodies):
        return False
    # Less than `_unrolled_size`, but stored plans go by this count.
    size = sum(length * len(_compat.open_jaxpr(body[0])[0].eqns) for length, body in bodies)
    deeper = ((node, value.node) for node in scans for value in node.inputs if node.level > 1)
    return size <= _MOST_UNROLLED and any(
        source.level == 1 and not source.redone and pairs.links(source, node)
        for node, source in deeper
        if source and source in scans
    )


def sharing(nodes: list[Node]) -> list[str]:
    """The kinds of op that save for several passes, as when a pullback is called twice.

    A pair could drop none of that.
    """
    return [kind for kind in pairs.KINDS if _share_saved([n for n in nodes if n.name == kind])]


def _share_saved(nodes: list[Node]) -> bool:
    """Whether much of what they save is read by two gradients, or by one and a linearization."""
    saved: dict[Node, set[Value]] = collections.defaultdict(set)
    partners = {node: pairs.partner(node, in_any_pass=False) for node in nodes if jaxprs(node)}
    for node, forward in partners.items():
        if forward:
            saved[forward].update(node.operands[at] for at in pairs.links(forward, node))
    shared, readers = 0, readers_of(nodes)
    for forward, values in saved.items():
        passes = {
            node
            for node in {node for value in values for node in readers[value]}
            if _nbytes(values.intersection(node.inputs)) > _NEARLY_ALL * _nbytes(values)
            # A cell may save its outputs alone, which the next layer reads as well.
            if partners.get(node) is forward or (node.level == forward.level and len(values) > 1)
        }
        shared += _nbytes(values) if len(passes) > 1 else 0
    return shared > _MUCH_SHARED * sum(map(_nbytes, saved.values()))


def can_unroll(scans: list[Node]) -> bool:
    """With the scans inside them."""
    eqns = [node.eqn for node in scans]
    return (
        all(jaxprs(node) and not purity.has_effect(node.eqn) for node in scans)
        and all(e.params["length"] for e in _compat.all_equations(eqns) if _is_scan(e))
        and _unrolled_size(eqns) <= _MOST_UNROLLED
    )


def _nbytes(values: Iterable[Value]) -> int:
    return sum(value.nbytes for value in values)


def _is_scan(eqn: core.JaxprEqn) -> bool:
    return eqn.primitive.name == "scan"


def _unrolled_size(eqns: Iterable[core.JaxprEqn]) -> int:
    total = 0
    for eqn in eqns:
        inside = sum(_unrolled_size(body.eqns) for body in core.jaxprs_in_params(eqn.params))
        total += max(inside, 1) * (eqn.params["length"] if _is_scan(eqn) else 1)
    return total
