"""The collectives that XLA adds to a sharded step. No jaxpr shows them, but the shardings do."""

import dataclasses
import math
from collections.abc import Container, Iterable, Mapping, Sequence, Set

from jax.sharding import NamedSharding

from jaxmem._graph import primitives, shardings
from jaxmem._graph.program import Node, Program, Value
from jaxmem._planner.graph import Kind

Axes = frozenset[tuple[str, int]]
"""Axes of a mesh, with their sizes."""

_CONSTRAINTS = primitives.names("sharding_constraint reshard")
_LINEAR = _CONSTRAINTS | primitives.names("add add_any sub reshape transpose")


@dataclasses.dataclass(frozen=True)
class Collectives:
    sent: Mapping[Node, float] = dataclasses.field(default_factory=dict)
    """The bytes that each device sends for an op, where the pass has to wait for that."""
    overlapped: float = 0
    """The bytes that it sends beside other work, if there are few barriers."""
    buffers: Mapping[Node, int] = dataclasses.field(default_factory=dict)
    """The bytes of a matmul's gathered operands, and of its result before that is scattered."""
    unsummed: Set[Value] = frozenset()
    """Partial sums. Unless they pass a barrier, XLA adds up several on each device before it sums
    across devices, and scatters a sum of which each device reads only a part."""
    trailing: Set[Value] = frozenset()
    """What comes of an all-reduce that the pass does not wait for, as a weight's gradient does."""

    @classmethod
    def of(cls, program: Program, tail: Container[Node]) -> "Collectives":
        """`tail` has the update after the last gradient."""
        if not any(n.name.startswith("psum") or any(map(_all, n.inputs)) for n in program.nodes):
            return cls()
        awaited, nodes = _awaited(program, tail), [node for node in program.nodes if node.outputs]
        sent, overlapped, buffers, trailing = {}, 0.0, {}, set[Value]()
        for node in nodes:
            nbytes, result = _sent(node), node.outputs[0]
            if awaited.isdisjoint(node.outputs):
                overlapped += nbytes
                if _is_all_reduce(node) or not trailing.isdisjoint(node.inputs):
                    trailing.update(node.outputs)
            elif nbytes:
                sent[node] = nbytes
            if node.name == "dot_general":
                gathered, ways = _gathered(node), _ways(_summed(node) & _all(result))
                overlapped += gathered
                buffers[node] = gathered + (ways > 1) * ways * result.nbytes
        return cls(sent, overlapped, buffers, _unsummed(program), trailing)


def unconstrained(program: Program) -> list[Value]:
    """The values that become outputs through a constraint that they meet already."""
    found, uses = [], program.uses()
    for value in program.outputs:
        while value.node and value.node.name in _CONSTRAINTS:
            (source,) = value.node.inputs
            if uses[source] > 1 or not _is_known(source, value) or _axes(source) != _axes(value):
                break
            found.append(value := source)
    return found


def _awaited(program: Program, tail: Container[Node]) -> set[Value]:
    """The values that lead to a heavy op, other than an all-reduce or a part of the tail."""
    found: set[Value] = set()
    for node in reversed(program.nodes):
        is_heavy = primitives.kind(node) == Kind.HEAVY and not node.name.startswith("psum")
        if (is_heavy and node not in tail) or not found.isdisjoint(node.outputs):
            found.update(node.inputs)
    return found


def _is_all_reduce(node: Node) -> bool:
    summed = _summed(node)
    return node.name.startswith("psum") or bool(summed and summed.isdisjoint(_all(node.outputs[0])))


