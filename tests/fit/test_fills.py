"""On a CPU, a reduction takes no array of one constant, which would last through the step."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmem
from benchmarks import hlo
from tests.support import assert_close, normal, unrolled


def convolve(x, w):
    order = "NHWC", "HWIO", "NHWC"
    return jax.lax.conv_general_dilated(x, w[None, None], (1, 1), "SAME", dimension_numbers=order)


def pooled(x, w):
    y = jax.nn.relu(convolve(x, w) + w[0])
    y = jax.lax.reduce_window(y, -np.inf, jax.lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
    return jnp.tile(y, (1, 2, 2, 1))


def excited(x, w):
    y = jax.nn.silu(convolve(x, w))
    return x + y * (y.mean((1, 2), keepdims=True) @ w)


@pytest.mark.parametrize("block", [pooled, excited])
def test_no_activation_is_filled_with_one_constant(block):
    step = jax.grad(unrolled(block))
    args = [normal(at, 32, 32) / 6 for at in range(4)], normal(4, 4, 16, 16, 32)
    fitted = jaxmem.fit(step, "min", offload=False)
    schedule = list(hlo.scheduled(fitted, *args))
    large = [each for each in schedule if each.result.startswith("f32[4,16,16,32]")]
    assert large and not [each for each in large if re.match(r"%constant[.\d]*\)", each.rest)]
    assert_close(fitted(*args), jax.jit(step)(*args))
