"""Threefry's random bits, which are an elementwise function of their key and index.

A GPU makes them so. As a heavy op they would pass a barrier, and take four times the memory of
dropout's mask. On any device, a tile can make its own part of them.
"""

import math

import jax
from jax.extend.core.primitives import random_bits_p

from jaxmem._graph import draws, primitives
from jaxmem._graph.aliases import Alias
from jaxmem._graph.kernels import Kernel
from jaxmem._graph.program import Node, Value

_LARGE = 2**12  # Fewer bits spare no memory, and would keep a kernel from being remade.
_noise_p = Alias("threefry_bits", random_bits_p.bind)
_noise_p.multiple_results = random_bits_p.multiple_results  # It depends on JAX's version.
_STEPS = primitives.names("add bitcast_convert_type max mul or shift_right_logical sub")
"""From bits to uniform floats. For a draw from 0 to 1, none of them rounds."""
_REACH = 12


def renamed(node: Node) -> Node:
    is_worth_it = primitives.is_threefry(node) and node.outputs[0].nbytes >= _LARGE
    return _noise_p.replacing(node) if is_worth_it else node


def is_in(kernel: Kernel) -> bool:
    """Such a kernel takes far longer than to read its result, so it is not worth remaking."""
    return any(node.eqn.primitive is _noise_p for node in kernel.nodes)


def is_bits(node: Node) -> bool:
    return node.eqn.primitive is _noise_p or primitives.is_threefry(node)


def is_part_of_a_draw(node: Node) -> bool:
    """Whether it is one of the ops of `jax.random.bernoulli`, and can run on a tile."""
    if node.name == "lt":
        return _is_a_rate(node.inputs[1], _REACH) and _leads_to_bits(node.inputs[0].node)
    return _leads_to_bits(node)


def _is_a_rate(value: Value, reach: int) -> bool:
    """A scalar that follows from no array, so that it cannot be one of the numbers drawn."""
    value = primitives.base(value)
    sources = value.node.inputs if value.node else ()
    is_scalar = value.is_array and value.aval.size == 1
    return is_scalar and reach > 0 and all(_is_a_rate(source, reach - 1) for source in sources)


def _leads_to_bits(node: Node | None) -> bool:
    for _ in range(_REACH):
        if node is None or is_bits(node):
            return node is not None and _has_parts(node)
        if node.name not in _STEPS:
            break
        arrays = [value for value in node.inputs if primitives.base(value).aval.size > 1]
        if len(arrays) != 1 or arrays[0].aval.shape != node.outputs[0].aval.shape:
            break
        node = arrays[0].node
    return False


def _has_parts(bits: Node) -> bool:
    with bits.eqn.ctx.manager:
        counts_elements = jax.threefry_partitionable.value
    *rows, last = bits.eqn.params["shape"] or (1,)
    is_countable = math.prod(rows) <= 2**32 and max(last, *rows, 0) < 2**31
    is_usual = len(bits.outputs) == 1 and str(bits.inputs[0].aval.dtype) == "key<fry>"
    return counts_elements and is_countable and is_usual and draws.are_known()