def _sent(node: Node) -> float:
    """A matmul's operands are left out. Its gradients gather them too, so a rerun adds nothing."""
    result = node.outputs[0]
    if summed := _summed(node):
        scattered = summed & _all(result)
        # An all-reduce is a reduce-scatter and a gather.
        rest = 2 * result.nbytes * (1 - 1 / _ways(summed - scattered))
        return result.nbytes * (_ways(scattered) - 1) + rest
    if primitives.kind(node) > Kind.DEAR or node.name == "transpose":
        return 0
    total = 0.0
    for value in dict.fromkeys(node.inputs):
        if _is_known(value, result) and value.aval.shape == result.aval.shape:
            lost = _union(old - new for old, new in zip(_axes(value), _axes(result), strict=True))
            total += math.prod(result.shape) * value.aval.dtype.itemsize * (1 - 1 / _ways(lost))
    return total


def _gathered(matmul: Node) -> int:
    """The bytes of the operands that it needs more of than a device has, as of FSDP's weights."""
    (result,), summed = matmul.outputs, _summed(matmul)
    if not _is_known(*matmul.inputs, result):
        return 0
    contracted, batch = matmul.eqn.params["dimension_numbers"]
    total, outer, start = 0, _axes(result), len(batch[0])
    for value, inner, shared in zip(matmul.inputs, contracted, batch, strict=True):
        free = [at for at in range(value.aval.ndim) if at not in (*inner, *shared)]
        kept = _union([*outer[: len(shared)], *outer[start : start + len(free)]])
        start += len(free)
        if lost := _all(value) - summed - kept:
            total += value.nbytes * _ways(lost)
    return total


def _unsummed(program: Program) -> set[Value]:
    found, uses = set[Value](), program.uses()
    pending: dict[Value, tuple[Axes, list[Value]]] = {}  # With the values that led to each.
    for node in program.nodes:
        given = [pending[value] for value in node.inputs if value in pending and uses[value] == 1]
        summed, earlier = _summed(node), []
        if given and primitives.kind(node) <= Kind.DEAR:
            axes, earlier = given[0][0], [value for _, values in given for value in values]
            if node.name in _LINEAR and [each for each, _ in given] == [axes] * len(node.inputs):
                summed = axes
            if axes & _all(node.outputs[0]) or (summed and len(given) > 1):
                found.update(earlier)
                earlier = []
        if summed and summed.isdisjoint(_all(node.outputs[0])):
            pending[node.outputs[0]] = summed, [*earlier, node.outputs[0]]
    return found


def _summed(node: Node) -> Axes:
    """Those along which each device computes only a part of the op's sums."""
    if primitives.kind(node) == Kind.REDUCE and _is_known(node.inputs[0]):
        return _along(node.inputs[0], node.eqn.params.get("axes", ()))
    if node.name == "conv_general_dilated":
        numbers = node.eqn.params["dimension_numbers"]
        contracted = numbers.lhs_spec[1:2], numbers.rhs_spec[1:2]
    elif node.name == "dot_general":
        contracted = node.eqn.params["dimension_numbers"][0]
    else:
        return frozenset()
    (left, right), (result,) = node.inputs, node.outputs
    # Types may leave the sum for later. A small result has no known sharding, and counts as whole.
    if not _is_known(left, right) or result.aval.sharding.spec.unreduced:
        return frozenset()
    first, second = _along(left, contracted[0]), _along(right, contracted[1])
    # Along an axis that splits only one of them, the other is sliced if it is whole.
    alone = (first - _all(right)) | (second - _all(left))
    return (first & second) | (alone - _all(result))


def _is_known(*values: Value) -> bool:
    return all(isinstance(value.sharding, NamedSharding) for value in values)


def _axes(value: Value) -> list[Axes]:
    """For each dimension, those that split it."""
    sizes = value.sharding.mesh.shape
    names = shardings.split_of(value)
    return [frozenset((n, sizes[n]) for n in these if sizes.get(n, 1) > 1) for these in names]


def _along(value: Value, dimensions: Sequence[int]) -> Axes:
    return _union(_axes(value)[at] for at in dimensions)


def _all(value: Value) -> Axes:
    return _union(_axes(value)) if _is_known(value) else frozenset()


def _union(parts: Iterable[Axes]) -> Axes:
    return frozenset().union(*parts)


def _ways(axes: Axes) -> int:
    return math.prod(size for _, size in axes)
