"""Follows an axis through the ops that treat each part of it alike and apart from the others."""

import collections
import math
from collections.abc import Iterable, Sequence

from jaxmem._graph import primitives
from jaxmem._graph.program import Node, Value

_ELEMENTWISE = primitives.names(
    "abs add add_any and convert_element_type copy cos div eq erf exp exp2 expm1 ge gt integer_pow "
    "is_finite le log log1p logistic lt max min mul ne neg not one_minus_square or pcast pow pvary "
    "reduce_precision rsqrt select_n sharding_constraint sin sqrt square stop_gradient sub tanh xor"
)
_REDUCTIONS = primitives.names("reduce_and reduce_max reduce_min reduce_or reduce_sum")
_KNOWN = (
    _ELEMENTWISE
    | _REDUCTIONS
    | primitives.names("broadcast_in_dim dot_general iota reshape squeeze transpose")
)

_Axis = tuple[Value, int]


def is_known(node: Node) -> bool:
    return node.name in _KNOWN and not (node.name == "reshape" and node.eqn.params["dimensions"])


def follow(nodes: Iterable[Node], start: Value, axis: int) -> dict[Value, int] | None:
    """Where each value has that axis of `start`. None if a node mixes the axis's parts.

    The nodes give the same for the n-th part of each such axis as they do for the whole.
    """
    links: dict[_Axis, list[_Axis]] = collections.defaultdict(list)
    mixed: set[_Axis] = set()
    for node in nodes:
        (result,) = node.outputs
        for operand, places in zip(node.inputs, _places(node), strict=True):
            for at, place in enumerate(places):
                if operand.aval.shape[at] == 1:
                    continue
                if place is None:
                    mixed.add((operand, at))
                else:
                    links[operand, at].append((result, place))
                    links[result, place].append((operand, at))
        mixed.update((result, at) for at in _made_whole(node))

    found, waiting = {start: axis}, [(start, axis)]
    for here in waiting:
        if here in mixed:
            return None
        for value, at in links[here]:
            if value not in found:
                found[value] = at
                waiting.append((value, at))
            elif found[value] != at:
                return None
    return found


def _places(node: Node) -> Sequence[Sequence[int | None]]:
    """For each axis of each operand, the result's axis that it becomes, if there is one."""
    params, ranks = node.eqn.params, [value.aval.ndim for value in node.inputs]
    if node.name in _REDUCTIONS:
        return [_without(ranks[0], params["axes"])]
    match node.name:
        case "squeeze":
            return [_without(ranks[0], params["dimensions"])]
        case "broadcast_in_dim":
            return [params["broadcast_dimensions"]]
        case "transpose":
            return [[params["permutation"].index(at) for at in range(ranks[0])]]
        case "reshape":
            return [_reshaped(node)]
        case "dot_general":
            summed, batches = params["dimension_numbers"]
            found, free = [], len(batches[0])
            for rank, lost, batch in zip(ranks, summed, batches, strict=True):
                places = _without(rank, (*lost, *batch), first=free)
                found.append([batch.index(at) if at in batch else places[at] for at in range(rank)])
                free += rank - len(lost) - len(batch)
            return found
    return [range(rank) for rank in ranks]


def _without(rank: int, lost: Sequence[int], first: int = 0) -> list[int | None]:
    kept = [at for at in range(rank) if at not in lost]
    return [None if at in lost else first + kept.index(at) for at in range(rank)]


def _reshaped(node: Node) -> list[int | None]:
    """Of axes that are merged or split, the outermost goes on as the outermost."""
    old, new = node.inputs[0].aval.shape, node.outputs[0].aval.shape
    starts = {math.prod(new[:at]): at for at, extent in enumerate(new) if extent > 1}
    return [starts.get(math.prod(old[:at])) for at in range(len(old))]


def _made_whole(node: Node) -> Iterable[int]:
    """The result's axes whose parts differ, though no operand has them."""
    if node.name == "iota":
        return [node.eqn.params["dimension"]]
    if node.name != "reshape":
        return []
    return set(range(node.outputs[0].aval.ndim)).difference(_reshaped(node))
