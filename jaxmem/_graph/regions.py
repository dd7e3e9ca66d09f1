"""A **region** is all the ops, in all passes, on the wide arrays that a matmul leads to.

`scores.py` and `logits.py` find them.
"""

import dataclasses
from collections.abc import Iterator

from jaxmem._graph import axes, comparisons, noise, primitives
from jaxmem._graph.program import Node, Program, Value, readers_of
from jaxmem._planner.graph import Kind

_WIDE = 2  # Times the elements of both of a matmul's operands.
_WIDE_UNBATCHED = 8  # That leaves out the usual hidden layer, whose tiles would gain little.
MOST_NODES = 400


@dataclasses.dataclass(frozen=True)
class Region:
    seed: Node
    """Its first matmul."""
    own: set[Node]
    """The matmuls that widen, and all that follows from them up to those that narrow."""
    borrowed: set[Node]
    """The views and masks that it reads, which it can make for itself."""
    splits_sums: bool
    """Whether its ops may reduce the axis that is cut."""
    on_logits: bool = False
    """Whether `logits.py` found it."""
    may_draw: bool = False
    """Whether it may borrow what makes dropout's mask."""

    @property
    def has_draws(self) -> bool:
        return any(map(noise.is_bits, self.borrowed))

    def is_wide(self, value: Value) -> bool:
        return value.is_array and _WIDE * value.aval.size > self.seed.outputs[0].aval.size


class Wiring:
    """Who makes and who reads each of a program's values. Their own `node` may be another's."""

    def __init__(self, program: Program) -> None:
        self.position = {node: at for at, node in enumerate(program.nodes)}
        self.maker = {value: node for node in program.nodes for value in node.outputs}
        self.readers = readers_of(program.nodes)


def widens(node: Node, times: int = _WIDE) -> bool:
    if node.name != "dot_general":
        return False
    return node.outputs[0].aval.size >= times * sum(value.aval.size for value in node.inputs)


def is_batched(matmul: Node) -> bool:
    return bool(matmul.eqn.params["dimension_numbers"][1][0])


def narrows_at_once(node: Node, region: Region) -> bool:
    """Whether it is a forward matmul, with no batch axes, of a wide array and a narrow one."""
    is_plain = node.name == "dot_general" and not node.level and not is_batched(node)
    return is_plain and sum(map(region.is_wide, node.inputs)) == 1


def makes_scores(node: Node, *, splits_sums: bool) -> bool:
    return widens(node) and (is_batched(node) or (splits_sums and widens(node, _WIDE_UNBATCHED)))


def may_run_twice(node: Node, region: Region) -> bool:
    """A tie may be with what the first run gave to others."""
    if region.may_draw and noise.is_part_of_a_draw(node):
        return True
    is_known = axes.is_known(node, splits_sums=region.splits_sums)
    return is_known and primitives.is_repeatable(node) and not comparisons.may_tie(node)


def widening(value: Value, region: Region, wiring: Wiring) -> Iterator[Node]:
    """The matmuls from which light ops on wide arrays lead to `value`."""
    seen, waiting = {value}, [value]
    for later in waiting:
        node = wiring.maker.get(later) if region.is_wide(later) else None
        if node and _widens_for(node, region):
            yield node
        elif node and primitives.kind(node) < Kind.HEAVY and len(seen) < MOST_NODES:
            waiting += (new := [operand for operand in node.inputs if operand not in seen])
            seen.update(new)


def _widens_for(node: Node, region: Region) -> bool:
    if region.on_logits:
        return widens(node) and not is_batched(node)
    return makes_scores(node, splits_sums=region.splits_sums)
