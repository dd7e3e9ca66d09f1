"""What XLA copies on a GPU to give a convolution a form that cuDNN takes.

cuDNN has three: forward, and the gradients of the image and of the kernel. Each pads both ends
of an axis alike. What fits neither gradient runs forward, on an image that has its zeros in it.
"""

import math

from jaxmem._graph.program import Node


def workspace(node: Node) -> int:
    if node.name != "conv_general_dilated":
        return 0
    (image, kernel), (result,), params = node.inputs, node.outputs, node.eqn.params
    is_strided = max(params["window_strides"], default=1) > 1
    is_spread = max(params["lhs_dilation"], default=1) > 1
    if _window(node) > _extent(node):  # The kernel's gradient, whose window is the cotangent.
        if is_strided or is_spread:  # Both operands are transposed.
            return max(_padded(node), image.nbytes) + kernel.nbytes
        gaps = zip(params["padding"], params["rhs_dilation"], strict=True)
        return 0 if all(0 <= low - high < step for (low, high), step in gaps) else _padded(node)
    is_reversed = (kernel.node and kernel.node.name == "rev") or (is_spread and _window(node) == 1)
    if is_reversed and not is_strided and params["feature_group_count"] == 1:
        # The image's gradient. With uneven ends, it is cut out of a larger one.
        gaps = zip(params["padding"], params["lhs_dilation"], strict=True)
        return 0 if all(0 <= high - low < step for (low, high), step in gaps) else result.nbytes
    is_even = all(low == high >= 0 for low, high in params["padding"])
    return 0 if is_even and not is_spread else _padded(node)


def _window(node: Node) -> int:
    axes = node.eqn.params["dimension_numbers"].rhs_spec[2:]
    return math.prod(node.inputs[1].aval.shape[axis] for axis in axes)


def _extent(node: Node) -> int:
    axes = node.eqn.params["dimension_numbers"].out_spec[2:]
    return math.prod(node.outputs[0].aval.shape[axis] for axis in axes)


def _padded(node: Node) -> int:
    """The image's bytes, with its zeros."""
    image, params = node.inputs[0], node.eqn.params
    shape, axes = list(image.shape), params["dimension_numbers"].lhs_spec[2:]
    for axis, ends, step in zip(axes, params["padding"], params["lhs_dilation"], strict=True):
        shape[axis] = max((shape[axis] - 1) * step + 1 + sum(ends), 0)
    return math.prod(shape) * image.aval.dtype.itemsize
