"""Folds each pass over a region into one op, which runs on a part of an axis at a time.

The wide arrays then exist only as **tiles**. None is saved: a later pass makes its own again,
unless it is in the same op.
"""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence, Set
from itertools import groupby

from jax.extend import core

from jaxmem._graph import (
    comparisons,
    primitives,
    regions,
    tile_sums,
)
from jaxmem._graph.program import Node, Program, Value
from jaxmem._graph.regions import Region
from jaxmem._graph.shardings import Split
from jaxmem._graph.tile_cuts import Cut
from jaxmem._graph.tile_sums import Sum
from jaxmem._planner import editions
from jaxmem._planner.graph import Kind, Tiling

_tiles_p = core.Primitive("tiles")  # It only names the op, and is never bound.


@dataclasses.dataclass(eq=False, kw_only=True)
class Tiled(Node):
    whole: Program
    """What it runs, with the shapes of all the tiles together."""
    seed: Node
    """Its region's first matmul."""
    again: Set[Node]
    """Those of its nodes that belong to an earlier pass."""
    cut: Cut
    kind: Tiling
    sums: Mapping[Value, Sum]
    gathered: Mapping[Value, Split]


class Folding:
    """A program, and the stretches of it that are replaced so far."""

    def __init__(self, program: Program, phase: Mapping[Node, int], kind: Tiling) -> None:
        self._program, self._phase, self._kind = program, dict(phase), kind
        self._wiring, self._outputs = regions.Wiring(program), set(program.outputs)
        self._replaced: dict[int, list[Node]] = {}  # What stands at each of those positions.
        self._spare: set[Node] = set()  # Those that stay only if something else reads them.

    def _groupings(self, region: Region) -> list[list[list[Node]]]:
        """Its nodes by the op that they would be in, the best way first.

        A loss's cotangent seldom depends on other rows, so both passes over logits can be one op.
        """
        nodes = sorted(region.own, key=self._wiring.position.__getitem__)
        passes = [list(members) for _, members in groupby(nodes, self._phase.get)]
        return [[nodes], passes] if region.on_logits and len(passes) == 2 else [passes]

    def _span(self, nodes: Sequence[Node]) -> range:
        return range(self._wiring.position[nodes[0]], self._wiring.position[nodes[-1]] + 1)

    def overlaps(self, region: Region) -> bool:
        """Whether one of its ops would be in a stretch that is replaced, which rules out `add`."""
        spans = map(self._span, self._groupings(region)[0])
        return any(at in self._replaced for span in spans for at in span)

    def add(self, region: Region, cut: Cut) -> bool:
        """Does nothing, and says so, unless all of the region's passes can be folded."""
        leaving = self.leaving(region)
        if any(region.is_wide(value) or value.has_pending_sum for value in leaving):
            return False
        if region.edition >= editions.BIASES and self._leaves_in_parts(region, leaving):
            return False
        if not (region.on_logits or all(map(primitives.is_float, leaving))):
            return False
        return any(self._add(groups, region, leaving, cut) for groups in self._groupings(region))

    def _leaves_in_parts(self, region: Region, leaving: set[Value]) -> bool:
        """Whether its first pass gives others as much as a wide array, as a gate's halves are."""
        first = (n.outputs[0] for n in region.own if self._phase[n] == self._phase[region.seed])
        size = sum(value.aval.size for value in leaving.intersection(first))
        return 2 * size > region.seed.outputs[0].aval.size

    def _add(
        self, groups: Iterable[Sequence[Node]], region: Region, leaving: Set[Value], cut: Cut
    ) -> bool:
        replaced: dict[int, list[Node]] = {}
        moved: dict[Node, int] = {}
        for nodes in groups:
            span, phase = self._span(nodes), self._phase[nodes[-1]]
            tiled = self._tiled(nodes, region, leaving, cut)
            parts = self._around(tiled, self._program.nodes[span.start : span.stop], region)
            if parts is None or not all(_is_sound(node, region) for node in tiled):
                return False
            before, after = parts
            moved |= dict.fromkeys([*tiled, *after], phase)
            replaced |= {at: [*before, *tiled, *after] if at == span[-1] else [] for at in span}
        self._replaced |= replaced
        self._phase |= moved
        self._spare |= region.own | region.borrowed
        return True

    def leaving(self, region: Region) -> set[Value]:
        """The region's values that others read, perhaps through views."""
        return {
            primitives.base(value)
            for node in region.own
            for value in node.outputs
            if value in self._outputs or not region.own.issuperset(self._wiring.readers[value])
        }

    def _tiled(
        self, members: Sequence[Node], region: Region, leaving: Set[Value], cut: Cut
    ) -> list[Tiled]:
        """The op for `members`, unless they only prepare for a later pass.

        It reads what an earlier pass gave to others, unless a tie hangs on that, and makes all
        else again.
        """
        results = [node.outputs[0] for node in members if node.outputs[0] in leaving]
        if not results:
            return []
        inputs: list[Value] = []
        nodes: list[Node] = []
        given = leaving - {*results} - _compared_in(region)
        waiting, seen = list(results), set(results)
        for value in waiting:
            node = self._wiring.maker.get(value)
            is_ours = node in region.own and value not in given
            if node and (is_ours or _is_made_inside(node, region, cut)):
                nodes.append(node)
                waiting += (new := [v for v in dict.fromkeys(node.inputs) if v not in seen])
                seen.update(new)
            else:
                inputs.append(value)
        nodes.sort(key=self._wiring.position.__getitem__)
        last = members[-1]
        if region.on_logits:  # A metric can come after the gradient, whose level the op has.
            last = max(reversed(members), key=lambda node: node.level)
        eqn = last.eqn.replace(primitive=_tiles_p, params={})
        tiled = Tiled(
            **vars(dataclasses.replace(last, eqn=eqn, inputs=inputs, outputs=results)),
            whole=Program(inputs, nodes, results),
            seed=region.seed,
            again={node for node in nodes if self._phase[node] < self._phase[members[0]]},
            cut=cut,
            kind=self._kind,
            sums=tile_sums.find(nodes, cut.axis),
            gathered=tile_sums.gathered(region.seed, inputs, cut.axis),
        )
        return [tiled]

    def _around(
        self, tiled: Sequence[Tiled], stretch: Sequence[Node], region: Region
    ) -> tuple[list[Node], list[Node]] | None:
        """The stretch's other nodes before and after that op. None if it would wait for itself."""
        late = {value for node in tiled for value in node.outputs}
        before, after = [], []
        for node in stretch:
            if node in region.own and node.name not in primitives.VIEWS:
                continue
            if late.isdisjoint(node.inputs):
                before.append(node)
                continue
            if self._phase[node] < self._phase[stretch[-1]]:  # Such as the mean of the losses.
                can_wait = primitives.kind(node) < Kind.HEAVY or node.name.startswith("psum")
            else:
                can_wait = region.on_logits or not node.joint
            if not (node.is_function and can_wait):
                return None
            after.append(node)
            late.update(node.outputs)
        is_circular = any(not late.isdisjoint(node.inputs) for node in tiled)
        return None if is_circular else (before, after)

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


def _is_made_inside(node: Node, region: Region, cut: Cut) -> bool:
    """A mask that is the same for all tiles is made once, before them."""
    if node not in region.borrowed:
        return False
    (value,) = node.outputs
    return value in cut.axis or region.is_wide(value) or node.name in primitives.VIEWS


def _compared_in(region: Region) -> set[Value]:
    if region.edition < editions.TILED_TIES:
        return set()
    return {v for chain in comparisons.chains(Program([], [*region.own], [])) for v in chain[1:]}


def _is_sound(tiled: Tiled, region: Region) -> bool:
    """No node may read a sum before it is complete, and no choice may be made twice."""
    whole = tiled.whole
    if any(value in tiled.sums for node in whole.nodes for value in node.inputs):
        return False
    if tiled.again and not all(regions.may_run_twice(node, region) for node in whole.nodes):
        return False
    # The planner sees no tie in here. It might recompute an `x` outside, and save its `max(x)`.
    made = {node.outputs[0] for node in whole.nodes}
    is_closed = all(made.issuperset(chain[1:]) for chain in comparisons.chains(whole))
    return is_closed and not comparisons.thresholds(whole)
