"""Gradients whose types leave their sum across devices for later."""

import jax
import jax.numpy as jnp
import pytest
from jax import P

import jaxmem
from tests.support import assert_close, assert_saves, normal, scanned, temporaries, unrolled

SHARED, UNSUMMED = P(reduced={"all"}), P(unreduced={"all"})


def gated(x, w):
    gate, up = jnp.split(w[0], 2, axis=1)
    return x + (jnp.sin(x @ gate) * (x @ up)) @ w[1]


def wide(x, w):  # The weight's gradient has three axes, and is its matmul's widest array.
    first = jnp.einsum("bld,dhk->blhk", x[:, :2], w[0].reshape(32, 8, -1)).mean((1, 2, 3))
    return x + first[:, None, None] * jnp.sin(x @ w[1].T) @ w[1]


@pytest.fixture(autouse=True)
def mesh():
    with jax.set_mesh(jax.make_mesh((4,), ("all",))):
        yield


def inputs(form):
    weights = normal(0, 6, 32, 256) / 6, normal(1, 6, 128, 32) / 30
    weights = weights if form is scanned else list(zip(*weights, strict=True))
    return jax.device_put((weights, normal(2, 4, 512, 32)), (P(), P("all")))


@pytest.mark.parametrize(
    ("block", "form", "rules"),
    [(gated, scanned, None), (wide, unrolled, None), (wide, unrolled, "gpu_rules")],
)
def test_they_are_summed_at_the_end_of_the_step(block, form, rules, request):
    def step(weights, x):
        return jax.reshard(jax.grad(form(block))(jax.reshard(weights, SHARED), x), P())

    if rules:
        request.getfixturevalue(rules)
    assert_saves(step, *inputs(form), share=1 / 2)


def test_they_accumulate_over_several_calls():
    def step(total, weights, x):
        return jax.tree.map(jnp.add, total, jax.grad(scanned(gated))(weights, x))

    weights, x = inputs(scanned)
    weights = jax.reshard(weights, SHARED)
    ours, theirs = (jax.jit(jax.grad(scanned(gated)))(weights, x) for _ in range(2))
    assert jax.typeof(ours[0]).sharding.spec.unreduced == UNSUMMED.unreduced
    fitted = jaxmem.fit(step, "min", donate_argnums=0)
    for scale in (2, 3):
        ours, theirs = fitted(ours, weights, scale * x), jax.jit(step)(theirs, weights, scale * x)
    assert temporaries(fitted, ours, weights, x) < temporaries(jax.jit(step), ours, weights, x) / 2
    fitted.verify(ours, weights, x)
    assert_close(*jax.jit(lambda *both: jax.reshard(both, P()))(ours, theirs))
