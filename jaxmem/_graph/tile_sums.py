"""The results of which each tile gives a term, as of a weight's gradient.

On several devices, each adds up its own terms, and they are summed across devices once at the end.
Likewise a weight is gathered once. XLA would do either for each tile.
"""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence, Set

import jax.numpy as jnp
from jax.sharding import NamedSharding

from jaxmem._graph import primitives
from jaxmem._graph.program import Node, Value
from jaxmem._graph.shardings import Split, split_of


@dataclasses.dataclass(frozen=True)
class Sum:
    node: Node
    """A matmul, a reduction or a scatter. A maximum, say, is put together just as a sum is."""
    operands: Sequence[Split] = ()
    """How they are split to make a term. Empty if no device has terms of its own."""
    terms: Split = dataclasses.field(default_factory=list)
    """How the devices' terms are split, stacked along a new first axis."""

    @property
    def dtype(self) -> jnp.dtype:
        """In 16 bits, the later terms would be rounded away."""
        (result,) = self.node.outputs
        is_coarse = primitives.is_float(result) and result.aval.dtype.itemsize < 4
        return jnp.dtype("float32") if is_coarse else result.aval.dtype

    @property
    def nbytes(self) -> int:
        """On one device, while the tiles run."""
        (result,) = self.node.outputs
        if not self.operands:
            return math.prod(result.shape) * self.dtype.itemsize
        return result.aval.size * self.dtype.itemsize // ways(self.node.inputs[0], self.terms[1:])


def find(nodes: Iterable[Node], axis: Mapping[Value, int]) -> dict[Value, Sum]:
    readers = (node for node in nodes if any(value in axis for value in node.inputs))
    return {node.outputs[0]: _sum(node) for node in readers if node.outputs[0] not in axis}


def _sum(node: Node) -> Sum:
    is_on_a_mesh = all(isinstance(value.sharding, NamedSharding) for value in node.inputs)
    if not is_on_a_mesh or primitives.is_scatter(node):
        return Sum(node)
    splits = [split_of(value) for value in node.inputs]
    batches: Sequence[Sequence[int]]
    if node.name != "dot_general":
        summed, batches = [node.eqn.params["axes"]], [()]
    else:
        summed, batches = node.eqn.params["dimension_numbers"]
        # The wider operand stays as it is, and the other follows it.
        wide = int(node.inputs[1].aval.size > node.inputs[0].aval.size)
        other = splits[1 - wide] = without(splits[1 - wide], {*sum(splits[wide], ())})
        for shared in (summed, batches):
            for ours, theirs in zip(shared[wide], shared[1 - wide], strict=True):
                other[theirs] = splits[wide][ours]
    across = sum((splits[0][at] for at in summed[0]), ())
    terms = [across, *(splits[0][at] for at in batches[0])]
    for split, lost, batch in zip(splits, summed, batches, strict=True):
        terms += [names for at, names in enumerate(split) if at not in (*lost, *batch)]
    return Sum(node, splits, terms) if ways(node.inputs[0], [across]) > 1 else Sum(node)


def gathered(seed: Node, inputs: Iterable[Value], axis: Mapping[Value, int]) -> dict[Value, Split]:
    """The inputs that all tiles share but that are split as the rows are, and their new splits."""
    (left, _), (result,) = seed.inputs, seed.outputs
    (summed, _), (batch, _) = seed.eqn.params["dimension_numbers"]
    if axis[result] < len(batch):
        return {}
    free, whole = left.aval.ndim - len(summed), split_of(result)
    rows = {*sum(whole[len(batch) : free] if left in axis else whole[free:], ())}
    shared = {value: split_of(value) for value in inputs if value not in axis}
    return {v: without(split, rows) for v, split in shared.items() if without(split, rows) != split}


def without(split: Split, names: Set[str]) -> Split:
    return [tuple(name for name in entry if name not in names) for entry in split]


def ways(on_mesh: Value, split: Split) -> int:
    """Into how many parts it splits an array."""
    return math.prod(on_mesh.sharding.mesh.shape[name] for entry in split for name in entry)
