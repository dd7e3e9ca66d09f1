"""Finds the scans whose time goes into starting kernels, as that of a recurrent cell does.

A barrier keeps XLA from fusing a matmul with the ops around it. Beside large ops that costs little,
but a body of small ones starts about half as many kernels again.
"""

import dataclasses

from jaxmem._graph import primitives
from jaxmem._graph.costs import Rates
from jaxmem._graph.program import Node
from jaxmem._planner.graph import Graph

_SMALL = 5  # The most that an op takes on average, in starts of a kernel.


def priced(body: Graph, rates: Rates) -> Graph:
    """A scan's body, with `launch_seconds` if its ops are small."""
    seconds = sum(op.seconds for op in body.ops)
    if body.pairs or body.nests or seconds > _SMALL * len(body.ops) * rates.op_seconds:
        return body
    if any(map(primitives.is_in_flight, body.values)):  # Only barriers keep such a copy in place.
        return body
    return dataclasses.replace(body, launch_seconds=rates.op_seconds)


def unroll(node: Node) -> int:
    """The iterations in each trip of a loop, as it was written."""
    params = node.eqn.params
    return params.get("unroll", 1) or params["length"]  # Zero is all of them.
