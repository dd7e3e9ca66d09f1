"""Makes elementwise reruns once more, where that is leaner than to let their results wait.

A stretch is the steps between two heavy ops.
"""

import collections
from collections.abc import Iterable, Mapping
from itertools import accumulate

from jaxmem._planner.graph import Graph, Kind, Step

_DEEPEST = 16
_MUCH_SMALLER = 16


def remade(graph: Graph, steps: list[Step], origin: list[int]) -> list[Step]:
    """Repeats an elementwise rerun after a heavy op, if its operands wait there in any case.

    That is what XLA's fusion does where there are no barriers. Otherwise an activation function's
    input, its result and all between them would wait side by side.
    """
    ops, sizes = graph.ops, graph.sizes
    stretches = list(accumulate([ops[step.op].kind == Kind.HEAVY for step in steps], initial=0))
    last = {b: at for step, at in zip(steps, stretches, strict=False) for b in step.inputs}
    if graph.spares_branches:
        last |= _trunks(graph, zip(steps, stretches, strict=False), last, origin)
    if graph.wide_floats:
        _hold_narrow_sources(graph, zip(steps, stretches, strict=False), last, origin)
    makers: dict[int, Step] = {}
    latest: dict[int, tuple[int, int]] = {}  # A buffer's newest stand-in, and when it was made.
    found: list[Step] = []

    def can_remake(buffer: int, stretch: int, depth: int = _DEEPEST) -> bool:
        return (
            buffer in makers
            and depth > 0
            and all(
                last[source] >= stretch
                or source in graph.lasting
                or sizes[origin[source]] * _MUCH_SMALLER <= sizes[origin[buffer]]
                or can_remake(source, stretch, depth - 1)
                for source in makers[buffer].inputs
            )
        )

    def read(buffer: int, stretch: int) -> int:
        if buffer not in makers:
            return buffer
        if latest[buffer][1] < stretch and can_remake(buffer, stretch):
            inputs = tuple([read(source, stretch) for source in makers[buffer].inputs])
            found.append(makers[buffer]._replace(inputs=inputs, outputs=(len(origin),)))
            latest[buffer] = len(origin), stretch
            origin.append(origin[buffer])
        return latest[buffer][0]

    for step, stretch in zip(steps, stretches, strict=False):
        if makers.keys().isdisjoint(step.inputs):
            found.append(step)
        else:
            inputs = tuple([read(buffer, stretch) for buffer in step.inputs])
            found.append(Step(step.op, inputs, *step[2:]))
        if step.again and step.op in graph.elementwise:
            makers[step.outputs[0]], latest[step.outputs[0]] = step, (step.outputs[0], stretch)
    return found


def _hold_narrow_sources(
    graph: Graph, steps: Iterable[tuple[Step, int]], last: dict[int, int], origin: list[int]
) -> None:
    """Has what a rerun is made of last as long as its result, if that is in 32 bits or more and
    twice as large.

    A norm's input then waits in bfloat16, and not as its centred copy in float32.
    """
    makers: dict[int, Step] = {}

    def nbytes(buffers: Iterable[int]) -> int:
        return sum(graph.sizes[origin[buffer]] for buffer in buffers)

    def sources(result: int, until: int) -> set[int]:
        """The large buffers that it is made of, and that would be gone by then."""
        found, seen, waiting = set(), {result}, [result]
        while waiting:
            for buffer in set(makers[waiting.pop()].inputs) - seen:
                seen.add(buffer)
                is_small = nbytes([buffer]) * _MUCH_SMALLER <= nbytes([result])
                if is_small or last[buffer] >= until or buffer in graph.lasting:
                    continue
                if buffer in makers and nbytes([buffer]) >= nbytes([result]):
                    waiting.append(buffer)
                else:
                    found.add(buffer)
        return found

    for step, stretch in steps:
        if step.again and step.op in graph.elementwise:
            (result,) = step.outputs
            makers[result], until = step, last.get(result, 0)
            if origin[result] not in graph.wide_floats:
                continue
            if until > stretch and 2 * nbytes(narrow := sources(result, until)) <= nbytes([result]):
                last.update(dict.fromkeys(narrow, until))


def _trunks(
    graph: Graph, steps: Iterable[tuple[Step, int]], last: Mapping[int, int], origin: list[int]
) -> dict[int, int]:
    """The reruns that should wait in the place of their branches, and until which stretch.

    Such a trunk is the input of an activation function whose gradient reads only what is made of
    that input, and at least twice as much.
    """
    sizes = [graph.sizes[value] for value in origin]
    trunk: dict[int, int] = {}
    branches: dict[int, list[int]] = collections.defaultdict(list)
    solid: set[int] = set()  # What a heavy op needs in memory.
    for step, stretch in steps:
        solid.update(step.inputs if graph.ops[step.op].kind == Kind.HEAVY else ())
        if not step.again:
            continue
        if step.op in graph.elementwise:
            (result,) = step.outputs
            large = (b for b in step.inputs if sizes[b] * _MUCH_SMALLER > sizes[result])
            sources = {trunk.get(buffer) for buffer in large if buffer not in graph.lasting}
            if len(sources) == 1 and (source := sources.pop()) is not None:
                trunk[result] = source
                branches[source] += [result] if last.get(result, 0) > stretch else []
        elif graph.ops[step.op].kind != Kind.REDUCE:
            trunk.update((buffer, buffer) for buffer in step.outputs)

    def is_better(source: int, waiting: list[int]) -> bool:
        melting = sum(sizes[buffer] for buffer in waiting if buffer not in solid)
        spares_a_write = graph.fuses_freely and melting >= sizes[source]
        return spares_a_write or sum(sizes[buffer] for buffer in waiting) >= 2 * sizes[source]

    return {
        source: max(last[buffer] for buffer in (source, *waiting))
        for source, waiting in branches.items()
        if waiting and is_better(source, waiting)
    }
