"""A jaxpr with its calls inlined."""

import collections
import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
from jax.extend import core, source_info_util

from jaxmem import _compat


@dataclasses.dataclass(eq=False)
class Value:
    aval: Any
    """None for the bundle that passes between two paired loops."""
    node: "Node | None" = dataclasses.field(default=None, repr=False)  # Or it shows all before it.
    constant: Any = None
    sharding: Any = None
    """Over the mesh axes that are not manual here, if there are any and it is known."""
    names: set[str] = dataclasses.field(default_factory=set)
    """Those given by `checkpoint_name`."""
    enters_checkpoint: bool = False
    number: float | None = None
    """What each element is, if that follows from constants. See `numbers.mark`."""

    @property
    def is_array(self) -> bool:
        return isinstance(self.aval, jax.core.ShapedArray)

    @property
    def shape(self) -> tuple[int, ...]:
        """Of one device's part."""
        if not self.is_array:
            return ()
        shape = self.aval.shape
        return _compat.shard_shape(self.sharding, shape) if self.sharding else shape

    @property
    def nbytes(self) -> int:
        """On one device."""
        if not self.is_array or self.aval.memory_space == jax.memory.Space.Host:
            return 0
        return math.prod(self.shape) * self.aval.dtype.itemsize

    @property
    def has_pending_sum(self) -> bool:
        """Whether its type is `unreduced` or `reduced`. Few ops take one, and its spec cannot be
        indexed."""
        spec = self.aval.sharding.spec
        return bool(spec.unreduced or spec.reduced)

    def can_merge(self, rows: int, batch: int = 0) -> bool:
        """Whether `rows` axes after `batch` can be a matrix's rows, each element on its device."""
        whole, own = self.aval.shape[batch:], self.shape[batch:]
        inner = (axis for axis in range(1, len(whole)) if axis != rows)
        stays = 0 < rows < len(whole) > 2 and all(whole[axis] == own[axis] for axis in inner)
        return stays and not self.has_pending_sum


@dataclasses.dataclass(eq=False)
class Node:
    eqn: core.JaxprEqn
    inputs: list[Value]
    outputs: list[Value]
    stack: source_info_util.NameStack
    """The equation's name stack, after those of the calls that held it."""
    level: int
    """How many transpositions it lies under: 0 in a forward pass."""
    redone: bool = False
    """Whether it is a `jax.checkpoint`'s repeat of forward work."""
    callers: tuple[core.JaxprEqn, ...] = ()
    """The calls that held it, innermost first."""
    outer_scopes: tuple[str, ...] = ()
    """Those of the loops around it."""
    is_function: bool = True
    """See `purity.is_function`."""
    bodies: "tuple[Program, ...]" = ()
    joint: "Joint | None" = None

    @property
    def name(self) -> str:
        return self.eqn.primitive.name

    def with_params(self, **params: Any) -> "Node":
        """A copy whose equation has these in place of its own."""
        return dataclasses.replace(self, eqn=self.eqn.replace(params=self.eqn.params | params))

    @property
    def operands(self) -> list[Value]:
        """The inputs that a body is given: all but a `cond`'s index."""
        return self.inputs[self.name == "cond" :]

    @property
    def inside(self) -> "Sequence[Program]":
        """Its bodies. Those of a pair are with the forward node."""
        if self.joint and self is self.joint.forward:
            return [way.body for way in self.joint.ways]
        return self.bodies

    @property
    def scopes(self) -> list[str]:
        """The `jax.named_scope`s that it was traced in, outermost first."""
        names = [entry.name for entry in self.stack.stack if type(entry).__name__ == "Scope"]
        parts = (part for name in (*self.outer_scopes, *names) for part in name.split("/"))
        # JAX adds scopes of its own, for checkpoints and for each einsum.
        return [
            p for p in parts if p not in ("checkpoint", "rematted_computation") and "->" not in p
        ]


def readers_of(nodes: Iterable[Node]) -> dict[Value, list[Node]]:
    """For any value, those of `nodes` that read it, once for each time that they do."""
    found = collections.defaultdict(list)
    for node in nodes:
        for value in node.inputs:
            found[value].append(node)
    return found


@dataclasses.dataclass(eq=False)
class Program:
    inputs: list[Value]
    nodes: list[Node]
    outputs: list[Value]

    def values(self) -> list[Value]:
        return [*self.inputs, *(value for node in self.nodes for value in node.outputs)]

    def uses(self) -> collections.Counter[Value]:
        """How often each value is an operand or an output."""
        operands = [value for node in self.nodes for value in node.inputs]
        return collections.Counter(operands + self.outputs)

    def walk(self) -> Iterator["Program"]:
        """This program and all those inside it."""
        yield self
        for node in self.nodes:
            for body in node.inside:
                yield from body.walk()


@dataclasses.dataclass(eq=False)
class Joined:
    """A forward and a backward pass that run apart, as a single body.

    The body's inputs are the forward pass's, and its outputs the backward pass's. Between the two
    halves is `turn`, a node that takes the forward results and gives the backward inputs. Saved
    values simply pass it by, so the planner can choose other ones.
    """

    body: Program
    turn: Node


@dataclasses.dataclass(eq=False)
class Joint:
    """A forward `scan`, `shard_map` or `cond`, joined with its backward one.

    Outside, the forward node's last output and the backward node's last input is the bundle.
    """

    ways: tuple[Joined, ...]
    """One for each branch of a `cond`, and otherwise just one."""
    forward: Node
    backward: Node
    results: list[int]
    """Which outputs of the forward equation are left, since something else reads them."""
    operands: list[int]
    """Which operands of the backward equation are left, since they come from elsewhere."""
    passed: dict[int, int]
    """For each of its other operands, the place among the forward equation's and its outputs."""
