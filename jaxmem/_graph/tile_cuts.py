"""Chooses the axis along which a region is cut into tiles, and their size."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Set
from typing import NamedTuple

from jaxmem._graph import axes, tile_sums
from jaxmem._graph.program import Value
from jaxmem._graph.regions import Region

_WORTH_SUMS = 4  # Times their bytes that the widest array must have.
_WORTH_A_REST = 2  # Times the tiles that would divide evenly. The rest is compiled apart.


@dataclasses.dataclass(frozen=True)
class Cut:
    axis: Mapping[Value, int]
    """Where each value is cut. Any other is the same for all tiles, or is a sum over them."""
    blocks: int
    """How many devices share the axis. A tile has a part of each one's block."""
    units: int
    """Into how many equal parts each value's blocks divide. Reshapes give them other extents."""
    size: int
    """The units in a tile. Any that are left over make a smaller one."""
    sums: float
    """The bytes of the sums over the tiles, as a share of the widest array's."""

    @property
    def count(self) -> int:
        """Of the whole tiles."""
        return self.units // self.size


class Least(NamedTuple):
    """How large a tile has to be."""

    nbytes: int
    over_sums: int
    """Times the bytes of the sums, all of which each tile reads and writes."""


def choose(region: Region, least: Least, barred: Set[Value]) -> Cut | None:
    """The one that gives the most tiles, and cuts no `barred` value.

    On scores, an axis counts for half where its sums set the size of a tile.
    """

    def is_allowed(cut: Cut) -> bool:
        return cut.axis.keys().isdisjoint(barred)

    def merit(cut: Cut) -> tuple[float, bool, int]:
        is_even = not cut.units % cut.size
        gain = cut.count / (1 if region.on_logits else 1 + cut.count * cut.sums * least.over_sums)
        return gain / (1 if is_even else _WORTH_A_REST), is_even, -cut.blocks

    (start,), (_, (batch, _)) = region.seed.outputs, region.seed.eqn.params["dimension_numbers"]
    firsts = range(start.aval.ndim if region.splits_sums else len(batch))
    long = (first for first in firsts if start.aval.shape[first] > 1)
    options = (cut for first in long for cut in _along(first, region, least))
    if region.splits_sums and not region.on_logits:  # Stored plans fix the others' choice.
        options = (cut for cut in options if is_allowed(cut))
    best = max(options, key=merit, default=None)
    return best if best and is_allowed(best) else None


def _along(first: int, region: Region, least: Least) -> Iterator[Cut]:
    """That axis of the seed's result. Unless it `splits_sums`, it is whole on each device."""
    (start,), made = region.seed.outputs, [node.outputs[0] for node in region.own]
    axis = axes.follow(region.own | region.borrowed, start, first, region.edition)
    if axis is None:
        return
    sums = tile_sums.find(region.own, axis)
    if not region.on_logits and any(v in sums for node in region.own for v in node.inputs):
        return  # As a softmax does along the keys.
    blocks = start.aval.shape[first] // start.shape[first] if region.splits_sums else 1
    units, rest = divmod(math.gcd(*(v.aval.shape[at] for v, at in axis.items())), blocks)
    if rest or any(v.aval.shape[at] // v.shape[at] not in (1, blocks) for v, at in axis.items()):
        return
    widest, running = max(v.nbytes for v in made), sum(each.nbytes for each in sums.values())
    if widest < _WORTH_SUMS * running or any(v not in axis and v not in sums for v in made):
        return
    for count in range(2, min(widest // max(least.nbytes, least.over_sums * running), units) + 1):
        cut = Cut(axis, blocks, units, math.ceil(units / count), running / widest)
        if cut.count > 1 and (region.splits_sums or not units % count):
            yield cut
