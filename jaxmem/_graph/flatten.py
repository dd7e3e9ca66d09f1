"""Inlines a jaxpr's calls, and undoes its checkpoints so that the planner can decide afresh."""

import dataclasses
import functools
from collections.abc import Callable, Container, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core, source_info_util

from jaxmem import _compat
from jaxmem._graph import crops, invariants, lifted_masks, masks, primitives, purity, twins
from jaxmem._graph.program import Node, Program, Value

_CALLS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "closed_call": "call_jaxpr",
    "eval_jaxpr": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}


@dataclasses.dataclass(frozen=True)
class Context:
    """What an equation inherits from the calls around it."""

    stack: source_info_util.NameStack = dataclasses.field(
        default_factory=source_info_util.new_name_stack
    )
    level: int = 0
    redone: bool = False
    callers: tuple[core.JaxprEqn, ...] = ()
    outer_scopes: tuple[str, ...] = ()

    @classmethod
    def inside(cls, node: Node) -> "Context":
        """That of the node's bodies."""
        callers, scopes = (node.eqn, *node.callers), tuple(node.scopes)
        return cls(level=node.level, callers=callers, outer_scopes=scopes)

    def enter(self, eqn: core.JaxprEqn) -> "Context":
        own = eqn.source_info.name_stack
        if not own.stack:
            return self
        text = str(own)
        redone = self.redone or "rematted_computation" in text
        level = self.level + text.count("transpose(")
        return dataclasses.replace(self, stack=self.stack + own, level=level, redone=redone)


