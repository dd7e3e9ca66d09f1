"""Finds the comparisons of floats that hang on a tie, which recomputing must not upset.

The gradient of `max` finds the winner by `x == max(x)`. If `x` were recomputed, and rounded
otherwise, no element would equal a saved maximum.
"""

from collections.abc import Iterator, Set
from typing import NamedTuple

from jaxmem._graph import primitives
from jaxmem._graph.bodies import Role, entering
from jaxmem._graph.program import Node, Program, Value

_REACH = 4  # In ops that are not views.
_EQUALITIES = frozenset({"eq", "ne"})
_ORDERS = frozenset({"ge", "gt", "le", "lt"})
_SELECTIONS = primitives.CONTROL_FLOW | primitives.names(
    "all_gather approx_top_k concatenate convert_element_type copy cummax cummin dynamic_slice "
    "gather jaxmem_barrier max min neg optimization_barrier pad pmax pmin reduce_max reduce_min "
    "reduce_precision reduce_window_max reduce_window_min reshard rev scatter-max scatter-min "
    "select_n sharding_constraint slice sort split stack top_k unstack"
)
"""Their results can hold their operands' very elements, or what compares the same."""
_INTERPOLATIONS = _SELECTIONS | {"add", "mul"}
"""After a sort, as in a median or a quantile, these can end on an element too."""


class _Test(NamedTuple):
    """Neither side is a view."""

    left: Value
    right: Value
    is_equality: bool


def chains(program: Program) -> Iterator[list[Value]]:
    """Each `x`, and after it the values that whoever recomputes `x` has to recompute with it."""
    found = (_chain(test) for node, test in _tests(program) if not _is_threshold(node, test))
    return filter(None, found)


def thresholds(program: Program) -> set[Value]:
    """The results of tests such as `x >= top_k(x)[-1]`, which are never recomputed.

    In a chain, a `top_k` would keep all of `x` from being recomputed. The test's result is smaller.
    """
    return {node.outputs[0] for node, test in _tests(program) if _is_threshold(node, test)}


def may_tie(node: Node) -> bool:
    """Whether it compares two arrays of floats, and not one with a constant."""
    is_test = node.name in _EQUALITIES | _ORDERS and primitives.is_float(node.inputs[0])
    return is_test and all(side.constant is None for side in _sides(node))


def _is_threshold(node: Node, test: _Test) -> bool:
    """A test that first runs in a later pass, as a `custom_vjp` can have it, needs its chain."""
    chain = _chain(test) if node.name in _ORDERS else None
    return bool(chain and all(value.node and value.node.level == node.level for value in chain[1:]))


def _tests(program: Program) -> Iterator[tuple[Node, _Test]]:
    """With each, the node that makes it, perhaps inside a body."""
    for node in program.nodes:
        is_equality = node.name in _EQUALITIES
        if (is_equality or node.name in _ORDERS) and primitives.is_float(node.inputs[0]):
            left, right = _sides(node)
            yield node, _Test(left, right, is_equality)
        for at, body in enumerate(node.inside):
            yield from ((node, test) for test in _from_outside(node, body, _sources(node, at)))


def _sides(test: Node) -> list[Value]:
    """`x - y >= 0` and `x / y >= 1` compare `x` with `y`."""
    sides = [primitives.base(value) for value in test.inputs]
    for one, other in (sides, sides[::-1]):
        if other.constant is not None and one.node and one.node.name in ("sub", "div"):
            return [primitives.base(value) for value in one.node.inputs]
    return sides


def _from_outside(node: Node, body: Program, source: dict[Value, Value]) -> Iterator[_Test]:
    """The tests in a body that depend on the values outside."""
    for inner, test in _tests(body):
        if test.left in source and test.right in source:
            yield test._replace(left=source[test.left], right=source[test.right])
        elif node.joint and not _is_threshold(inner, test):
            # The backward half can read `x` again from outside, and `max(x)` from the bundle.
            chain = _chain(test)
            if chain and chain[0] in source:
                yield _Test(source[chain[0]], node.outputs[-1], is_equality=True)


def _sources(node: Node, at: int) -> dict[Value, Value]:
    """For what one of the node's bodies is given, but for carries, the value outside."""
    given = entering(node, at)
    return {inner: primitives.base(outer) for inner, outer, role in given if role != Role.CARRY}


def _chain(test: _Test) -> list[Value] | None:
    left, right, is_equality = test
    direct = (_path(left, right) or _path(right, left)) if is_equality else None
    found = direct or _fork(left, right, _SELECTIONS, _REACH) or _quantile(left, right)
    return found if found and found[0].constant is None else None


def _path(start: Value, end: Value, reach: int = _REACH) -> list[Value] | None:
    if end is start:
        return [start]
    for operand in end.node.inputs if end.node and reach else ():
        if found := _path(start, primitives.base(operand), reach - 1):
            return [*found, end]
    return None


def _quantile(left: Value, right: Value) -> list[Value] | None:
    found = _fork(left, right, _INTERPOLATIONS, 2 * _REACH) or []
    return found if any(value.node and value.node.name == "sort" for value in found[1:]) else None


def _fork(left: Value, right: Value, through: Set[str], reach: int) -> list[Value] | None:
    """From the nearest value whose elements both sides may hold."""
    if left is right or left.constant is not None or right.constant is not None:
        return None
    theirs = _origins(right, through, reach)
    for origin, ours in _origins(left, through, reach).items():
        if origin in theirs:
            return list(dict.fromkeys([origin, *ours, *theirs[origin]]))
    return None


def _origins(value: Value, through: Set[str], reach: int) -> dict[Value, list[Value]]:
    """The arrays whose elements `value` may hold, the nearest first, and the way from each."""
    found: dict[Value, list[Value]] = {value: []}
    waiting = [value]
    for later in waiting:
        node = later.node
        if node and node.name in through and len(found[later]) < reach:
            for operand in map(primitives.base, filter(primitives.is_float, node.inputs)):
                if operand not in found and operand.constant is None:
                    found[operand] = [later, *found[later]]
                    waiting.append(operand)
    return found
