"""What the planner is given. Values are numbered, and sizes are for one device."""

import dataclasses
import enum
import functools
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from jaxmem._planner import editions

Form = tuple[int, ...]
"""A shape for an array. Each of its axes is made of this many of the array's own."""


class Tiling(enum.Flag):
    """Which wide arrays exist only a tile at a time."""

    NONE = 0
    SCORES = enum.auto()
    FINE_SCORES = enum.auto()
    """In the place of `SCORES`: smaller and slower tiles, which make dropout and biases too."""
    LOGITS = enum.auto()


class Kind(enum.IntEnum):
    """How XLA treats an op when it fuses."""

    CHEAP = 0  # Melts into all of its consumers.
    DEAR = 1  # Melts into its consumer, if there is only one.
    REDUCE = 2  # Its producers melt into it.
    HEAVY = 3  # Stands alone: a matmul, a loop, anything unknown.


@dataclasses.dataclass(frozen=True, eq=False)
class Op:
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    kind: Kind
    seconds: float
    phase: int = 0
    """Rises where a backward pass begins. A value is recomputed only for a later phase."""
    flops: float = 0
    least_seconds: float = 0
    """What is left of `seconds` if fusion spares it all reading and writing."""
    workspace: int = 0
    pure: bool = True
    """Whether it may be dropped when nothing reads its results."""
    repeatable: bool = True
    tail: bool = False
    """Part of the update after the last gradient, so free to run as soon as it can."""
    closes: bool = False
    """Whether it ends its stage, though it is not heavy."""
    opens: bool = False
    """Whether it begins a stage."""
    overwrites: bool = False
    """Whether it can write over its first input, though it is heavy."""
    brings: tuple[int, ...] = ()
    """Ops that have to be recomputed if this one is."""
    is_tied: bool = False
    """Whether one pass must not read it from two reruns: its last bit counts, or it is slow."""
    label: int = 0
    """Names the op in stored plans."""
    source: Any = dataclasses.field(default=None, compare=False)
    """What the op stands for. The planner does not look at it."""


class Step(NamedTuple):
    """One run of an op. A first run's buffers have their values' numbers; a rerun's are new."""

    op: int
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    phase: int
    again: bool = False


@dataclasses.dataclass(frozen=True, eq=False)
class Pair:
    """A forward loop and the backward loop that reads what it saves.

    A body is one iteration of both, joined at its `turn`. All that is saved passes between the two
    ops as one value, `bundle`. A `shard_map` or a `cond` and its transpose are a pair of length 1.
    """

    forward: int
    backward: int
    bundle: int
    bodies: tuple["Graph", ...]
    length: int
    carry_bytes: int
    outer: dict[int, tuple[int, ...]]
    """For each input of a body that the backward loop may read again, its source outside."""
    is_choice: bool = False
    """Whether just one of the bodies runs. Otherwise there is only one."""
    unroll: int = 1
    """How many iterations the user has asked for in each trip."""

    @functools.cached_property
    def bulk(self) -> int:
        """The bytes of all the values in its largest body."""
        return max(sum(body.sizes) for body in self.bodies)


@dataclasses.dataclass(frozen=True, eq=False)
class Nest:
    """An op whose bodies each hold a forward and a backward pass of their own."""

    op: int
    bodies: tuple["Graph", ...]
    trips: int


class Demands(NamedTuple):
    """What the user's rules have settled. An op whose result must be saved is not repeatable."""

    recompute: frozenset[int] = frozenset()
    offload: frozenset[int] = frozenset()
    derive: frozenset[int] = frozenset()
    """Cheap ops on offloaded values, which are recomputed if recomputing is allowed."""


