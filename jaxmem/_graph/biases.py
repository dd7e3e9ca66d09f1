"""Gives each layer its own gradient of a bias that all of them add to their scores.

JAX adds up the layers' cotangents at the bias's size, and only then takes the sum back to the few
weights that it was made of. That way back is linear, so each layer can take it alone, in tiles.
"""

import collections
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

from jaxmem._graph import numbers, primitives, regions, scores
from jaxmem._graph.program import Node, Program, Value
from jaxmem._planner import editions

_LINEAR = primitives.names(
    "broadcast_in_dim convert_element_type dot_general mul neg reduce_sum reshape "
    "sharding_constraint slice squeeze transpose"
)


class _Bias(NamedTuple):
    """How its gradient is made."""

    terms: list[Value]
    """One from each layer, in the program's order."""
    additions: list[Node]
    """The first gives the sum of them all."""
    way: list[Node]
    """From that sum to a small array."""
    views: list[Node]
    """What else the way needs, and is not yet there with the first term."""


def is_any_shared(program: Program, least_bytes: int) -> bool:
    """`least_bytes` is as for `scores.find`."""
    return any(_Sums(program, dict.fromkeys(program.nodes, 0), least_bytes).biases())


def separate(
    program: Program, phase: Mapping[Node, int], least_bytes: int
) -> tuple[Program, dict[Node, int]]:
    """Returns copies, as `aliases.rename` does."""
    sums, gone = _Sums(program, phase, least_bytes), set[Node]()
    after: dict[Node, list[Node]] = collections.defaultdict(list)
    for bias in sums.biases():
        gone.update(bias.additions, bias.way, bias.views)
        after[sums.maker[bias.terms[0]]] += bias.views
        for term, nodes in zip(bias.terms, _for_each_term(bias), strict=True):
            after[sums.maker[term]] += nodes
    placed: dict[Node, int] = {}
    for old in program.nodes:
        placed |= dict.fromkeys(after[old] if old in gone else [old, *after[old]], phase[old])
    return Program(program.inputs, list(placed), program.outputs), placed


class _Sums(regions.Wiring):
    """The sums of large cotangents that come from several layers."""

    def __init__(self, program: Program, phase: Mapping[Node, int], least_bytes: int) -> None:
        super().__init__(program)
        self._phase, self._least_size = phase, scores.least_bias(program, least_bytes)
        self._uses = program.uses()
        starts = (regions.makes_scores(node, editions.BIASES) for node in program.nodes)
        self._layer = dict(zip(program.nodes, accumulate(starts), strict=True))

    def _joins_layers(self, node: Node) -> bool:
        if node.name != "add_any" or node.outputs[0].aval.size < self._least_size:
            return False
        first, second = map(self.maker.get, node.inputs)
        if not (first and second) or self._layer[first] == self._layer[second]:
            return False
        return self._phase[first] == self._phase[second] == self._phase[node]

    def _only_reader(self, value: Value) -> Node | None:
        readers = self.readers[value]
        return readers[0] if self._uses[value] == len(readers) == 1 else None

    def biases(self) -> Iterator[_Bias]:
        for total in filter(self._joins_layers, self.position):
            if way := self._way_back(total):
                terms, additions = self._terms(total)
                views = self._late_views(total, way, self.maker[terms[0]])
                if views is not None:
                    yield _Bias(terms, additions, way, views)

    def _terms(self, total: Node) -> tuple[list[Value], list[Node]]:
        terms, additions = [], [total]
        for value in (value for node in additions for value in node.inputs):
            if self._only_reader(value) and self._joins_layers(self.maker[value]):
                additions.append(self.maker[value])
            else:
                terms.append(value)
        return sorted(terms, key=lambda term: self.position[self.maker[term]]), additions

    def _way_back(self, total: Node) -> list[Node]:
        """The ops from there to a small array. Empty unless all are linear, with no branch."""
        way, (value,), phase = [], total.outputs, self._phase[total]
        while value.aval.size >= self._least_size:
            node = self._only_reader(value)
            if not (node and _is_linear_in(node, value) and self._phase[node] == phase):
                return []
            way.append(node)
            (value,) = node.outputs
        return way

    def _late_views(self, total: Node, way: Sequence[Node], first: Node) -> list[Node] | None:
        """Those that have to move up for `way` to run after `first`. None if other ops would."""
        waiting, views = [value for node in way for value in node.inputs], set()
        for value in waiting:
            node = self.maker.get(value)
            if node and node not in (total, *way) and self.position[node] > self.position[first]:
                if node.name not in primitives.VIEWS:
                    return None
                views.add(node)
                waiting += node.inputs
        return sorted(views, key=self.position.__getitem__)


def _is_linear_in(node: Node, value: Value) -> bool:
    """`value` is one of its operands, once."""
    if node.name == "scatter-add":
        return value is node.inputs[2] and numbers.of(node.inputs[0]) == 0
    if node.name == "select_n":
        return all(case is value or numbers.of(case) == 0 for case in node.inputs[1:])
    return node.name in _LINEAR and primitives.is_float(node.outputs[0])


def _for_each_term(bias: _Bias) -> Iterator[list[Node]]:
    """For each term, a copy of the way, and the addition of its result to those before."""
    terms, (total, *_), way, _ = bias
    (end,), (var,) = way[-1].outputs, way[-1].eqn.outvars
    addition = total.eqn.replace(invars=[var, var], outvars=[var])
    so_far = None
    for term in terms:
        nodes, copies = [], {total.outputs[0]: term}
        for node in way:
            nodes.append(_with_own_result(node, [copies.get(v, v) for v in node.inputs]))
            copies[node.outputs[0]] = nodes[-1].outputs[0]
        if so_far:
            inputs = [so_far, copies[end]]
            last = dataclasses.replace(total, eqn=addition, inputs=inputs, outputs=[end])
            nodes.append(last if term is terms[-1] else _with_own_result(last, inputs))
        so_far = nodes[-1].outputs[0]
        yield nodes


def _with_own_result(node: Node, inputs: list[Value]) -> Node:
    copy = dataclasses.replace(node, inputs=inputs)
    copy.outputs = [dataclasses.replace(node.outputs[0], node=copy)]
    return copy
