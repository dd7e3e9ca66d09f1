"""Groups a program's nodes roughly as XLA will fuse them, which leaves the planner fewer ops."""

import collections
import dataclasses
from collections.abc import Iterable, Mapping, Set

from jaxmem._graph import primitives
from jaxmem._graph.program import Node, Program, Value
from jaxmem._planner.graph import Kind


@dataclasses.dataclass(eq=False)
class Kernel:
    """Nodes that run together. Only the results of the last one are seen outside."""

    nodes: list[Node]

    @property
    def outputs(self) -> list[Value]:
        return self.nodes[-1].outputs


class Kernels:
    """A program's kernels, in order. A view is in none: whoever reads it makes it anew."""

    def __init__(
        self, program: Program, group: Mapping[Node, object], solid: Set[Value], *, cancels: bool
    ) -> None:
        """Only nodes of one `group` are merged, and a `solid` value is always a kernel's result.

        With `cancels`, a matmul takes a transpose of its transpose too, as in the gradient of
        `x @ w.T`. A barrier between the two would cost a copy of that gradient.
        """
        direct = collections.Counter(value for node in program.nodes for value in node.inputs)
        self._bases: dict[Value, tuple[Value, ...]] = {}
        nodes: list[Node] = []
        epilogues: dict[Node, list[Node]] = {}
        for node in program.nodes:
            is_alone = node.name == "transpose" and direct[node.inputs[0]] == 1
            source = node.inputs[0].node if is_alone and node.inputs[0] not in solid else None
            # XLA folds such a transpose into the matmul, unless a barrier comes between them.
            # An outer product has been replaced, and is in no group.
            if source and source.name == "dot_general" and source in group:
                epilogues[source] = [node]
            elif (
                cancels
                and source
                and _undoes(node, source)
                and (matmul := source.inputs[0].node) in epilogues
                and group[source] == group[node]
            ):
                epilogues[matmul].append(node)
            elif node.name in primitives.VIEWS and solid.isdisjoint(node.outputs):
                self._bases[node.outputs[0]] = self.bases(node.inputs)
            else:
                nodes.append(node)

        readers: dict[Value, set[Kernel]] = collections.defaultdict(set)
        stretch: dict[Kernel, int] = {}  # How many heavy nodes come after it.
        self.kernels: list[Kernel] = []
        heavy = 0
        for node in reversed(nodes):
            heavy += primitives.kind(node) == Kind.HEAVY
            kernel = self._absorber(node, readers, solid)
            if kernel and stretch[kernel] == heavy and group[kernel.nodes[-1]] == group[node]:
                kernel.nodes.insert(0, node)
            else:
                kernel = Kernel([node, *epilogues.get(node, ())])
                stretch[kernel] = heavy
                self.kernels.append(kernel)
            for value in self.bases(node.inputs):
                readers[value].add(kernel)
        self.kernels.reverse()

    def bases(self, values: Iterable[Value]) -> tuple[Value, ...]:
        """The values in memory that `values` are views of."""
        found = (base for v in values if v.constant is None for base in self._bases.get(v, (v,)))
        return tuple(dict.fromkeys(found))

    def inputs(self, kernel: Kernel) -> tuple[Value, ...]:
        own = {value for node in kernel.nodes for value in node.outputs}
        read = self.bases(value for node in kernel.nodes for value in node.inputs)
        return tuple(value for value in read if value not in own)

    def is_view(self, value: Value) -> bool:
        return value in self._bases

    @staticmethod
    def _absorber(
        node: Node, readers: Mapping[Value, set[Kernel]], solid: Set[Value]
    ) -> Kernel | None:
        """The kernel that alone reads `node`'s result, if that is never the better one to save."""
        if primitives.kind(node) > Kind.DEAR or len(node.outputs) != 1:
            return None
        result = node.outputs[0]
        if result in solid or len(readers[result]) != 1:
            return None
        (kernel,) = readers[result]
        if primitives.kind(kernel.nodes[0]) == Kind.HEAVY:
            return None
        smaller = result.nbytes < sum(value.nbytes for value in kernel.outputs)
        both = primitives.is_repeatable(node) and primitives.is_repeatable(kernel.nodes[-1])
        return kernel if both and not smaller else None


def _undoes(transpose: Node, earlier: Node) -> bool:
    if earlier.name != "transpose":
        return False
    first, second = earlier.eqn.params["permutation"], transpose.eqn.params["permutation"]
    return all(first[axis] == at for at, axis in enumerate(second))