@dataclasses.dataclass(frozen=True, eq=False)
class Graph:
    ops: Sequence[Op]
    sizes: Sequence[int]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    movable: frozenset[int]
    """The values that can be offloaded."""
    resident: frozenset[int] = frozenset()
    """The inputs and outputs whose memory is counted outside this graph."""
    lasting: frozenset[int] = frozenset()
    """The inputs that a later phase can read at no cost."""
    sliced: frozenset[int] | None = None
    """In a scan's body, the inputs that wait in their stacks. None if its loop slices them all."""
    stacked: frozenset[int] = frozenset()
    """In a scan's body, the outputs that go into their stacks as soon as they are made."""
    donated: frozenset[int] = frozenset()
    unfused: frozenset[int] = frozenset()
    """The values that reach memory whatever reads them."""
    intact: frozenset[int] = frozenset()
    """The values that no op writes over."""
    copied: frozenset[int] = frozenset()
    """The views that are copied for a loop. They write over nothing."""
    melted: frozenset[int] = frozenset()
    """The results of heavy ops that pass no barrier, and so need not reach memory."""
    unsummed: frozenset[int] = frozenset()
    """The partial sums that pass no barrier, so that one collective can serve several."""
    trailing: frozenset[int] = frozenset()
    """The values that skip the barrier after their section, so that their all-reduce overlaps."""
    forms: Mapping[int, Form] = dataclasses.field(default_factory=dict)
    """The values that pass a barrier in another shape."""
    epilogues: frozenset[tuple[int, int]] = frozenset()
    """A matmul, and an op on its result that XLA can run in the same kernel."""
    row_bytes: Mapping[int, int] = dataclasses.field(default_factory=dict)
    """The values whose saving splits a kernel, and the bytes that are then read once more."""
    demands: Demands = dataclasses.field(default_factory=Demands)
    turn: int | None = None
    """In a pair's body, the op that takes the forward results and gives the backward inputs."""
    pairs: tuple[Pair, ...] = ()
    nests: tuple[Nest, ...] = ()
    byte_seconds: float = 0
    """The time to read or to write a byte."""
    overlap_seconds: float = 0
    """Of the collectives that run beside other work, unless each stage has its barrier."""
    cache_bytes: int = 0
    """So many of the bytes last written take no such time."""
    trip_seconds: float = 0
    """What a loop itself takes for an iteration."""
    launch_seconds: float = 0
    """What a kernel takes to start, in a scan's body of so small ops that this decides its time."""
    hot_bytes: float = math.inf
    """What a scan's iteration keeps beyond this is copied to and from its stack through memory."""
    spot_bytes: int = 0
    """A smaller copy is made by the thread that computes."""
    on_cpu: bool = False
    """There, XLA melts less into reductions, and starts each op as early as it can."""
    joins_stages: bool = False
    """Whether it gains from running in sections, with fewer barriers."""
    fuses_freely: bool = False
    """Whether a dear op melts into several readers too, and a fusion writes over any operand."""
    spares_branches: bool = True
    """Whether the branches of a long elementwise function are kept out of memory."""
    finishes_functions: bool = True
    """Whether a few branches are too, where their stage is about to end in any case."""
    wide_floats: frozenset[int] = frozenset()
    """The values of 32 bits or more for each element, if `fuses_norms`."""
    fuses_norms: bool = False
    """Whether a norm's wide steps are kept out of memory: its gradient is parted only where it is
    narrow, and its input waits in the place of its copy in float32."""
    own_tiling: Tiling = Tiling.NONE
    """That of its own ops."""
    edition: int = editions.LATEST
    values: Sequence[Any] = dataclasses.field(default=(), compare=False)
    """What each value stands for. The planner does not look at it."""

    @functools.cached_property
    def producer(self) -> dict[int, int]:
        return {value: index for index, op in enumerate(self.ops) for value in op.outputs}

    @property
    def has_row_statistics(self) -> bool:
        bodies = (body for loop in self.pairs + self.nests for body in loop.bodies)
        return bool(self.row_bytes) or any(body.has_row_statistics for body in bodies)

    @property
    def tiling(self) -> Tiling:
        """At any depth."""
        bodies = (body for loop in self.pairs + self.nests for body in loop.bodies)
        return functools.reduce(Tiling.__or__, (body.tiling for body in bodies), self.own_tiling)

    @property
    def has_scans(self) -> bool:
        """Whether it has a pair of several iterations, at any depth."""
        bodies = (body for loop in self.pairs + self.nests for body in loop.bodies)
        return any(pair.length > 1 for pair in self.pairs) or any(b.has_scans for b in bodies)

    def waits(self, value: int, reader: int) -> bool:
        """Whether this op reads the value in a later phase, for which it could be recomputed."""
        op, maker = self.ops[reader], self.producer.get(value)
        made_in = 0 if maker is None else self.ops[maker].phase
        return made_in < op.phase and not op.tail and reader != self.turn

    @functools.cached_property
    def waiting(self) -> frozenset[int]:
        """The values that some op reads after such a wait."""
        reads = ((v, at) for at, op in enumerate(self.ops) for v in op.inputs)
        return frozenset(value for value, at in reads if self.waits(value, at))

    @functools.cached_property
    def last_read(self) -> dict[int, int]:
        """The last op that reads a value with no such wait. Lasting values are left out."""
        reads = ((v, at) for at, op in enumerate(self.ops) for v in op.inputs)
        return {v: at for v, at in reads if v not in self.lasting and not self.waits(v, at)}

    @functools.cached_property
    def elementwise(self) -> frozenset[int]:
        """The ops that can melt into others, and whose results need not agree with each other."""
        light = (at for at, op in enumerate(self.ops) if op.kind <= Kind.DEAR and not op.is_tied)
        return frozenset(at for at in light if len(self.ops[at].outputs) == 1)

    @functools.cached_property
    def numbers(self) -> dict[Any, int]:
        return {value: number for number, value in enumerate(self.values)}


def outline(part: Any) -> Hashable:
    """All that the planner sees of a graph or its parts. Equal outlines get equal plans."""
    if dataclasses.is_dataclass(part):
        return tuple(outline(getattr(part, f.name)) for f in dataclasses.fields(part) if f.compare)
    if isinstance(part, Mapping):
        return frozenset(part.items())
    return tuple(map(outline, part)) if isinstance(part, list | tuple) else part


@dataclasses.dataclass(frozen=True)
class Link:
    """The cost of a copy to or from the device."""

    bytes_per_second: float
    call_seconds: float
    exposed: float
    """The share of a copy's time that is taken from compute even when the two overlap."""
    lead: float = 1.5
    """A copy's window is this much longer than its estimated time, if memory allows."""
    prefetch_in_loops: bool = True
    """Whether a loop can fetch for its next iteration."""


@dataclasses.dataclass(frozen=True)
class Means:
    """What a plan may do."""

    recompute: bool
    link: Link | None
    restacks: bool = True
    """Whether what a pair offloads can be stacked by a scan around that pair."""
    loosens: bool = False
    """Whether a body with `launch_seconds` may run without barriers, and stages may be joined."""
    divides: bool = True
    """Whether a scan may be split into ranges with plans of their own, or run in chunks."""
    splits_leanest: bool = True
    """Whether a scan is split for a lower peak too, where no split fits."""
    unrolls_chunks: bool = True
    """Whether a scan's short chunks may be unrolled."""
