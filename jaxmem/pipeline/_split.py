"""Splits a backward pass into its input gradient and its weight gradient, repeating no work.

The early part is whatever the input gradient needs, and the late part is the rest. A scan that
works for both becomes two scans, and the early one stacks what the late one reads.
"""

from collections.abc import Sequence
from typing import Any

import jax
from jax.extend import core

from jaxmem import _compat
from jaxmem._graph import primitives, purity
from jaxmem._graph.flatten import Context, Flattener
from jaxmem._graph.program import Node, Program, Value
from jaxmem._rewrite.replay import Scope, as_written, bind
from jaxmem.pipeline._pieces import Piece, grouped, hand_over, merged, picked


def split(backward: Piece) -> tuple[Piece, Piece]:
    """From `(weights, saved, seeds, sums) -> (grads, sums)`, makes
    `(weights, saved, seeds) -> (grads, pending)` and `(weights, pending, sums) -> (sums,)`.
    """
    program = _program(core.ClosedJaxpr(backward.jaxpr, list(backward.consts)))
    parts = _Parts(program, [True] * backward.gives[0] + [False] * backward.gives[1])
    structures: list[Any] = []

    def early(weights: list[Any], saved: list[Any], seeds: list[Any]) -> list[list[Any]]:
        grads, stash = parts.early([*weights, *saved, *seeds, *[None] * backward.takes[3]])
        pending, structure = jax.tree.flatten((saved, seeds, stash))
        structures.append(structure)
        return [grads, pending]

    def late(weights: list[Any], pending: list[Any], sums: list[Any]) -> list[list[Any]]:
        saved, seeds, stash = structures[0].unflatten(pending)
        return [parts.late([*weights, *saved, *seeds, *sums], stash)]

    weights, saved, seeds, sums = backward.inputs
    first = Piece.trace(early, weights, saved, seeds)
    return hand_over(first, Piece.trace(late, weights, first.outputs[1], sums))


def _program(jaxpr: Any) -> Program:
    flattener = Flattener()
    inputs = [Value(var.aval) for var in _compat.open_jaxpr(jaxpr)[0].invars]
    outputs = flattener.inline(jaxpr, inputs, Context())
    return Program(inputs, flattener.nodes, outputs)


class _Parts:
    """A program, divided by which of its outputs are wanted early. Effects all happen early."""

    def __init__(self, program: Program, is_early: Sequence[bool]) -> None:
        self._program, self._is_early = program, is_early
        self._loops: dict[Node, _Loop] = {}
        self._early_nodes: list[Node] = []
        needed = set(picked(program.outputs, is_early))
        for node in reversed(program.nodes):
            wanted = [value in needed for value in node.outputs]
            if not any(wanted) and not purity.has_effect(node.eqn):
                continue
            self._early_nodes.insert(0, node)
            if node.name == "scan" and not all(wanted):
                self._loops[node] = _Loop(node, wanted)
                needed.update(picked(node.inputs, self._loops[node].early_reads))
            else:
                needed.update(node.inputs)
        self.early_reads = [value in needed for value in program.inputs]

        made = {value: None for node in self._early_nodes for value in self._early_outputs(node)}
        self._late_outputs = picked(program.outputs, [not flag for flag in is_early])
        self._late_nodes: list[Node] = []
        needed = set(self._late_outputs)
        for node in reversed(program.nodes):
            if any(value in needed and value not in made for value in node.outputs):
                self._late_nodes.insert(0, node)
                loop = self._loops.get(node)
                needed.update(picked(node.inputs, loop.late_reads) if loop else node.inputs)
            elif node.name in primitives.VIEWS and not needed.isdisjoint(node.outputs):
                # What it shows is no larger, and may be held already.
                self._late_nodes.insert(0, node)
                needed.update(node.inputs)
                del made[node.outputs[0]]
        self.late_reads = [value in needed for value in program.inputs]
        self._stashed = [value for value in made if value in needed]

    def _early_outputs(self, node: Node) -> list[Value]:
        loop = self._loops.get(node)
        return picked(node.outputs, loop.is_early) if loop else node.outputs

    def early(self, inputs: Sequence[Any]) -> tuple[list[Any], Any]:
        """Returns the early outputs and a stash. An input that is not read may be None."""
        scope = Scope(zip(self._program.inputs, inputs, strict=True))
        stashes = {}
        for node in self._early_nodes:
            if loop := self._loops.get(node):
                results, stashes[node] = loop.early(_read(scope, node, loop.early_reads))
            else:
                results = list(bind(node, scope.read(node.inputs)))
            scope.update(zip(self._early_outputs(node), results, strict=True))
        stash = scope.read(self._stashed), [stashes.get(node) for node in self._late_nodes]
        return scope.read(picked(self._program.outputs, self._is_early)), stash

    def late(self, inputs: Sequence[Any], stash: Any) -> list[Any]:
        scope = Scope(zip(self._program.inputs, inputs, strict=True))
        scope.update(zip(self._stashed, stash[0], strict=True))
        for node, own in zip(self._late_nodes, stash[1], strict=True):
            if loop := self._loops.get(node):
                results = loop.late(_read(scope, node, loop.late_reads), own)
                scope.update(zip(picked(node.outputs, loop.is_late), results, strict=True))
            else:
                scope.update(zip(node.outputs, bind(node, scope.read(node.inputs)), strict=True))
        return scope.read(self._late_outputs)


