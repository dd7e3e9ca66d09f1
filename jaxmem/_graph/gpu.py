"""What is different on a GPU: what a barrier next to a matmul would cost there."""

import math
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence

from jaxmem._graph import primitives, rectifiers
from jaxmem._graph.kernels import Kernel
from jaxmem._graph.program import Node, Value
from jaxmem._planner.graph import Form

_LARGE = 2**16


def matrices(nodes: Iterable[Node], *, batched: bool) -> dict[Value, Form]:
    """The widest array of each matmul, as a matrix or, if `batched`, as a batch of them.

    XLA's matmuls take and give matrices. A barrier of any other shape leaves a reshape between the
    matmul and the elementwise op after it, which then cannot write over the matmul's result.
    Narrow arrays gain little, and XLA may want them in another layout.
    """
    found = {}
    for node in nodes:
        for value, rows, batch in _splits(node) if node.name == "dot_general" else ():
            others = (v for v in (*node.inputs, *node.outputs) if v is not value)
            is_widest = all(value.nbytes > other.nbytes for other in others)
            if is_widest and (batched or not batch) and value.can_merge(rows, batch):
                found[value] = (*[1] * batch, rows, value.aval.ndim - batch - rows)
    return found


def without_unit_axes(values: Iterable[Value], forms: Mapping[Value, Form]) -> dict[Value, Form]:
    """The `forms`, and others, in which no large array has an axis of one element on a device.

    XLA's matmuls drop such an axis, as of a batch of one, and it would leave a reshape as well.
    """
    found = dict(forms)
    for value in values:
        if value.nbytes >= _LARGE and 1 in value.shape[:-1] and _is_plain(value):
            groups, start, end = [], 0, 0
            for axes in forms.get(value, [1] * len(value.shape)):
                end += axes
                if math.prod(value.shape[start:end]) > 1:
                    groups.append(end - start)
                    start = end
            # The last axes can join those before them only if they are not sharded.
            is_whole = math.prod(value.aval.shape[start:]) == 1
            rest = end - start
            found[value] = (*groups[:-1], groups[-1] + rest) if is_whole else (*groups, rest)
    return found


def _is_plain(value: Value) -> bool:
    return not (value.has_pending_sum or primitives.is_in_flight(value))


def epilogues(
    kernels: Sequence[Kernel], wide: Container[Value], *, of_convolutions: bool
) -> Iterator[tuple[int, int]]:
    """Each matmul and the kernel that only adds to its result, as for a bias or a residual stream.

    A `wide` result is left out, since the sum would pass its barrier in another shape. A
    convolution takes a ReLU too.
    """
    names = ("dot_general", "conv_general_dilated") if of_convolutions else ("dot_general",)
    matmuls = {
        kernel.outputs[0]: at
        for at, kernel in enumerate(kernels)
        if kernel.nodes[0].name in names and kernel.outputs[0] not in wide
    }
    for at, kernel in enumerate(kernels):
        for value in (value for node in kernel.nodes for value in node.inputs):
            is_whole = value in matmuls and value.shape == kernel.outputs[0].shape
            if is_whole and _melts(kernel.nodes, kernels[matmuls[value]].nodes[0]):
                yield matmuls[value], at


def _melts(nodes: Sequence[Node], matmul: Node) -> bool:
    takes_last = matmul.name == "conv_general_dilated" and rectifiers.is_relu(nodes[-1])
    return all(node.name in ("add", "add_any") for node in (nodes[:-1] if takes_last else nodes))


def _splits(node: Node) -> Iterator[tuple[Value, int, int]]:
    contracted, (batch, _) = node.eqn.params["dimension_numbers"]
    yield node.outputs[0], node.inputs[0].aval.ndim - len(contracted[0]) - len(batch), len(batch)
    for value, axes in zip(node.inputs, contracted, strict=True):
        rest = value.aval.ndim - len(axes)
        if not batch and tuple(axes) == tuple(range(rest, value.aval.ndim)):
            yield value, rest, 0
