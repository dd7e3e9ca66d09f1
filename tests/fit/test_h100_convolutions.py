"""Convolutions, compiled for an H100. Nothing here runs on one."""

import jax
import jax.numpy as jnp
import pytest

import jaxmem
from benchmarks import hlo
from benchmarks.h100 import on_h100
from jaxmem._graph import cudnn, loops
from tests.support import temporaries, unrolled

pytestmark = pytest.mark.h100
IMAGES = "NHWC", "HWIO", "NHWC"


def test_a_convolution_takes_its_bias_and_its_relu_even_at_min():
    def block(x, w):
        y = jax.lax.conv_general_dilated(x, w[0], (1, 1), "SAME", dimension_numbers=IMAGES)
        return jax.nn.relu(y + w[1])

    def shapes():
        return [(jnp.zeros((3, 3, 32, 32)), jnp.zeros(32))] * 6, jnp.zeros((16, 64, 64, 32))

    fitted = jaxmem.fit(jax.grad(unrolled(block)), "min", offload=False)
    args = on_h100(jax.eval_shape(shapes))
    assert fitted.plan(*args).recomputed_bytes
    schedule = list(hlo.scheduled(fitted, *args))
    assert sum("kRelu" in each.rest for each in schedule) >= 6
    assert sum("maximum" in each.name for each in schedule) <= 1  # The last, in the loss.


@pytest.mark.parametrize(
    "options",
    [
        {"window_strides": (2, 2), "padding": ((1, 1), (1, 1))},
        {"window_strides": (2, 2), "padding": ((0, 1), (0, 1))},
        {"window_strides": (1, 1), "padding": ((0, 0), (2, 0))},
        {"window_strides": (1, 1), "padding": ((2, 2), (2, 2)), "rhs_dilation": (2, 2)},
        {"window_strides": (1, 1), "padding": ((2, 1), (2, 1)), "lhs_dilation": (2, 2)},
        {"window_strides": (2, 2), "padding": ((1, 1), (1, 1)), "feature_group_count": 32},
    ],
    ids=["even", "uneven", "causal", "dilated", "transposed", "depthwise"],
)
def test_the_copies_for_cudnn_are_those_that_xla_makes(options):
    def convolve(x, w):
        return jax.lax.conv_general_dilated(x, w, dimension_numbers=IMAGES, **options)

    inputs = 32 // options.get("feature_group_count", 1)
    x, w = jax.eval_shape(lambda: (jnp.zeros((16, 64, 64, 32)), jnp.zeros((3, 3, inputs, 32))))
    args = on_h100((x, w, jax.eval_shape(convolve, x, w)))
    for step in (
        lambda x, w, g: convolve(x, w),
        lambda x, w, g: jax.vjp(convolve, x, w)[1](g)[0],
        lambda x, w, g: jax.vjp(convolve, x, w)[1](g)[1],
    ):
        nodes = loops.build(jax.jit(step).trace(*args).jaxpr).nodes
        expected = temporaries(jax.jit(step), *args)
        assert sum(map(cudnn.workspace, nodes)) == pytest.approx(expected, rel=0.1, abs=2**17)
