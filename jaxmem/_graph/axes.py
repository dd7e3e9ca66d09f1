"""Follows an axis through the ops that treat each part of it alike and apart from the others."""

import collections
import math
from collections.abc import Iterable, Iterator, Sequence

from jaxmem._graph import lookups, primitives
from jaxmem._graph.program import Node, Value
from jaxmem._planner import editions

ELEMENTWISE = primitives.names(
    "abs add add_any and convert_element_type copy cos div eq erf exp exp2 expm1 ge gt integer_pow "
    "is_finite le log log1p logistic lt max min mul ne neg not one_minus_square or pcast pow pvary "
    "reduce_precision rsqrt select_n sharding_constraint sin sqrt square stop_gradient sub tanh xor"
)
_REDUCTIONS = primitives.names("reduce_and reduce_max reduce_min reduce_or reduce_sum")
_WITHOUT_SUMS = (
    ELEMENTWISE
    | _REDUCTIONS
    | primitives.names("broadcast_in_dim dot_general iota reshape squeeze transpose")
)
_CHOICES = primitives.names("argmax argmin")
_WITH_SUMS = (
    _WITHOUT_SUMS
    | _CHOICES
    | lookups.NAMES
    | primitives.names("clamp concatenate log2 outer_product pad reshard sign slice")
)
_CUMULATIVE = primitives.names("cumlogsumexp cummax cummin cumprod cumsum")
_WITH_TIES = (
    _WITH_SUMS
    | _CUMULATIVE
    | primitives.names(
        "acos acosh asin asinh atan atan2 atanh bessel_i0e bessel_i1e bitcast_convert_type cbrt "
        "cosh digamma erf_inv erfc fma fmuladd lgamma polynomial rem rev shift_left "
        "shift_right_arithmetic shift_right_logical sinh tan"
    )
)
_MOVING = _CUMULATIVE | primitives.names("concatenate pad rev slice")
"""Along some axes, an element comes from other places than its own."""

_Axis = tuple[Value, int]


def is_known(node: Node, edition: int) -> bool:
    """Stored plans depend on all the lists."""
    if node.name == "reshape" and node.eqn.params["dimensions"]:
        return False
    if node.name == "bitcast_convert_type" and node.inputs[0].shape != node.outputs[0].shape:
        return False
    if node.name == "rem" and primitives.is_float(node.inputs[0]):
        return False  # It may have to agree with a rounding elsewhere.
    if edition >= editions.TILED_TIES:
        return node.name in _WITH_TIES
    return node.name in (_WITH_SUMS if edition >= editions.QUERIES else _WITHOUT_SUMS)


def follow(nodes: Iterable[Node], start: Value, axis: int, edition: int) -> dict[Value, int] | None:
    """Where each value has that axis of `start`. None if a node mixes the axis's parts.

    The nodes give the same for the n-th part of each such axis as they do for the whole. From
    `editions.QUERIES` on, a node may also reduce the axis, and then gives a term for each part.
    """
    links: dict[_Axis, list[_Axis]] = collections.defaultdict(list)
    mixed: set[_Axis] = set()
    splits_sums = edition >= editions.QUERIES

    def link(one: _Axis, other: _Axis) -> None:
        links[one].append(other)
        links[other].append(one)

    for node in nodes:
        (result,), summed = node.outputs, set[tuple[int, int]]()
        for (one, left), (other, right) in _sums(node, edition) if splits_sums else ():
            link((node.inputs[one], left), (node.inputs[other], right))
            summed |= {(one, left), (other, right)}
        for which, (operand, places) in enumerate(zip(node.inputs, _places(node), strict=True)):
            for at, place in enumerate(places):
                if operand.aval.shape[at] == 1 or (which, at) in summed:
                    continue
                if place is None:
                    mixed.add((operand, at))
                else:
                    link((operand, at), (result, place))
        if not (splits_sums and node.name == "iota"):  # Its parts differ only in their start.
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


def _sums(node: Node, edition: int) -> Iterator[tuple[tuple[int, int], tuple[int, int]]]:
    """The axes that it reduces together, each as an operand's place and an axis of that."""
    if node.name in _REDUCTIONS:
        yield from (((0, at), (0, at)) for at in node.eqn.params["axes"])
    elif node.name == "dot_general":
        left, right = node.eqn.params["dimension_numbers"][0]
        yield from (((0, here), (1, there)) for here, there in zip(left, right, strict=True))
    elif node.name == "scatter-add" and edition >= editions.BIASES:
        yield from (((1, here), (2, there)) for here, there in lookups.summed(node))


def _places(node: Node) -> Sequence[Sequence[int | None]]:
    """For each axis of each operand, the result's axis that it becomes, if there is one."""
    params, ranks = node.eqn.params, [value.aval.ndim for value in node.inputs]
    if node.name in _REDUCTIONS | _CHOICES:
        return [_without(ranks[0], params["axes"])]
    if node.name in lookups.NAMES:
        return lookups.places(node)
    if node.name in _MOVING:
        cut = changed(node)
        return [[None if at in cut else at for at in range(rank)] for rank in ranks]
    match node.name:
        case "squeeze":
            return [_without(ranks[0], params["dimensions"])]
        case "broadcast_in_dim":
            return [params["broadcast_dimensions"]]
        case "transpose":
            return [[params["permutation"].index(at) for at in range(ranks[0])]]
        case "reshape":
            return [_reshaped(node)]
        case "dot_general" | "outer_product":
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


def changed(node: Node) -> list[int]:
    """The axes along which it cuts, pads, joins, reverses or accumulates."""
    if node.name in _CUMULATIVE:
        return [node.eqn.params["axis"]]
    if node.name == "rev":
        return list(node.eqn.params["dimensions"])
    if node.name == "concatenate":
        return [node.eqn.params["dimension"]]
    if node.name == "pad":  # It can shift an axis and keep its extent.
        return [at for at, pads in enumerate(node.eqn.params["padding_config"]) if any(pads)]
    old, new = node.inputs[0].aval.shape, node.outputs[0].aval.shape
    return [at for at in range(len(old)) if old[at] != new[at]]


def _made_whole(node: Node) -> Iterable[int]:
    """The result's axes whose parts differ, though no operand has them."""
    every = set(range(node.outputs[0].aval.ndim))
    if node.name in lookups.NAMES:
        return every.difference(*lookups.places(node))
    match node.name:
        case "iota":
            return [node.eqn.params["dimension"]]
        case "reshape":
            return every.difference(_reshaped(node))
    return changed(node) if node.name in _MOVING else []
