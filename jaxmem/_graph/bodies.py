"""The ops that have bodies, and how their operands reach those."""

import enum
from typing import Any

from jax.extend import core

from jaxmem import _compat
from jaxmem._graph.program import Node, Value


class Role(enum.Enum):
    """How a body's input or output stands to the equation's."""

    WHOLE = enum.auto()
    CARRY = enum.auto()
    SLICE = enum.auto()


def roles(eqn: core.JaxprEqn) -> tuple[list[Role], list[Role]]:
    """Of the inputs and the outputs of the equation's bodies."""
    inputs, outputs = len(eqn.invars), len(eqn.outvars)
    if eqn.primitive.name == "scan":
        consts, carries = _compat.scan_counts(eqn)
    elif eqn.primitive.name == "while":
        consts, carries = eqn.params["body_nconsts"], outputs
        inputs = consts + carries
    else:
        return [Role.WHOLE] * (inputs - (eqn.primitive.name == "cond")), [Role.WHOLE] * outputs
    carry = [Role.CARRY] * carries
    sliced = [Role.SLICE] * (inputs - consts - carries)
    return [Role.WHOLE] * consts + carry + sliced, carry + [Role.SLICE] * (outputs - carries)


def passed_in(node: Node) -> list[tuple[Value, Role]]:
    """The inputs that reach a body: no `cond`'s index, `while` test's operands or pair's bundle."""
    taken = roles(node.eqn)[0]
    if node.joint and node is node.joint.backward:
        return list(zip(node.inputs[:-1], [taken[at] for at in node.joint.operands], strict=True))
    return list(zip(node.inputs[len(node.inputs) - len(taken) :], taken, strict=True))


def entering(node: Node, at: int) -> list[tuple[Value, Value, Role]]:
    """What one of the node's bodies is given, in either half of a pair, and the value outside."""
    given = list(zip(node.inside[at].inputs, passed_in(node), strict=True))
    if joint := node.joint:
        given += zip(joint.ways[at].turn.outputs, passed_in(joint.backward), strict=True)
    return [(inner, outer, role) for inner, (outer, role) in given]


def jaxprs(node: Node) -> list[Any]:
    """The jaxprs that the planner may rewrite. Others, such as a kernel's, stay as they are."""
    params = node.eqn.params
    if node.name in ("scan", "while"):
        taken = roles(node.eqn)[0]
        operands = zip(node.eqn.invars[len(node.eqn.invars) - len(taken) :], taken, strict=True)
        if any(role != Role.WHOLE and not Value(var.aval).is_array for var, role in operands):
            return []
    if node.name == "while":  # Under `vmap`, each example can stop at its own time.
        return [params["body_jaxpr"]] if params["cond_jaxpr"].out_avals[0].shape == () else []
    if node.name == "cond":
        return list(params["branches"]) if "branches_platforms" not in params else []
    if node.name in ("scan", "shard_map") and params.get("length") != 0:
        return [params["jaxpr"]]
    return []
