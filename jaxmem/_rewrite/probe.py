"""Asks XLA how it shards each value under automatic sharding, which no type shows.

The probe is a program that returns every large value, and is compiled but never run. In it, each
loop's body stands once, in line, so that its values can be returned too. A `shard_map` that leaves
some axes automatic returns its values as well, each with a new first dimension for its own axes.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from jaxmem import _compat
from jaxmem._graph import shardings
from jaxmem._graph.bodies import Role, roles
from jaxmem._graph.program import Joined, Node, Program, Value
from jaxmem._rewrite import shard_maps
from jaxmem._rewrite.replay import Scope, as_written, bind

_SMALLEST = 1024


def annotate(
    program: Program, compile_flat: Callable[[Callable[..., Any]], Any], *, enters_maps: bool
) -> None:
    """Sets `Value.sharding`. `compile_flat` compiles a function of the step's inputs."""
    added: dict[Value, int] = {}  # No tracer may outlive the trace.

    def returning_all(*inputs: Any) -> tuple[list[Any], list[Any]]:
        probe = _Probe(enters_maps)
        scope = probe.enter(program.inputs, inputs)
        probe.run(program.nodes, scope)
        added.update((value, array.ndim - value.aval.ndim) for value, array in probe.seen.items())
        return scope.read(program.outputs), list(probe.seen.values())

    _, found = _compat.output_shardings(compile_flat(returning_all))
    for (value, count), sharding in zip(added.items(), found, strict=True):
        value.sharding = _inside(value, sharding, count) if count else sharding


def _inside(value: Value, outside: Any, added: int) -> NamedSharding | None:
    """The sharding of a value in `shard_map`s, from that of its stack of `added` dimensions."""
    if not isinstance(outside, NamedSharding):
        return None
    return NamedSharding(value.aval.sharding.mesh, PartitionSpec(*outside.spec[added:]))


def _can_leave(value: Value) -> bool:
    """A sum that is still to be taken across devices cannot be stacked."""
    kind = value.aval.manual_axis_type
    return shardings.is_hidden(value) and not (kind.unreduced or kind.reduced)


