"""Matmuls that sum over nothing, which XLA runs as elementwise products."""

import jax
import jax.numpy as jnp
import pytest

import jaxmem
from benchmarks.measure import hand_jit
from jaxmem import policies
from tests.support import assert_close, normal, peak, unrolled


def state_space(x, w):
    into, out = jnp.split(x @ w, 2, axis=-1)
    states = jnp.cumsum(jnp.einsum("btd,btn->btdn", x, into), axis=1) / 99
    return x + jnp.tanh(jnp.einsum("btdn,btn->btd", states, out))


def inputs():
    return [normal(at, 32, 32) / 6 for at in range(3)], normal(3, 2, 128, 32)


def test_they_take_no_array_of_their_own():
    step, args = jax.grad(unrolled(state_space)), inputs()
    budget = peak(hand_jit(jax.grad(unrolled(jax.checkpoint(state_space)))), *args)
    fitted = jaxmem.fit(step, budget, offload=False)
    assert peak(fitted, *args) <= budget
    assert_close(fitted(*args), jax.jit(step)(*args))


@pytest.mark.parametrize("rule", [policies.recompute, policies.offload])
def test_a_rule_for_dots_selects_one_that_is_transposed_and_widened(rule):
    def block(x, w):
        narrow = x.astype(jnp.bfloat16)
        product = jnp.einsum("bd,be->ebd", narrow, narrow, preferred_element_type=jnp.float32)
        return x + (jnp.sin(product) * w[:, None]).mean(0)

    step, args = jax.grad(unrolled(block)), (inputs()[0], normal(3, 16, 32))
    fitted = jaxmem.fit(step, policy=rule(ops="dots"))
    plan = fitted.plan(*args)
    assert plan.offloaded_bytes + plan.recomputed_bytes >= 2 * 32 * args[1].nbytes
    assert_close(fitted(*args), jax.jit(step)(*args), 1e-2)
