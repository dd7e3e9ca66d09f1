"""A **region** is all the ops, in all passes, on the wide arrays that a matmul leads to.

`scores.py` and `logits.py` find them.
"""

import dataclasses
from collections.abc import Iterator

from jaxmem._graph import axes, comparisons, noise, primitives
from jaxmem._graph.program import Node, Program, Value, readers_of
from jaxmem._planner import editions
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
    edition: int
    on_logits: bool = False
    """Whether `logits.py` found it."""
    may_draw: bool = False
    """Whether it may borrow what makes dropout's mask."""
    is_broad: bool = False
    """Whether an array counts as wide from `least_widened` on, as a bias for each head does."""

    @property
    def splits_sums(self) -> bool:
        """Whether its ops may reduce the axis that is cut."""
        return self.edition >= editions.QUERIES

    @property
    def has_draws(self) -> bool:
        return any(map(noise.is_bits, self.borrowed))

    def is_wide(self, value: Value) -> bool:
        size = value.aval.size if value.is_array else 0
        is_like_the_seed = _WIDE * size > self.seed.outputs[0].aval.size
        return is_like_the_seed or (self.is_broad and size >= least_widened(self.seed))


class Wiring:
    """Who makes and who reads each of a program's values. Their own `node` may be another's."""

    def __init__(self, program: Program) -> None:
        self.position = {node: at for at, node in enumerate(program.nodes)}
        self.maker = {value: node for node in program.nodes for value in node.outputs}
        self.readers = readers_of(program.nodes)


def least_widened(matmul: Node, times: int = _WIDE) -> int:
    """In elements."""
    return times * sum(value.aval.size for value in matmul.inputs)


def widens(node: Node, times: int = _WIDE) -> bool:
    return node.name == "dot_general" and node.outputs[0].aval.size >= least_widened(node, times)


def is_batched(matmul: Node) -> bool:
    return bool(matmul.eqn.params["dimension_numbers"][1][0])


def narrows_at_once(node: Node, region: Region) -> bool:
    """Whether it is a forward matmul, with no batch axes, of a wide array and a narrow one."""
    is_plain = node.name == "dot_general" and not node.level and not is_batched(node)
    return is_plain and sum(map(region.is_wide, node.inputs)) == 1


def makes_scores(node: Node, edition: int) -> bool:
    is_hidden_layer = edition >= editions.QUERIES and widens(node, _WIDE_UNBATCHED)
    return is_hidden_layer or (widens(node) and is_batched(node))


def may_run_twice(node: Node, region: Region) -> bool:
    """A tie is sound only if the op that makes it again also makes both of its sides."""
    is_tie = region.edition >= editions.TILED_TIES and comparisons.may_tie(node)
    return is_tie or may_be_borrowed(node, region)


def may_be_borrowed(node: Node, region: Region) -> bool:
    """A tie may be with what the first run gave to others."""
    if region.may_draw and noise.is_part_of_a_draw(node):
        return True
    is_known = axes.is_known(node, region.edition)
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
    return makes_scores(node, region.edition)
