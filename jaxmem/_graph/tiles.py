"""Folds each pass over a region into one op, which runs on a part of a batch axis at a time.

The wide arrays then exist only as **tiles**. None is saved: a later pass makes its own again. No
sum is split, so each element is computed as it was written.
"""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from itertools import groupby
from typing import NamedTuple

from jax.extend import core

from jaxmem._graph import axes, primitives, regions
from jaxmem._graph.program import Node, Program, Value
from jaxmem._graph.regions import Region

_tiles_p = core.Primitive("tiles")  # It only names the op, and is never bound.


@dataclasses.dataclass(eq=False, kw_only=True)
class Tiled(Node):
    whole: Program
    """What it runs, with the shapes of all the tiles together."""
    again: Set[Node]
    """Those of its nodes that belong to an earlier pass."""
    axis: Mapping[Value, int]
    """Where each value is cut. Any other is the same for all tiles."""
    count: int


class _Cut(NamedTuple):
    axis: Mapping[Value, int]
    tiles: int


def least_bytes(platform: str) -> int:
    """Of a tile. On a GPU, a smaller one's kernels would not long outlast their start."""
    return 2**21 if platform == "cpu" else 2**27


def may_apply(program: Program, platform: str) -> bool:
    """Whether it has a region, at any depth. That is quicker to find than to `fold` it."""
    least = least_bytes(platform)
    return any(next(regions.find(part, least), None) for part in program.walk())


def fold(
    program: Program, phase: dict[Node, int], platform: str, is_barred: Callable[[Value], bool]
) -> tuple[Program, dict[Node, int]]:
    """Returns copies. The same values are there or inside, but a value's `node` may not be.

    A region stays as it is if it makes a value that `is_barred`.
    """
    least = least_bytes(platform)
    found = list(regions.find(program, least))
    if not found:
        return program, phase
    folding, taken = _Folding(program, phase), set[Node]()
    for region in found:
        is_free = not any(is_barred(node.outputs[0]) for node in region.own)
        if is_free and taken.isdisjoint(region.own) and (cut := _cut(region, least)):
            taken |= region.own
            if folding.overlaps(region):
                folding = _Folding(*folding.result())
            folding.add(region, cut)
    return folding.result()


def _cut(region: Region, least: int) -> _Cut | None:
    """Along the batch axis that gives the most tiles. That has to be whole on each device."""
    (start,), (_, (batch, _)) = region.seed.outputs, region.seed.eqn.params["dimension_numbers"]
    most = max(node.outputs[0].nbytes for node in region.own) // least
    options = []
    for first in range(len(batch)):
        axis = axes.follow(region.own | region.borrowed, start, first)
        if axis is None or not all(node.outputs[0] in axis for node in region.own):
            continue
        if all(value.shape[at] == value.aval.shape[at] for value, at in axis.items()):
            common = math.gcd(*(value.shape[at] for value, at in axis.items()))
            options += [_Cut(axis, n) for n in range(2, min(most, common) + 1) if not common % n]
    return max(options, key=lambda cut: cut.tiles, default=None)


class _Folding:
    """A program, and the stretches of it that are replaced so far."""

    def __init__(self, program: Program, phase: Mapping[Node, int]) -> None:
        self._program, self._phase = program, dict(phase)
        self._wiring, self._outputs = regions.Wiring(program), set(program.outputs)
        self._replaced: dict[int, list[Node]] = {}  # What stands at each of those positions.
        self._spare: set[Node] = set()  # Those that stay only if something else reads them.

    def _passes(self, region: Region) -> Iterator[tuple[list[Node], range]]:
        """Its nodes in each phase, and the positions from the first of those to the last."""
        position = self._wiring.position
        for _, members in groupby(sorted(region.own, key=position.__getitem__), self._phase.get):
            nodes = list(members)
            yield nodes, range(position[nodes[0]], position[nodes[-1]] + 1)

    def overlaps(self, region: Region) -> bool:
        """Whether one of its passes is in a stretch that is replaced, which rules out `add`."""
        return any(at in self._replaced for _, span in self._passes(region) for at in span)

    def add(self, region: Region, cut: _Cut) -> None:
        """Does nothing unless all of the region's passes can be folded."""
        leaving = self._leaving(region)
        if any(
            region.is_wide(v) or v.has_pending_sum or not primitives.is_float(v) for v in leaving
        ):
            return
        replaced: dict[int, list[Node]] = {}
        for nodes, span in self._passes(region):
            tiled = self._tiled(nodes, region, leaving, cut)
            stretch = _around(tiled, self._program.nodes[span.start : span.stop], region.own)
            if stretch is None:
                return
            replaced |= {at: stretch if at == span[-1] else [] for at in span}
        self._replaced |= replaced
        self._spare |= region.own | region.borrowed

    def _leaving(self, region: Region) -> set[Value]:
        """The region's values that others read, perhaps through views."""
        return {
            primitives.base(value)
            for node in region.own
            for value in node.outputs
            if value in self._outputs or not region.own.issuperset(self._wiring.readers[value])
        }

    def _tiled(
        self, members: Sequence[Node], region: Region, leaving: Set[Value], cut: _Cut
    ) -> list[Tiled]:
        """The op for one pass's `members`, unless they only prepare for a later pass.

        It reads what an earlier pass gave to others, and makes all else again.
        """
        results = [node.outputs[0] for node in members if node.outputs[0] in leaving]
        if not results:
            return []
        inputs: list[Value] = []
        nodes: list[Node] = []
        waiting, seen = list(results), set(results)
        for value in waiting:
            node = self._wiring.maker.get(value)
            is_ours = node in region.own and (value in results or value not in leaving)
            if node and (is_ours or node in region.borrowed):
                nodes.append(node)
                waiting += (new := [v for v in dict.fromkeys(node.inputs) if v not in seen])
                seen.update(new)
            else:
                inputs.append(value)
        nodes.sort(key=self._wiring.position.__getitem__)
        last = members[-1]
        eqn = last.eqn.replace(primitive=_tiles_p, params={})
        tiled = Tiled(
            **vars(dataclasses.replace(last, eqn=eqn, inputs=inputs, outputs=results)),
            whole=Program(inputs, nodes, results),
            again={node for node in nodes if self._phase[node] < self._phase[last]},
            axis=cut.axis,
            count=cut.tiles,
        )
        self._phase[tiled] = self._phase[last]
        return [tiled]

    def result(self) -> tuple[Program, dict[Node, int]]:
        nodes = [
            n for at, old in enumerate(self._program.nodes) for n in self._replaced.get(at, [old])
        ]
        needed, live = set(self._outputs), []
        for node in reversed(nodes):
            if node not in self._spare or node.outputs[0] in needed:
                needed.update(node.inputs)
                live.append(node)
        phase = {node: self._phase[node] for node in reversed(live)}
        return Program(self._program.inputs, list(phase), self._program.outputs), phase


def _around(tiled: Sequence[Tiled], stretch: Iterable[Node], own: Set[Node]) -> list[Node] | None:
    """The stretch with that op in the place of its `own`. None if the op would wait for itself."""
    late = {value for node in tiled for value in node.outputs}
    before, after = [], []
    for node in stretch:
        if node in own and node.name not in primitives.VIEWS:
            continue
        if late.isdisjoint(node.inputs):
            before.append(node)
        elif node.is_function and not node.joint:
            after.append(node)
            late.update(node.outputs)
        else:
            return None
    is_circular = any(not late.isdisjoint(node.inputs) for node in tiled)
    return None if is_circular else [*before, *tiled, *after]
