"""Finds the statistics of rows, such as a softmax's sums and a norm's means.

On a GPU, XLA runs a softmax or a norm as one kernel, in which these never reach memory. So a rerun
of one is nearly free. To save one takes few bytes, but splits that kernel.
"""

import math
from collections.abc import Sequence

from jaxmem._graph import primitives
from jaxmem._graph.program import Node, Value
from jaxmem._planner.graph import Kind

_LONGEST = 16384  # In elements. The kernel has to hold a whole row in its registers.


def statistics(nodes: Sequence[Node]) -> dict[Value, int]:
    """Those that are spread over their rows again, each with the bytes of its rows."""
    rows: dict[Value, Value] = {}
    light = []
    for node in nodes:
        kind = primitives.kind(node)
        if kind == Kind.REDUCE and _reduces_rows(node):
            rows[node.outputs[0]] = node.inputs[0]
        elif kind <= Kind.DEAR and (read := [rows[v] for v in node.inputs if v in rows]):
            light.append(node)
            widest = max(read, key=lambda value: value.nbytes)
            if math.prod(node.outputs[0].shape) * widest.shape[-1] <= math.prod(widest.shape):
                rows[node.outputs[0]] = widest

    spread: dict[Value, int] = {}
    for node in reversed(light):
        for value in filter(rows.__contains__, node.inputs):
            if node.outputs[0] in spread or node.outputs[0].shape == rows[value].shape:
                spread[value] = rows[value].nbytes
    return spread


def _reduces_rows(node: Node) -> bool:
    """Along the last of several axes, which lies on one device."""
    array = node.inputs[0]
    last = len(array.shape) - 1
    return (
        last > 0
        and tuple(node.eqn.params.get("axes", ())) == (last,)
        and array.aval.shape[last] == array.shape[last] <= _LONGEST
        and primitives.is_repeatable(node)
    )
