"""Reads a compiled step's schedule."""

import collections
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

_COLLECTIVE = re.compile(r"all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute")
MATMUL = re.compile(r"__triton_\w*gemm|__cublas")


class Instruction(NamedTuple):
    name: str
    result: str
    """Its type."""
    op: str
    rest: str
    """From its first operand on."""
    trips: int
    """How often it runs in a step."""


class Traffic(NamedTuple):
    """The bytes of the whole arrays in collectives. An all-reduce's count twice."""

    by_kind: collections.Counter[str]
    exposed: int
    """Of those during which no matmul of a GPU runs."""


def scheduled(step: Any, *args: Any) -> Iterator[Instruction]:
    """In their order, with each loop's body once in its place."""
    text = step.lower(*args).compile().as_text()
    bodies = dict(re.findall(r"^((?:ENTRY )?%\S+) \(.*?\{\n(.*?)^\}", text, re.M | re.S))

    def walk(body: str, trips: int) -> Iterator[Instruction]:
        for name, result, op, rest in re.findall(r"(%\S+) = (\(.*?\)|\S+) ([\w-]+)\((.*)", body):
            if op in ("while", "call"):
                (inner,) = re.findall(r"(?:body|to_apply)=(%[\w.-]+)", rest)
                count = re.search(r'"known_trip_count":\{"n":"(\d+)"', rest)
                yield from walk(bodies[inner], trips * int(count[1] if count else 1))
            else:
                yield Instruction(name, result, op, rest, trips)

    return walk(next(body for name, body in bodies.items() if name.startswith("ENTRY")), 1)


def traffic(step: Any, *args: Any) -> Traffic:
    instructions = list(scheduled(step, *args))
    size = {each.name: _nbytes(each.result) for each in instructions}
    by_kind, exposed = collections.Counter[str](), 0
    started: dict[str, int] = {}  # Those that have not met a matmul yet.
    for each in instructions:
        operands = re.findall(r"%[\w.-]+", each.rest.split(")")[0])
        if each.op.endswith("-done"):
            exposed += started.pop(operands[0], 0)
        elif kind := _COLLECTIVE.search(each.name if each.op == "async-start" else each.op):
            is_start, given = each.op.endswith("-start"), sum(size.get(o, 0) for o in operands)
            gathered = size[each.name] - given * is_start  # A start returns its operands too.
            whole = {"all-gather": gathered, "all-reduce": 2 * given}.get(kind[0], given)
            by_kind[kind[0]] += whole * each.trips
            started[each.name] = whole * each.trips
            exposed += 0 if is_start else started.pop(each.name)
        elif MATMUL.search(each.rest):
            started.clear()
    return Traffic(by_kind, exposed)


def _nbytes(types: str) -> int:
    arrays = re.findall(r"(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]", types)
    return sum(
        int(bits or 8) * math.prod(map(int, re.findall(r"\d+", shape))) // 8
        for bits, shape in arrays
    )
