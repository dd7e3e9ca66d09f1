"""Which of a program's ops may run twice, and which have to run together."""

import collections
import dataclasses
import functools
from collections.abc import Mapping, Set

from jaxmem._graph import comparisons, primitives, roundings
from jaxmem._graph.kernels import Kernel, Kernels
from jaxmem._graph.program import Node, Program, Value
from jaxmem._planner import editions
from jaxmem._planner.graph import Kind

_EXACT = primitives.names("abs max min neg")


@dataclasses.dataclass(frozen=True)
class Reruns:
    chains: list[list[Value]]
    """See `comparisons.chains`."""
    once: set[Value]
    """The results of ops that could run twice, were they not making or following a choice here."""
    followers: dict[Node, list[Node]]
    """See `roundings.followers`."""
    edition: int

    @classmethod
    def of(cls, program: Program, phase: Mapping[Node, int], edition: int) -> "Reruns":
        """What keeps a gradient right holds in every edition."""
        searches = roundings.searches(program)
        plain = {node for node in program.nodes if primitives.is_rounding(node)}
        free = searches | plain if edition >= editions.ROUNDINGS else searches
        followers = roundings.followers(free, program, phase)
        once = {value for node in searches - followers.keys() for value in node.outputs}
        once |= comparisons.thresholds(program) | roundings.remainders(program)
        return cls(list(comparisons.chains(program)), once, followers, edition)

    @functools.cached_property
    def exact(self) -> set[Value]:
        """The values whose last bit counts, so that no other value can stand in for them."""
        return {value for chain in self.chains for value in chain} | self.once

    def allows(self, kernel: Kernel) -> bool:
        node = kernel.nodes[0]
        is_safe = node in self.followers or primitives.is_repeatable(node)
        return is_safe and self.once.isdisjoint(kernel.outputs)

    def brings(self, op_of: Mapping[Node, int]) -> dict[int, list[int]]:
        """By op, its `Op.brings`."""
        found = self._compared(op_of)
        for rounding, nodes in self.followers.items():
            at = op_of[rounding]
            found[at] += [op_of[node] for node in nodes if op_of.get(node, at) != at]
        return found

    def tied(self, kernels: Kernels, op_of: Mapping[Node, int], settled: Set[int]) -> set[int]:
        """See `Op.is_tied`. A rounding's followers and the steps of a `clip` may be made again,
        unless their ops are among the `settled`.
        """
        compared = {
            op for at, later in self._compared(op_of).items() if later for op in (at, *later)
        }
        if self.edition >= editions.CLIPS:
            compared -= _always_the_same(kernels, compared) - settled
        followers = {op_of[n] for nodes in self.followers.values() for n in nodes if n in op_of}
        roundings = (op_of[rounding] for rounding in self.followers)
        return compared.union(roundings, settled & followers)

    def _compared(self, op_of: Mapping[Node, int]) -> dict[int, list[int]]:
        maker = {value: at for node, at in op_of.items() for value in node.outputs}
        found: dict[int, list[int]] = collections.defaultdict(list)
        for first, *derived in self.chains:
            if first in maker:
                found[maker[first]] += [maker[value] for value in derived if value in maker]
        return found


def _always_the_same(kernels: Kernels, compared: Set[int]) -> set[int]:
    """Those of the compared ops that round nothing, and read nothing that could be remade with
    other bits. So the steps of a `clip` need not wait beside its operand.
    """
    if not compared:
        return set()
    unsteady = {
        value
        for at, kernel in enumerate(kernels.kernels)
        if at not in compared and all(primitives.kind(node) <= Kind.DEAR for node in kernel.nodes)
        for value in kernel.outputs
    }
    return {
        at
        for at in compared
        if all(node.name in _EXACT for node in kernels.kernels[at].nodes)
        and unsteady.isdisjoint(kernels.inputs(kernels.kernels[at]))
    }
