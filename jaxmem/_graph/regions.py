"""Finds where batched matmuls widen a program and narrow it again, as around attention's scores.

A **region** is all the ops on those wide arrays, in all passes.
"""

import dataclasses
from collections.abc import Iterator

from jaxmem._graph import axes, comparisons, primitives
from jaxmem._graph.program import Node, Program, Value, readers_of
from jaxmem._planner.graph import Kind

_WIDE = 2  # Times the elements of both of a matmul's operands.
MOST_NODES = 400
_REACH = 8  # How many ops it may take to make a mask.


@dataclasses.dataclass(frozen=True)
class Region:
    seed: Node
    """Its first matmul."""
    own: set[Node]
    """The matmuls that widen, and all that follows from them up to those that narrow."""
    borrowed: set[Node]
    """The views and masks that it reads, which it can make for itself."""
    on_logits: bool = False
    """Whether `logits.py` found it."""

    def is_wide(self, value: Value) -> bool:
        return value.is_array and _WIDE * value.aval.size > self.seed.outputs[0].aval.size


class Wiring:
    """Who makes and who reads each of a program's values. Their own `node` may be another's."""

    def __init__(self, program: Program) -> None:
        self.position = {node: at for at, node in enumerate(program.nodes)}
        self.maker = {value: node for node in program.nodes for value in node.outputs}
        self.readers = readers_of(program.nodes)


def find(program: Program, least_bytes: int) -> Iterator[Region]:
    """Those whose first matmul gives at least so many bytes."""
    seeds = [
        node
        for node in program.nodes
        if widens(node) and is_batched(node) and node.outputs[0].nbytes >= least_bytes
    ]
    if not seeds:
        return
    wiring, seen = Wiring(program), set[Node]()
    for seed in (seed for seed in seeds if seed not in seen):
        region = Region(seed, set(), set())
        near = _around_the_seed(region, wiring)
        seen.update(near)
        if len(near) > MOST_NODES:
            continue
        # Narrow ops are in it where they lead to a wide array again, as a softmax's do.
        for node in sorted(near, key=wiring.position.__getitem__, reverse=True):
            leads_on = any(not region.own.isdisjoint(wiring.readers[v]) for v in node.outputs)
            if leads_on or any(map(region.is_wide, (*node.inputs, *node.outputs))):
                region.own.add(node)
        if all(may_run_twice(node, region) for node in region.own):
            borrow(region, wiring)
            yield region


def borrow(region: Region, wiring: Wiring) -> None:
    for value in (value for node in region.own for value in node.inputs):
        region.borrowed.update(_remaking(value, region, wiring, _REACH) or ())


def widens(node: Node) -> bool:
    if node.name != "dot_general":
        return False
    return node.outputs[0].aval.size >= _WIDE * sum(value.aval.size for value in node.inputs)


def is_batched(matmul: Node) -> bool:
    return bool(matmul.eqn.params["dimension_numbers"][1][0])


def may_run_twice(node: Node, region: Region) -> bool:
    """A tie may be with what the first run gave to others."""
    is_known = axes.is_known(node, on_logits=region.on_logits)
    return is_known and primitives.is_repeatable(node) and not comparisons.may_tie(node)


def _around_the_seed(region: Region, wiring: Wiring) -> set[Node]:
    """It stops soon after `MOST_NODES`."""
    found, waiting = {region.seed}, [region.seed]
    for node in waiting:
        if len(found) > MOST_NODES:
            break
        near = [maker for value in node.inputs for maker in widening(value, region, wiring)]
        for value in node.outputs if axes.is_known(node, on_logits=False) else ():
            if region.is_wide(value):
                near += wiring.readers[value]
            elif node.name != "dot_general":
                near += (n for n in wiring.readers[value] if primitives.kind(n) < Kind.HEAVY)
        waiting += (new := [other for other in dict.fromkeys(near) if other not in found])
        found.update(new)
    return found


def widening(value: Value, region: Region, wiring: Wiring) -> Iterator[Node]:
    """The matmuls from which light ops on wide arrays lead to `value`."""
    seen, waiting = {value}, [value]
    for later in waiting:
        node = wiring.maker.get(later) if region.is_wide(later) else None
        if node and widens(node) and is_batched(node) != region.on_logits:
            yield node
        elif node and primitives.kind(node) < Kind.HEAVY and len(seen) < MOST_NODES:
            waiting += (new := [operand for operand in node.inputs if operand not in seen])
            seen.update(new)


def _remaking(value: Value, region: Region, wiring: Wiring, reach: int) -> list[Node] | None:
    """The nodes that make `value` of narrow arrays with next to no work.

    None if it is wide and there are none, as for dropout's mask.
    """
    node, is_wide = wiring.maker.get(value), region.is_wide(value)
    if node in region.own:
        return []
    if node and reach and primitives.kind(node) <= Kind.DEAR and may_run_twice(node, region):
        is_view = node.name in primitives.VIEWS
        # A narrow reshape is free where it stands, and might hide the axis.
        if is_wide or (is_view and node.name != "reshape"):
            sources = [_remaking(operand, region, wiring, reach - 1) for operand in node.inputs]
            if is_view or None not in sources:
                return [node, *(earlier for nodes in sources for earlier in nodes or ())]
    return None if is_wide else []
