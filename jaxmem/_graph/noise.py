"""Threefry's random bits, which on a GPU are an elementwise function of their key and index.

As a heavy op they would pass a barrier, and take four times the memory of dropout's mask.
"""

from jax.extend.core.primitives import random_bits_p

from jaxmem._graph import primitives
from jaxmem._graph.aliases import Alias
from jaxmem._graph.kernels import Kernel
from jaxmem._graph.program import Node

_LARGE = 2**12  # Fewer bits spare no memory, and would keep a kernel from being remade.
_noise_p = Alias("threefry_bits", random_bits_p.bind)
_noise_p.multiple_results = random_bits_p.multiple_results  # It depends on JAX's version.


def renamed(node: Node) -> Node:
    is_worth_it = primitives.is_threefry(node) and node.outputs[0].nbytes >= _LARGE
    return _noise_p.replacing(node) if is_worth_it else node


def is_in(kernel: Kernel) -> bool:
    """Such a kernel takes far longer than to read its result, so it is not worth remaking."""
    return any(node.eqn.primitive is _noise_p for node in kernel.nodes)
