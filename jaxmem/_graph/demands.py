"""Narrows the planner's choices to what is safe, and to what the user's rules say."""

import dataclasses
from collections.abc import Mapping

from jaxmem._graph import primitives
from jaxmem._graph.program import Value
from jaxmem._planner.graph import Demands, Graph, Kind
from jaxmem._rules import Action


def impose(graph: Graph, actions: Mapping[Value, Action]) -> Graph:
    def action(number: int, value: Value) -> Action | None:
        if actions and number in graph.copied:  # No rule can name it, so it follows its source.
            base = primitives.base(value)
            return actions.get(base) if base.node else Action.RECOMPUTE
        if not (value.node and value.node.name == "transpose"):
            return actions.get(value)
        # A matmul's result may be seen only through the transposes that are folded into it.
        first = graph.ops[graph.producer[number]].source.nodes[0]
        return actions.get(
            first.outputs[0] if first.name == "dot_general" else value.node.inputs[0]
        )

    said = {number: action(number, value) for number, value in enumerate(graph.values)}
    kept, offloaded, dropped = (
        frozenset(number for number in said if said[number] == wanted)
        for wanted in (Action.KEEP, Action.OFFLOAD, Action.RECOMPUTE)
    )
    once = {at for at, op in enumerate(graph.ops) if not op.repeatable}
    once.update(graph.producer[number] for number in (kept | offloaded) & graph.producer.keys())
    for pair in graph.pairs:
        once.add(pair.backward)  # It takes its saved values away.
        bodies = graph.ops[pair.forward].source.nodes[0].inside
        inside = (value for body in bodies for part in body.walk() for value in part.values())
        if any(actions.get(value) in (Action.KEEP, Action.OFFLOAD) for value in inside):
            once.add(pair.forward)
    for at in reversed(range(len(graph.ops))):  # What an op brings comes after it.
        if not once.isdisjoint(graph.ops[at].brings):
            once.add(at)

    last_phase = graph.ops[-1].phase if graph.ops else 0
    free = [at for at, op in enumerate(graph.ops) if at not in once and op.phase < last_phase]
    recompute = frozenset(at for at in free if not dropped.isdisjoint(graph.ops[at].outputs))
    derive, derived = set(), set(offloaded & graph.movable)
    for at in free if derived else ():
        op = graph.ops[at]
        sources = set(op.inputs) - graph.lasting
        if op.kind != Kind.HEAVY and sources and sources <= derived:
            derive.add(at)
            derived.update(op.outputs)

    ops = [
        dataclasses.replace(op, repeatable=False) if at in once else op
        for at, op in enumerate(graph.ops)
    ]
    demands = Demands(recompute, offloaded & graph.movable, frozenset(derive))
    return dataclasses.replace(graph, ops=ops, movable=graph.movable - kept, demands=demands)