class _Probe:
    def __init__(self, enters_maps: bool) -> None:
        self._enters_maps = enters_maps
        self.seen: dict[Value, Any] = {}
        self._halfway: dict[Joined, Scope] = {}

    def enter(self, values: Sequence[Value], arrays: Sequence[Any], scope: Any = None) -> Scope:
        scope = Scope() if scope is None else scope
        for value, array in zip(values, arrays, strict=True):
            scope[value] = array
            if value.sharding is None and value.nbytes >= _SMALLEST:
                self.seen[value] = array
        return scope

    def run(self, nodes: Sequence[Node], scope: Scope) -> None:
        for node in nodes:
            operands = scope.read(node.inputs)
            if node.name == "shard_map" and node.joint:
                results = self._mapped_pair(node, operands)
            elif node.name == "shard_map" and node.bodies and self._enters(node):
                results = self._mapped(node, node.bodies[0], node.eqn.params["in_specs"], operands)
            elif node.joint:
                results = self._half(node, operands)
            elif node.bodies and node.name != "shard_map":
                results = self._nest(node, operands)
            else:
                results = bind(node, operands)
            self.enter(node.outputs, results, scope)

    def _enters(self, node: Node) -> bool:
        return self._enters_maps and any(map(shardings.hides_any, node.inside))

    def _mapped(self, node: Node, body: Program, specs: Any, operands: list[Any]) -> Sequence[Any]:
        """Runs `body` in a `shard_map` like the node's, and sees the values inside."""
        params = node.eqn.params
        leaving: list[Value] = []

        def run(*arrays: Any) -> tuple[list[Any], list[Any]]:
            inner = _Probe(self._enters_maps)
            scope = inner.enter(body.inputs, arrays)
            inner.run(body.nodes, scope)
            leaving.extend(filter(_can_leave, inner.seen))
            stacks = [jax.lax.expand_dims(inner.seen[value], (0,)) for value in leaving]
            return scope.read(body.outputs), stacks

        stacked = PartitionSpec(tuple(sorted(params["newly_manual_axes"])))
        with as_written(node):
            mapped = shard_maps.like(node, run, tuple(specs), (list(params["out_specs"]), stacked))
            results, stacks = mapped(*operands)
        self.seen.update(zip(leaving, stacks, strict=True))
        return results

    def _mapped_pair(self, node: Node, operands: list[Any]) -> Sequence[Any]:
        """Replays the forward `shard_map`. Its bundle is all that the backward one might read."""
        joint = node.joint
        assert joint is not None
        if node is joint.forward:
            outputs = bind(node, operands)
            return [*(outputs[at] for at in joint.results), [*operands, *outputs]]
        *own, bundle = operands
        if self._enters(joint.forward):  # Both halves in one, so that nothing has to cross.
            body, turn = joint.ways[0].body, joint.ways[0].turn
            nodes = [other for other in body.nodes if other is not turn]
            specs = [*joint.forward.eqn.params["in_specs"]]
            whole, first = Program([*body.inputs, *turn.outputs], nodes, body.outputs), len(specs)
            specs += [node.eqn.params["in_specs"][at] for at in joint.operands]
            return self._mapped(node, whole, specs, [*bundle[:first], *own])
        given = dict(zip(joint.operands, own, strict=True))
        given |= {at: bundle[source] for at, source in joint.passed.items()}
        return bind(node, [given[at] for at in sorted(given)])

    def _half(self, node: Node, operands: list[Any]) -> Sequence[Any]:
        joint = node.joint
        assert joint is not None
        taken, given = roles(node.eqn)
        if node is joint.forward:
            operands, given = operands[node.name == "cond" :], [given[at] for at in joint.results]
        else:
            operands, taken = operands[:-1], [taken[at] for at in joint.operands]
        for way in joint.ways:
            turn, rows = way.body.nodes.index(way.turn), _rows(operands, taken)
            if node is joint.forward:
                scope = self._halfway[way] = self.enter(way.body.inputs, rows)
                self.run(way.body.nodes[:turn], scope)
                results = scope.read(way.turn.inputs)
            else:
                scope = self.enter(way.turn.outputs, rows, self._halfway[way])
                self.run(way.body.nodes[turn + 1 :], scope)
                results = scope.read(way.body.outputs)
        outputs = _outside(node, operands, taken, results, given)
        return [*outputs, 0] if node is joint.forward else outputs

    def _nest(self, node: Node, operands: list[Any]) -> Sequence[Any]:
        taken, given = roles(node.eqn)
        operands = operands[len(operands) - len(taken) :]
        for body in node.bodies:
            scope = self.enter(body.inputs, _rows(operands, taken))
            self.run(body.nodes, scope)
            results = _outside(node, operands, taken, scope.read(body.outputs), given)
        return results


def _rows(operands: Sequence[Any], taken: Sequence[Role]) -> list[Any]:
    return [x[0] if role == Role.SLICE else x for x, role in zip(operands, taken, strict=True)]


def _outside(
    node: Node,
    operands: Sequence[Any],
    taken: Sequence[Role],
    results: Sequence[Any],
    given: Sequence[Role],
) -> list[Any]:
    """What stands for a loop's outputs, given one iteration's."""
    carries = iter(x for x, role in zip(operands, taken, strict=True) if role == Role.CARRY)
    outputs = []
    with as_written(node):
        for result, role in zip(results, given, strict=True):
            if role == Role.SLICE:
                result = jax.lax.broadcast(result, (node.eqn.params["length"],))
            elif role == Role.CARRY:
                first = next(carries)
                # A carry has one sharding at both ends of the body.
                if jnp.issubdtype(jax.typeof(result).dtype, jnp.floating):
                    result = result + first
            outputs.append(result)
    return outputs
