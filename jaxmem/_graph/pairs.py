"""Joins a forward `scan`, `shard_map` or `cond` with the backward one that reads what it saves."""

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jax.extend import core

from jaxmem import _compat
from jaxmem._graph.bodies import Role, jaxprs, roles
from jaxmem._graph.flatten import Context, Flattener, fresh_inputs
from jaxmem._graph.program import Joined, Joint, Node, Program, Value

KINDS = "scan", "shard_map", "cond"


class _Identity(core.Primitive):
    def bind(self, *args: Any, **params: Any) -> Any:
        return args[0]


_turn_p = core.Primitive("jaxmem_turn")
hand_over_p = _Identity("jaxmem_hand_over")


def _operand_kinds(node: Node) -> list[Any]:
    """For each operand, how it is divided on its way into the body."""
    return list(node.eqn.params["in_specs"]) if node.name == "shard_map" else roles(node.eqn)[0]


def _result_kinds(forward: Node, backward: Node) -> Sequence[Any] | None:
    """The same for what `forward` gives. None unless the two run their bodies alike."""
    ours, theirs = forward.eqn.params, backward.eqn.params
    if forward.name == "scan":
        if ours["length"] == theirs["length"] and ours["reverse"] != theirs["reverse"]:
            return [role if role == Role.SLICE else None for role in roles(forward.eqn)[1]]
    elif forward.name == "cond":
        is_same_index = forward.inputs[0] is backward.inputs[0]
        if is_same_index and len(ours["branches"]) == len(theirs["branches"]):
            return roles(forward.eqn)[1]
    elif all(ours[key] == theirs[key] for key in ("mesh", "check_vma", "newly_manual_axes")):
        return list(ours["out_specs"])
    return None


def links(forward: Node, backward: Node) -> dict[int, int]:
    """The operands of `backward` whose body sees just what the body of `forward` returned."""
    if (gives := _result_kinds(forward, backward)) is None:
        return {}
    returned = _compat.open_jaxpr(jaxprs(forward)[0])[0].outvars
    seen = _compat.open_jaxpr(jaxprs(backward)[0])[0].invars
    index = {value: at for at, value in enumerate(forward.outputs)}
    return {
        at: index[value]
        for at, (value, kind) in enumerate(
            zip(backward.operands, _operand_kinds(backward), strict=True)
        )
        if value in index
        and kind == gives[index[value]]
        and _same_type(returned[index[value]].aval, seen[at].aval)
    }


def _same_type(first: Any, second: Any) -> bool:
    return bool(first.strip_weak_type() == second.strip_weak_type())


def partner(backward: Node, *, in_any_pass: bool) -> Node | None:
    """The forward op that gives `backward` the most bytes.

    With `in_any_pass`, it may be a scan of the same pass, as where the user wrote the gradient.
    """
    sources = dict.fromkeys(value.node for value in backward.inputs)
    weights = {
        node: sum(backward.operands[at].nbytes for at in links(node, backward))
        for node in sources
        if node and node.name == backward.name and node.joint is None and jaxprs(node)
        if node.level != backward.level or (in_any_pass and node.name == "scan")
    }
    return max((node for node in weights if weights[node]), key=weights.__getitem__, default=None)


def add_turn(flattener: Flattener, results: list[Value], operands: list[Value]) -> Node:
    # It has an effect so that nothing drops or moves it.
    marker = core.new_jaxpr_eqn([], [], _turn_p, {}, {core.Effect()})
    turn = Node(marker, results, operands, Context().stack, 0, is_function=False)
    for value in operands:
        value.node = turn
    flattener.nodes.append(turn)
    return turn


def handing_over(joined: Joined) -> Joined:
    """Reads each output that is a value of the forward half in the backward half.

    Otherwise nothing would save or recompute it. A `custom_vjp` may return its residual as it is,
    and the zeros of the two halves are one value.
    """
    body, turn = joined.body, joined.turn
    early = {*body.inputs, *(v for n in body.nodes[: body.nodes.index(turn)] for v in n.outputs)}
    nodes, late = list(body.nodes), {}
    for value in dict.fromkeys(filter(early.__contains__, body.outputs)):
        eqn = core.new_jaxpr_eqn([], [], hand_over_p, {}, set())
        nodes.append(Node(eqn, [value], [], Context().stack, 1))
        late[value] = Value(value.aval, nodes[-1])
        nodes[-1].outputs.append(late[value])
    return Joined(Program(body.inputs, nodes, [late.get(v, v) for v in body.outputs]), turn)


def _shared(forward: Node, backward: Node) -> dict[int, int]:
    """The operands of `backward` that `forward` has too, and where.

    Each is one value in the body, so that a checkpoint's repeat of the forward work is recognised.
    """
    ours, theirs = (fresh_inputs(jaxprs(node)[0]) for node in (forward, backward))
    keys = (zip(node.operands, _operand_kinds(node), strict=True) for node in (forward, backward))
    place = {key: at for at, key in enumerate(next(keys)) if key[1] != Role.CARRY}
    return {
        at: place[key]
        for at, key in enumerate(next(keys))
        if key in place
        and ours[place[key]].is_array
        and _same_type(ours[place[key]].aval, theirs[at].aval)
    }


def join(
    forward: Node,
    backward: Node,
    uses: Mapping[Value, int],
    opened: Callable[[Joined], Joined],
    flattener: Callable[[], Flattener],
) -> None:
    """`opened` does for each joined body what is being done for the program around the two."""
    linked, shared = links(forward, backward), _shared(forward, backward)
    operands = [at for at in range(len(backward.operands)) if at not in linked and at not in shared]
    reads = collections.Counter(linked.values())
    results = [at for at, value in enumerate(forward.outputs) if not 0 < reads[at] == uses[value]]

    def way(first: Any, second: Any) -> Joined:
        nodes, inputs, seen = flattener(), fresh_inputs(first), fresh_inputs(second)
        returned = nodes.inline(first, inputs, Context.inside(forward))
        for at, source in shared.items():
            seen[at] = inputs[source]
        for at, source in linked.items():
            seen[at] = returned[source]
        turn = add_turn(nodes, [returned[at] for at in results], [seen[at] for at in operands])
        outputs = nodes.inline(second, seen, Context.inside(backward))
        return opened(Joined(Program(inputs, nodes.nodes, outputs), turn))

    ways = tuple(map(way, jaxprs(forward), jaxprs(backward)))
    known = [*forward.operands, *forward.outputs]
    passed = {at: known.index(v) for at, v in enumerate(backward.operands) if at not in operands}
    bundle = Value(None, forward)
    forward.outputs = [*(forward.outputs[at] for at in results), bundle]
    # A `cond`'s index is in the bundle, so that both passes are sure to take the same branch.
    backward.inputs = [*(backward.operands[at] for at in operands), bundle]
    forward.joint = backward.joint = Joint(ways, forward, backward, results, operands, passed)
