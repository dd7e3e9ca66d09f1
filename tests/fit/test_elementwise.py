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


@pytest.mark.parametrize("activation", [special, after_a_quantizer])
def test_an_activation_function_takes_a_few_arrays_however_long_it_is(activation):
    def block(x, w):
        wide = jnp.tile(w, 16)
        return x + 0.01 * activation(x @ wide) @ wide.T

    step, args = jax.grad(scanned(block)), stack(3)
    fitted = jaxmem.fit(step, "min", offload=False)
    assert temporaries(fitted, *args) < 5 * 16 * args[1].nbytes
    assert_close(fitted(*args), jax.jit(step)(*args), 1e-3)
