"""The views and masks that a region can make for itself, so that they too are only tiles."""

import functools

from jaxmem._graph import noise, primitives
from jaxmem._graph.program import Node, Value
from jaxmem._graph.regions import Region, Wiring, may_be_borrowed
from jaxmem._planner.graph import Kind

_REACH = 8  # How many ops it may take to make a wide mask.
_MASK_REACH = 24  # And one that is followed back to its positions.


def of_wide_arrays(region: Region, wiring: Wiring) -> set[Node]:
    """The views that it reads, and the nodes that make its wide masks."""
    operands = (value for node in region.own for value in node.inputs)
    return {node for value in operands for node in _remaking(value, region, wiring, _REACH) or ()}


def _remaking(value: Value, region: Region, wiring: Wiring, reach: int) -> list[Node] | None:
    """The nodes that make `value` of narrow arrays with next to no work.

    None if it is wide and there are none, as for a mask that is passed in.
    """
    node, is_wide = wiring.maker.get(value), region.is_wide(value)
    if node in region.own:
        return []
    if node and reach and _is_light(node, region):
        is_view = node.name in primitives.VIEWS
        # A narrow reshape is free where it stands, and might hide the axis.
        if is_wide or (is_view and node.name != "reshape"):
            sources = [_remaking(operand, region, wiring, reach - 1) for operand in node.inputs]
            if is_view or None not in sources:
                return [node, *(earlier for nodes in sources for earlier in nodes or ())]
    return None if is_wide else []


def with_masks(region: Region, wiring: Wiring) -> set[Node]:
    """Those that make any mask larger than the seed's operands, as one that all heads share is."""
    operands = max(value.aval.size for value in region.seed.inputs)

    @functools.cache
    def remaking(value: Value, reach: int) -> frozenset[Node] | None:
        """None unless light ops make it of arrays of at most half its size."""
        node = wiring.maker.get(value)
        if not (node and reach and value.aval.size > operands and _is_light(node, region)):
            return None
        nodes = {node}
        for operand in node.inputs:
            earlier = remaking(operand, reach - 1)
            if earlier is None and 2 * operand.aval.size > value.aval.size:
                return None
            nodes |= earlier or set()
        return frozenset(nodes)

    found, waiting = set[Node](), [value for node in region.own for value in node.inputs]
    for value in waiting:
        node = wiring.maker.get(value)
        if nodes := remaking(value, _MASK_REACH):
            found |= nodes
        elif node and _is_light(node, region) and _is_copied(node, region):
            found.add(node)
            waiting += node.inputs
    return found


def _is_copied(node: Node, region: Region) -> bool:
    """Whether it is a view of which a loop would take a copy.

    Others stay outside: of `x[:, None]` and `x[None]` only one is cut, and `x` could not be both.
    """
    if node.name not in primitives.VIEWS:
        return False
    (result,) = node.outputs
    is_spread = any(source.aval.size < result.aval.size for source in node.inputs)
    return is_spread or node.name == "transpose" or region.is_wide(result)


def _is_light(node: Node, region: Region) -> bool:
    is_quick = primitives.kind(node) <= Kind.DEAR or noise.is_bits(node)
    if region.is_broad and region.is_wide(node.outputs[0]):  # As of distances, or of one-hot rows.
        is_quick = is_quick or node.name in ("dot_general", "reduce_sum")
    return node not in region.own and is_quick and may_be_borrowed(node, region)