def _read(scope: Scope, node: Node, mask: Sequence[bool]) -> list[Any]:
    return [scope[value] if read else None for value, read in zip(node.inputs, mask, strict=True)]


class _Loop:
    """A scan as two scans. Each carries its own carries, and has None for the other's."""

    def __init__(self, node: Node, wanted: list[bool]) -> None:
        self._node = node
        first, count = _compat.scan_counts(node.eqn)
        self._counts = first, count, len(node.inputs) - first - count
        body = _program(node.eqn.params["jaxpr"])
        while True:
            self._body = _Parts(body, wanted)
            read = self._body.early_reads[first : first + count]
            self._early_carries = [a or b for a, b in zip(wanted, read, strict=False)]
            if self._early_carries == wanted[:count]:
                break
            wanted = self._early_carries + wanted[count:]
        self.is_early, self.is_late = wanted, [not flag for flag in wanted]
        self.early_reads: list[bool] = list(self._body.early_reads)
        self.late_reads: list[bool] = list(self._body.late_reads)
        # The late scan cannot follow an early carry, so those that it reads are stacked for it.
        self._stacked = [
            a and b for a, b in zip(wanted[:count], self.late_reads[first:], strict=False)
        ]
        self.early_reads[first : first + count] = self.is_early[:count]
        self.late_reads[first : first + count] = self.is_late[:count]

    def early(self, inputs: Sequence[Any]) -> tuple[list[Any], Any]:
        def body(consts: list[Any], carry: list[Any], rows: list[Any], _: None) -> Any:
            outputs, stash = self._body.early([*consts, *carry, *rows])
            return outputs, (picked(carry, self._stacked), stash)

        return self._scan(body, self.is_early, inputs, None)

    def late(self, inputs: Sequence[Any], stash: Any) -> list[Any]:
        def body(consts: list[Any], carry: list[Any], rows: list[Any], stash: Any) -> Any:
            own = picked(carry, [not flag for flag in self._stacked])
            carry = merged(self._stacked, stash[0], own)
            return self._body.late([*consts, *carry, *rows], stash[1]), None

        return self._scan(body, self.is_late, inputs, stash)[0]

    def _scan(
        self, body: Any, gives: list[bool], inputs: Sequence[Any], stash: Any
    ) -> tuple[list[Any], Any]:
        consts, carry, arrays = grouped(inputs, self._counts)
        own = gives[: len(carry)]

        def iterate(carry: list[Any], rows: Any) -> tuple[list[Any], Any]:
            outputs, stash = body(consts, merged(own, carry, [None] * len(own)), *rows)
            return outputs[: len(carry)], (outputs[len(carry) :], stash)

        params = self._node.eqn.params
        with as_written(self._node):
            carry, (stacked, stash) = jax.lax.scan(
                iterate,
                picked(carry, own),
                (arrays, stash),
                params["length"],
                params["reverse"],
                params["unroll"],
            )
        return [*carry, *stacked], stash
