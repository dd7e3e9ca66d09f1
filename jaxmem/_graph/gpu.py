"""What is different on a GPU: what a barrier next to a matmul would cost there."""

from collections.abc import Container, Iterable, Iterator, Sequence

from jaxmem._graph.kernels import Kernel
from jaxmem._graph.program import Node, Value


def matrices(nodes: Iterable[Node]) -> dict[Value, int]:
    """The widest array of each matmul, and how many of its axes make up the matrix's rows.

    XLA's matmuls take and give matrices. A barrier of any other shape leaves a reshape between the
    matmul and the elementwise op after it, which then cannot write over the matmul's result.
    Narrow arrays gain little, and XLA may want them in another layout.
    """
    found = {}
    for node in nodes:
        if node.name == "dot_general":
            for value, rows in _splits(node):
                others = (v for v in (*node.inputs, *node.outputs) if v is not value)
                if all(value.nbytes > other.nbytes for other in others) and value.can_merge(rows):
                    found[value] = rows
    return found


def epilogues(kernels: Sequence[Kernel], wide: Container[Value]) -> Iterator[tuple[int, int]]:
    """Each matmul and the kernel that only adds to its result, as for a bias or a residual stream.

    A `wide` result is left out, since the sum would pass its barrier in another shape.
    """
    matmuls = {
        kernel.outputs[0]: at
        for at, kernel in enumerate(kernels)
        if kernel.nodes[0].name == "dot_general" and kernel.outputs[0] not in wide
    }
    for at, kernel in enumerate(kernels):
        if all(node.name in ("add", "add_any") for node in kernel.nodes):
            for value in (value for node in kernel.nodes for value in node.inputs):
                if value in matmuls and value.shape == kernel.outputs[0].shape:
                    yield matmuls[value], at


def _splits(node: Node) -> Iterator[tuple[Value, int]]:
    contracted, (batch, _) = node.eqn.params["dimension_numbers"]
    if batch:
        return
    yield node.outputs[0], node.inputs[0].aval.ndim - len(contracted[0])
    for value, axes in zip(node.inputs, contracted, strict=True):
        rest = value.aval.ndim - len(axes)
        if tuple(axes) == tuple(range(rest, value.aval.ndim)):
            yield value, rest
