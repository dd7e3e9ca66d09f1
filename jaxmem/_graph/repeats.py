"""Undoes a checkpoint around a scan, whose backward pass begins by running the scan again."""

from jaxmem import _compat
from jaxmem._graph.flatten import Context, Flattener
from jaxmem._graph.program import Node, Program, Value


def merge(program: Program) -> Program:
    """Lets each repeated scan stand for the first one too, where it gives all the same results."""
    same: dict[Value, Value] = {}
    nodes: list[Node] = []
    repeats: list[Node] = []
    for node in program.nodes:
        node.inputs = [same.get(value, value) for value in node.inputs]
        if node.name == "scan" and node.is_function:
            if node.redone:
                repeats.append(node)
            elif found := next(filter(None, (_covered(node, other) for other in repeats)), None):
                same.update(found)
                continue
        nodes.append(node)
    return Program(program.inputs, nodes, [same.get(value, value) for value in program.outputs])


def _covered(first: Node, repeat: Node) -> dict[Value, Value] | None:
    if any(first.eqn.params[key] != repeat.eqn.params[key] for key in ("length", "reverse")):
        return None
    # Assume that the carries are equal. If they then come out equal, they always are.
    flattener, shared, results = Flattener(), {}, []  # type: ignore[var-annotated]
    for node in (first, repeat):
        consts, carries = _compat.scan_counts(node.eqn)
        body, _ = _compat.open_jaxpr(node.eqn.params["jaxpr"])
        inputs = []
        for at, (outer, var) in enumerate(zip(node.inputs, body.invars, strict=True)):
            slot = at - consts if consts <= at < consts + carries else None
            inputs.append(shared.setdefault((outer, slot, at < consts), Value(var.aval)))
        returned = flattener.inline(node.eqn.params["jaxpr"], inputs, Context())
        slots = [*inputs[consts : consts + carries], *[None] * (len(returned) - carries)]
        results.append(list(zip(returned, slots, strict=True)))
    if not set(results[0]) <= set(results[1]):
        return None
    outputs = zip(first.outputs, results[0], strict=True)
    return {value: repeat.outputs[results[1].index(result)] for value, result in outputs}
