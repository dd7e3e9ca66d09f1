"""The gradient of a lookup is a scatter, which may start from another term in place of zeros."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxmem
from tests.support import assert_close, layer, normal, scanned, temporaries, unrolled, unstacked

VOCABULARY = 2048


@pytest.mark.parametrize("is_tied", [False, True])
def test_a_language_models_loss_takes_two_arrays_of_logits(is_tied):
    def loss(params, tokens):
        weights, table, head = params
        x = table[tokens[:-1]]
        for w in weights:
            x = layer(x, w)
        logits = x @ (table if is_tied else head).T
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[1:]).mean()

    tokens = np.random.default_rng(0).integers(40, size=513)  # Most of them come twice or more.
    args = (unstacked(4)[0], normal(2, VOCABULARY, 32) / 6, normal(3, VOCABULARY, 32) / 6), tokens
    fitted = jaxmem.fit(jax.grad(loss), "min", offload=False)
    assert temporaries(fitted, *args) < 2.3 * 512 * VOCABULARY * 4
    assert_close(fitted(*args), jax.jit(jax.grad(loss))(*args))


ROWS = np.array([3, 3, 7, 600])  # The last is out of range.
BLOCKS = {
    "one": lambda x, w: layer(x, w) + x.at[ROWS].get(mode="fill", fill_value=0).sum(0),
    "two": lambda x, w: layer(x, w) * jnp.tanh(x[ROWS[:3]].sum(0) + x[ROWS[1:3]].sum(0)),
    "twice read": lambda x, w: (y := layer(x, w)) * jnp.tanh((x + y)[ROWS[:3]].sum(0)),
}


@pytest.mark.parametrize("block", BLOCKS)
@pytest.mark.parametrize("form", [unrolled, scanned])
def test_lookups_in_every_layer(form, block):
    weights, x = unstacked(6)
    step, args = jax.grad(form(BLOCKS[block]), (0, 1)), (jnp.stack(weights), x)
    fitted = jaxmem.fit(step, "min")
    assert temporaries(fitted, *args) < temporaries(jax.jit(step), *args)
    assert_close(fitted(*args), jax.jit(step)(*args))


@pytest.mark.parametrize("fill", [0.0, 1.0])
def test_a_scatter_into_other_than_zeros_keeps_its_operand(fill):
    @jax.custom_vjp
    def rows(x):
        return x[:2]

    rows.defvjp(
        lambda x: (x[:2], None), lambda _, g: (jnp.full((512, 32), fill).at[ROWS[:2]].add(g),)
    )
    step, args = jax.grad(unrolled(lambda x, w: layer(x, w) + rows(x).sum(0) / 99)), unstacked(6)
    fitted = jaxmem.fit(step, "min")
    assert temporaries(fitted, *args) < temporaries(jax.jit(step), *args)
    assert_close(fitted(*args), jax.jit(step)(*args))


def test_each_of_concatenated_lookups_cuts_out_its_own_part_of_the_gradient():
    edges = np.random.default_rng(0).integers(512, size=(3, 8192))

    def block(x, w):
        messages = jnp.concatenate([x[ends] for ends in edges], -1)
        scores = jnp.sin(messages @ w[:3].reshape(96, 1))
        return x + jax.ops.segment_sum(scores, edges[1], 512) / 9

    step, args = jax.grad(unrolled(block), (0, 1)), unstacked(3)
    fitted = jaxmem.fit(step, "min", offload=False)
    assert_close(fitted(*args), jax.jit(step)(*args))
    shapes = [
        eqn.invars[0].aval.shape
        for eqn in fitted.trace(*args).jaxpr.eqns
        if eqn.primitive is jax.lax.slice_p
    ]
    assert shapes.count((8192, 96)) == 3 * len(edges)
