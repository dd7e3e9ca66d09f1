"""What is different on a CPU: mostly, where XLA needs more memory than its fusions suggest."""

import math
from collections.abc import Iterable, Iterator, Mapping

import jax
import numpy as np

from jaxmem._graph import primitives
from jaxmem._graph.kernels import Kernel, Kernels
from jaxmem._graph.program import Node, Program, Value, readers_of
from jaxmem._planner.graph import Form, Kind

CACHE_BYTES = 2**20
"""About what a core has to itself."""
HOT_BYTES = CACHE_BYTES // 4
"""So much of what an iteration keeps stays there beside its other work."""
TRIP_OPS = 4
"""Those of a loop itself: its test, two counters, and a slice."""
SPOT_BYTES = 2**18
"""The engine makes a smaller copy on the spot. See `ffi/cpu.cc`."""
_LONG_ROW = 128  # In bytes.
_LARGE = 2**16
_WIDE = 2  # Times a matmul's operands, which have to wait in its result's place.


def workspace(kernel: Kernel) -> int:
    first = kernel.nodes[0]
    if first.name == "conv_general_dilated":
        return sum(value.nbytes for value in transposed(first))
    return sum(value.nbytes for value in unfused(kernel.nodes) if value.node in kernel.nodes[:-1])


def random_workspace(node: Node) -> int:
    """Threefry is a loop there, over two arrays of words and a copy of each."""
    if not primitives.is_threefry(node):
        return 0
    return max(16 * math.prod(node.outputs[0].shape) - node.outputs[0].nbytes, 0)


def melted(program: Program, phase: Mapping[Node, int]) -> dict[Value, int]:
    """The wide results of matmuls that only a softmax's gradient reads, as in attention, and the
    bytes of the operands that wait in their place.

    XLA can run the two as one kernel, if no barrier comes between them.
    """
    readers = readers_of(program.nodes)

    def is_summed(value: Value, hops: int) -> bool:
        return any(
            is_summed(node.outputs[0], hops - 1)
            if node.name in ("mul", "neg") and hops
            else node.name == "reduce_sum" and node.eqn.params["axes"] == (len(value.shape) - 1,)
            for node in readers[value]
        )

    found, last = {}, max(phase.values(), default=0)
    for node in program.nodes:
        if node.name != "dot_general" or not phase[node] == last > 0:
            continue
        (result,), (_, (batch, _)) = node.outputs, node.eqn.params["dimension_numbers"]
        if [reader.name for reader in readers[result]] == ["transpose"]:
            (result,) = readers[result][0].outputs
        waiting = sum(value.nbytes for value in node.inputs)
        if (
            result.aval.dtype == np.float32
            and result.nbytes >= _WIDE * waiting
            and sum(extent > 1 for extent in result.shape) <= len(batch) + 2
            and result not in program.outputs
            and all(reader.name in ("mul", "div") for reader in readers[result])
            and is_summed(result, 2)
        ):
            found[result] = waiting
    return found


def unfused(nodes: Iterable[Node]) -> set[Value]:
    """A concatenation of long rows runs alone, so its parts and its result are in memory."""
    return {value for node in nodes if _joins_rows(node) for value in (*node.inputs, *node.outputs)}


def matrices(copied: Iterable[Value]) -> dict[Value, Form]:
    """Which of a loop's laid out operands pass barriers as matrices, with one axis for the rows.

    In its own shape, XLA writes a transpose in its source's order and then copies that again.
    """
    return {value: (1, value.aval.ndim - 1) for value in copied if value.can_merge(1)}


def convolution_order(rank: int) -> jax.lax.ConvDimensionNumbers:
    """NHWC and HWIO, for which there is a fast kernel."""
    image = 0, rank - 1, *range(1, rank - 1)
    return jax.lax.ConvDimensionNumbers(image, (rank - 1, rank - 2, *range(rank - 2)), image)


def transposed(node: Node) -> list[Value]:
    """What a convolution copies into that order. That of a kernel's gradient copies all."""
    found = zip(
        (*node.inputs, *node.outputs),
        node.eqn.params["dimension_numbers"],
        convolution_order(len(node.outputs[0].shape)),
        strict=True,
    )
    return [value for value, order, wanted in found if tuple(order) != wanted]


def _joins_rows(node: Node) -> bool:
    if node.name != "concatenate":
        return False
    shape, itemsize = node.outputs[0].shape, node.outputs[0].aval.dtype.itemsize
    return node.eqn.params["dimension"] == len(shape) - 1 and shape[-1] * itemsize >= _LONG_ROW


def reshaped(kernels: Iterable[Kernel]) -> Iterator[Value]:
    """The results of matmuls that XLA makes in another shape. Nothing writes over those."""
    for node in (kernel.nodes[-1] for kernel in kernels):
        if node.name == "dot_general":
            _, (batch, _) = node.eqn.params["dimension_numbers"]
            yield from (value for value in node.outputs if len(value.shape) > len(batch) + 2)


def sums_columns(node: Node) -> bool:
    """Whether it is a large reduction over other than the last axes, as in a batch norm.

    Nothing after it is fused with it. If several share a stage, XLA makes all their operands first.
    """
    if primitives.kind(node) != Kind.REDUCE or node.inputs[0].nbytes < _LARGE:
        return False
    axes = node.eqn.params.get("axes", ())
    return min(axes, default=0) + len(axes) < len(node.inputs[0].shape)


def written_out(kernels: Kernels, phase: Mapping[Node, int]) -> set[int]:
    """The places of the kernels whose results are reduced over columns, or by a later pass.

    XLA writes such an operand out, so to make it once more costs an array and spares none.
    """
    made = {
        value: (at, phase[kernel.nodes[0]])
        for at, kernel in enumerate(kernels.kernels)
        for value in kernel.outputs
    }
    return {
        at
        for kernel in kernels.kernels
        if primitives.kind(last := kernel.nodes[-1]) == Kind.REDUCE
        for at, made_in in (made[value] for value in kernels.inputs(kernel) if value in made)
        if made_in < phase[last] or sums_columns(last)
    }
