"""Long elementwise functions, whose branches XLA would keep out of memory under a checkpoint."""

import jax
import jax.numpy as jnp
import pytest

import jaxmem
from tests.support import assert_close, scanned, stack, temporaries


def after_a_quantizer(h):
    return jax.nn.gelu(h + jax.lax.stop_gradient(jnp.round(h * 1024) / 1024 - h))


def special(h):
    return jax.scipy.special.gammaln(jax.nn.softplus(h) + 1) + jax.scipy.special.ndtr(h)


def after_a_clip(h):
    return jax.nn.gelu(jnp.clip(h, -10, 10))


def gradient(activation):
    def block(x, w):
        wide = jnp.tile(w, 16)
        return x + 0.01 * activation(x @ wide) @ wide.T

    return jax.grad(scanned(block))


@pytest.mark.parametrize("activation", [special, after_a_quantizer, after_a_clip])
def test_an_activation_function_takes_a_few_arrays_however_long_it_is(activation):
    step, args = gradient(activation), stack(3)
    fitted = jaxmem.fit(step, "min", offload=False)
    assert temporaries(fitted, *args) < 5 * 16 * args[1].nbytes
    assert_close(fitted(*args), jax.jit(step)(*args), 1e-3)


def test_an_activation_functions_gradient_writes_over_the_matmul_before_it():
    step, args = gradient(jax.nn.gelu), stack(3)
    fitted = jaxmem.fit(step, "min", offload=False)
    assert temporaries(fitted, *args) < 3 * 16 * args[1].nbytes
    assert_close(fitted(*args), jax.jit(step)(*args))


def test_a_clip_that_is_reduced_over_the_batch_is_not_written_out_twice():
    def activation(h):
        h = jnp.clip(2 * (1.3 * jax.nn.silu(h) + 0.2) + 1, -1, 1)
        return h - jnp.minimum(h, 0.3).min(0)

    fitted, args = jaxmem.fit(gradient(activation), "min", offload=False), stack(3)
    assert temporaries(fitted, *args) < 9 * 16 * args[1].nbytes


@pytest.mark.h100
@pytest.mark.parametrize("activation", [special, after_a_quantizer])
def test_so_it_does_on_an_h100(activation):
    fitted, args = jaxmem.fit(gradient(activation), "min", offload=False, target="h100"), stack(3)
    assert temporaries(fitted, *args) < 5 * 16 * args[1].nbytes
