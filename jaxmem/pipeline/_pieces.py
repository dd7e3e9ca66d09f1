"""A traced part of a stage's work, and what one part hands to the next."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import jax
from jax.extend import core
from jax.interpreters import partial_eval

from jaxmem import _compat
from jaxmem._graph import purity

T = TypeVar("T")


def grouped(items: Iterable[T], counts: Sequence[int]) -> list[list[T]]:
    rest = iter(items)
    return [list(itertools.islice(rest, count)) for count in counts]


def picked(items: Iterable[T], mask: Iterable[bool]) -> list[T]:
    return [item for item, wanted in zip(items, mask, strict=True) if wanted]


def merged(mask: Iterable[bool], where_true: Iterable[T], where_false: Iterable[T]) -> list[T]:
    sources = iter(where_false), iter(where_true)
    return [next(sources[flag]) for flag in mask]


@dataclasses.dataclass(frozen=True)
class Piece:
    """A function from some lists of arrays to some lists of arrays."""

    jaxpr: core.Jaxpr
    consts: Sequence[Any]
    takes: tuple[int, ...]
    gives: tuple[int, ...]

    @classmethod
    def trace(cls, fun: Callable[..., Sequence[Sequence[Any]]], *types: Sequence[Any]) -> "Piece":
        closed, shapes = jax.make_jaxpr(fun, return_shape=True)(*map(list, types))
        jaxpr, consts = _compat.open_jaxpr(closed)
        return cls(jaxpr, consts, tuple(map(len, types)), tuple(map(len, shapes)))

    def __call__(self, *groups: Sequence[Any]) -> list[list[Any]]:
        outputs = jax.core.eval_jaxpr(self.jaxpr, self.consts, *itertools.chain(*groups))
        return grouped(outputs, self.gives)

    @property
    def inputs(self) -> list[list[Any]]:
        return grouped((var.aval for var in self.jaxpr.invars), self.takes)

    @property
    def outputs(self) -> list[list[Any]]:
        return grouped((var.aval for var in self.jaxpr.outvars), self.gives)

    def reads(self) -> list[list[bool]]:
        """Which inputs matter."""
        return grouped(pruned(self.jaxpr, [True] * sum(self.gives))[1], self.takes)

    def varies(self, group: int, end: int | None = None) -> list[list[bool]]:
        """Which outputs may change with the input groups `group:end`, or from run to run."""
        chosen = range(len(self.takes))[group:end]
        mask = [at in chosen for at, count in enumerate(self.takes) for _ in range(count)]
        return grouped(_varying(self.jaxpr, mask), self.gives)


def pruned(jaxpr: core.Jaxpr, wanted: Sequence[bool]) -> tuple[core.Jaxpr, list[bool]]:
    """Only the work for the `wanted` outputs, and which inputs that takes. Constants all stay."""
    smaller, used = partial_eval.dce_jaxpr(jaxpr, list(wanted))
    return smaller, list(used)


def _varying(jaxpr: Any, inputs: Sequence[bool]) -> list[bool]:
    jaxpr, _ = _compat.open_jaxpr(jaxpr)
    found = set(picked(jaxpr.invars, inputs))

    def varies(atom: Any) -> bool:
        return not isinstance(atom, core.Literal) and atom in found

    for eqn in jaxpr.eqns:
        operands = [varies(atom) for atom in eqn.invars]
        if not purity.is_function(eqn):
            results = [True] * len(eqn.outvars)
        elif eqn.primitive.name in ("jit", "remat2"):
            results = _varying(eqn.params["jaxpr"], operands)
        elif eqn.primitive.name == "scan":
            results = _varying_scan(eqn, operands)
        else:
            results = [any(operands)] * len(eqn.outvars)
        found.update(picked(eqn.outvars, results))
    return [varies(atom) for atom in jaxpr.outvars]


def _varying_scan(eqn: core.JaxprEqn, operands: list[bool]) -> list[bool]:
    first, count = _compat.scan_counts(eqn)
    while True:
        results = _varying(eqn.params["jaxpr"], operands)
        before = operands[first : first + count]
        carries = [a or b for a, b in zip(before, results, strict=False)]
        if carries == before:
            return carries + results[count:]
        operands[first : first + count] = carries


def hand_over(first: Piece, second: Piece) -> tuple[Piece, Piece]:
    """Trims what `first` leaves for `second`, since it is held for each microbatch in flight.

    Both take the weights as their first group. The last group that `first` gives is the second that
    `second` takes. Whatever in it follows from the weights alone, such as a cast or a transpose of
    them, `second` makes again. Each other array is handed over once, if it is read at all.
    """
    left = grouped(first.jaxpr.outvars, first.gives)[-1]
    read, varies = second.reads()[1], first.varies(1)[-1]
    remade = [is_read and not varying for is_read, varying in zip(read, varies, strict=True)]
    places = {left[at]: at for at in range(len(left)) if read[at] and varies[at]}

    functions = first.jaxpr.replace(
        eqns=[eqn for eqn in first.jaxpr.eqns if purity.is_function(eqn)], effects=set()
    )
    again, used = pruned(functions, [False] * sum(first.gives[:-1]) + remade)
    from_weights = used[: first.takes[0]]
    rest, rest_reads = pruned(second.jaxpr, [True] * sum(second.gives))

    def giving(*groups: list[Any]) -> list[list[Any]]:
        *results, all_left = first(*groups)
        return [*results, [all_left[at] for at in places.values()]]

    def taking(weights: list[Any], handed: list[Any], *others: list[Any]) -> list[list[Any]]:
        fresh = jax.core.eval_jaxpr(again, first.consts, *picked(weights, from_weights))
        by_var = dict(zip(places, handed, strict=True))
        kept = (
            by_var[var] if is_read else None
            for var, is_read, fixed in zip(left, read, remade, strict=True)
            if not fixed
        )
        operands = itertools.chain(weights, merged(remade, fresh, kept), *others)
        outputs = jax.core.eval_jaxpr(rest, second.consts, *picked(operands, rest_reads))
        return grouped(outputs, second.gives)

    trimmed = Piece.trace(giving, *first.inputs)
    return trimmed, Piece.trace(taking, second.inputs[0], trimmed.outputs[-1], *second.inputs[2:])