class Flattener:
    """Collects nodes, giving equal work on equal operands a single one."""

    def __init__(
        self,
        *,
        unrolls: bool = False,
        merges_conds: bool = False,
        repeats_kernels: bool = True,
        mask_reach: int = 0,
        unmerged: Container[str] = (),
        marks_carries: bool = False,
        sinks_masks: bool = False,
        crops_masks: bool = False,
    ) -> None:
        """The ops that `unmerged` names keep a node each, though they are equal. With
        `marks_carries`, rules take the carries of an unrolled scan for its layers' inputs.
        """
        self.nodes: list[Node] = []
        self._unrolls, self._merges_conds = unrolls, merges_conds
        self._repeats_kernels, self._mask_reach = repeats_kernels, mask_reach
        self._unmerged, self._marks_carries = unmerged, marks_carries
        self._sinks_masks, self._crops_masks = sinks_masks, crops_masks
        self._conds: dict[Value, list[Node]] = {}  # By their index.
        self._rows: dict[Value, list[Value]] = {}  # Of what the unrolled scans have stacked.
        self._known: dict[Hashable, list[Value]] = {}

    def inline(self, jaxpr: Any, operands: Sequence[Value], context: Context) -> list[Value]:
        jaxpr, consts = _compat.open_jaxpr(jaxpr)
        env = dict(zip(jaxpr.invars, operands, strict=True))
        for var, const in zip(jaxpr.constvars, consts, strict=True):
            env[var] = self._constant(id(const), var.aval, const)

        def read(atom: Any) -> Value:
            if not isinstance(atom, core.Literal):
                return env[atom]
            bits = np.asarray(atom.val).tobytes() if np.ndim(atom.val) == 0 else id(atom.val)
            return self._constant(bits, atom.aval, atom.val)

        for eqn in jaxpr.eqns:
            results = self._add(eqn, [read(atom) for atom in eqn.invars], context.enter(eqn))
            env.update(zip(eqn.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def _constant(self, key: Hashable, aval: Any, constant: Any) -> Value:
        return self._known.setdefault((key, aval), [Value(aval, constant=constant)])[0]

    def _add(self, eqn: core.JaxprEqn, inputs: list[Value], context: Context) -> list[Value]:
        name = eqn.primitive.name
        if name in _CALLS:
            context = dataclasses.replace(context, callers=(eqn, *context.callers))
        for value in inputs if name == "remat2" else ():
            value.enters_checkpoint = True
        if name == "scan" and self._unrolls:
            return self._unroll(eqn, inputs, context)
        if name == "scan":
            eqn, inputs = invariants.sink(eqn, inputs, passes_unit_axes=self._mask_reach > 0)
        if name == "scan" and self._sinks_masks:
            eqn, inputs = lifted_masks.sink(eqn, inputs)
        if name == "jit":
            inputs = self._constrain(inputs, eqn.params["in_shardings"], context)
            results = self.inline(eqn.params["jaxpr"], inputs, context)
            return self._constrain(results, eqn.params["out_shardings"], context)
        if name in _CALLS:
            return self.inline(eqn.params[_CALLS[name]], inputs, context)
        narrow = masks.narrowed(eqn, inputs, self._mask_reach) if self._mask_reach else None
        if narrow := narrow or (crops.early(eqn, inputs) if self._crops_masks else None):
            with source_info_util.user_context(eqn.source_info.traceback), eqn.ctx.manager:
                return [self._apply(*narrow, context)]
        if name == "jaxmem_in_host_memory":  # Its operand is there already, whatever its type.
            inputs[0].aval = eqn.outvars[0].aval
        if (label := _compat.checkpoint_name(eqn)) is not None:
            inputs[0].names.add(label)
            return inputs
        if name in ("optimization_barrier", "jaxmem_barrier") and (
            context.level or any(map(primitives.is_in_flight, inputs))
        ):
            return inputs  # A checkpoint's own. The rewrite pins the order anew.
        is_function = purity.is_function(eqn) and (
            self._repeats_kernels or not purity.has_own_refs(eqn)
        )
        key = _identity(eqn, inputs) if is_function else None
        if key in self._known and name not in self._unmerged:
            return self._known[key]
        is_plain_cond = (
            name == "cond" and key is not None and "branches_platforms" not in eqn.params
        )
        if is_plain_cond and self._merges_conds and context.redone:
            for first in self._conds.get(inputs[0], ()):
                if outputs := _absorb(first, eqn, inputs[1:]):
                    return outputs
        node = Node(eqn, inputs, [], **vars(context), is_function=is_function)
        node.outputs = [Value(var.aval, node) for var in eqn.outvars]
        self.nodes.append(node)
        if key is not None:
            self._known[key] = node.outputs
        if is_plain_cond:
            self._conds.setdefault(inputs[0], []).append(node)
        return node.outputs

    def _apply(
        self, function: Callable[..., Any], operands: list[Value], context: Context
    ) -> Value:
        jaxpr = jax.make_jaxpr(function)(*(value.aval for value in operands))
        return self.inline(jaxpr, operands, context)[0]

    def _unroll(self, eqn: core.JaxprEqn, inputs: list[Value], context: Context) -> list[Value]:
        first, carries = _compat.scan_counts(eqn)
        carry, order = inputs[first : first + carries], range(eqn.params["length"])
        rows: list[list[Value]] = [[] for _ in order]
        for at in reversed(order) if eqn.params["reverse"] else order:
            for value in carry if self._marks_carries else ():
                value.enters_checkpoint = True
            scanned = [self._row(value, at, context) for value in inputs[first + carries :]]
            results = self.inline(eqn.params["jaxpr"], inputs[:first] + carry + scanned, context)
            carry, rows[at] = results[:carries], results[carries:]
        columns = [list(column) for column in zip(*rows, strict=True)]
        stacked = [self._apply(lambda *row: jnp.stack(row), column, context) for column in columns]
        self._rows.update(zip(stacked, columns, strict=True))
        return carry + stacked

    def _row(self, value: Value, at: int, context: Context) -> Value:
        if value in self._rows:
            return self._rows[value][at]
        if value.node and value.node.name == "add_any":  # Of two scans' cotangents.
            rows = [self._row(operand, at, context) for operand in value.node.inputs]
            return self._apply(jax.lax.add, rows, context)
        return self._apply(lambda x: jax.lax.index_in_dim(x, at, keepdims=False), [value], context)

    def _constrain(self, values: list[Value], shardings: Any, context: Context) -> list[Value]:
        """Keeps what an inlined `jit` said about shardings."""
        constrained = []
        for value, sharding in zip(values, shardings, strict=True):
            if isinstance(sharding, jax.sharding.NamedSharding) and sharding.mesh.auto_axes:
                constrain = functools.partial(jax.lax.with_sharding_constraint, shardings=sharding)
                value = self._apply(constrain, [value], context)
            constrained.append(value)
        return constrained


def _absorb(first: Node, repeat: core.JaxprEqn, operands: list[Value]) -> list[Value] | None:
    """Lets a `cond` give the results of its repeat too. None if it lacks the operands."""
    ours, theirs = first.eqn.params["branches"], repeat.params["branches"]
    if len(ours) != len(theirs) or not set(operands) <= set(first.operands):
        return None
    places = [first.operands.index(value) for value in operands]
    old, new = [], []
    for branch, again in zip(ours, theirs, strict=True):
        flattener, fresh = Flattener(), fresh_inputs(branch)
        inputs = [fresh[first.operands.index(value)] for value in first.operands]
        old.append(flattener.inline(branch, inputs, Context()))
        new.append(flattener.inline(again, [inputs[at] for at in places], Context()))
    same = {results: at for at, results in enumerate(zip(*old, strict=True))}
    found = [same.get(results) for results in zip(*new, strict=True)]
    added = [at for at, known in enumerate(found) if known is None]
    values = {at: Value(repeat.outvars[at].aval, first) for at in added}
    first.eqn = twins.merged(first.eqn, repeat, places, added)
    first.outputs = [*first.outputs, *values.values()]
    return [values[at] if known is None else first.outputs[known] for at, known in enumerate(found)]


def fresh_inputs(jaxpr: Any) -> list[Value]:
    return [Value(var.aval) for var in _compat.open_jaxpr(jaxpr)[0].invars]


def _identity(eqn: core.JaxprEqn, inputs: list[Value]) -> Hashable | None:
    key = (
        eqn.primitive,
        tuple(inputs),
        tuple(eqn.params.items()),
        tuple(v.aval for v in eqn.outvars),
    )
    try:
        hash(key)
    except TypeError:
        return None
    return key


def tidy(program: Program) -> Program:
    """Drops dead nodes, and moves what a checkpoint left for the backward pass to its operands."""
    needed, live = set(program.outputs), []
    for node in reversed(program.nodes):
        if not needed.isdisjoint(node.outputs) or purity.has_effect(node.eqn):
            needed.update(node.inputs)
            live.append(node)
    live.reverse()

    place: dict[Node, tuple[int, int]] = {}  # The node that it follows, and its old position.
    for position, node in enumerate(live):
        place[node] = position, position
        sources = [value.node for value in node.inputs if value.node in place]
        if node.redone and node.is_function:
            after = max((place[source][0] for source in sources if source), default=-1)
            place[node] = after, position
            node.level = live[after].level if after >= 0 else 0
    return Program(program.inputs, sorted(live, key=place.__getitem__), program.outputs)
