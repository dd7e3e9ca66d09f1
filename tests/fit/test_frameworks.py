import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest

import jaxmem
from tests.support import BATCH, LAYERS, WIDTH, assert_close, assert_saves, normal, temporaries


class LinenBlock(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return x + 0.1 * nn.gelu(nn.Dense(WIDTH)(nn.LayerNorm()(x))), None


def linen(block):
    model = nn.scan(
        block, variable_axes={"params": 0}, split_rngs={"params": True}, length=LAYERS
    )()
    return model, jax.grad(lambda params, x: (model.apply(params, x, None)[0] ** 2).mean())


@pytest.mark.slow
def test_linen_scan_with_and_without_remat():
    (model, bare), (_, rematted) = linen(LinenBlock), linen(nn.remat(LinenBlock))
    x = normal(0, BATCH, WIDTH)
    params = model.init(jax.random.key(0), x, None)
    assert_saves(bare, params, x)
    fitted = assert_saves(rematted, params, x, share=1)
    assert temporaries(fitted, params, x) <= temporaries(jax.jit(bare), params, x) / 3


def equinox_step(model, x, key):
    loss, gradients = eqx.filter_value_and_grad(
        lambda model: (jax.vmap(lambda row: model(row, key=key))(x) ** 2).mean()
    )(model)
    return eqx.apply_updates(model, jax.tree.map(lambda g: -0.1 * g, gradients)), loss


def equinox_model(depth):
    mlp = eqx.nn.MLP(WIDTH, WIDTH, WIDTH, depth, jnp.sin, key=jax.random.key(0))
    return eqx.nn.Sequential([eqx.nn.Dropout(0.1), mlp])


@pytest.mark.slow
def test_an_equinox_model_with_functions_and_numbers_as_leaves():
    args = equinox_model(LAYERS), normal(0, BATCH, WIDTH), jax.random.key(1)
    fitted, plain = jaxmem.fit(equinox_step, "min"), eqx.filter_jit(equinox_step)
    theirs = plain.lower(*args).compile().compiled.memory_analysis().temp_size_in_bytes
    assert temporaries(fitted, *args) <= theirs / 3
    fitted.verify(*args)
    ours, expected = eqx.partition(fitted(*args), eqx.is_array), plain(*args)
    assert_close(ours[0], eqx.filter(expected, eqx.is_array))
    assert ours[1] == eqx.filter(expected, eqx.is_array, inverse=True)


@pytest.mark.filterwarnings("ignore:Some donated buffers were not usable")
def test_a_step_under_filter_jit_keeps_its_donation_and_its_static_numbers():
    @eqx.filter_jit(donate="all-except-first")
    def step(x, model, repeats):
        for _ in range(repeats):
            model, _ = equinox_step(model, x, jax.random.key(0))
        return model

    x, model = normal(0, 4, WIDTH), equinox_model(1)
    jaxmem.fit(step)(x, model, 2)
    assert model[1].layers[0].weight.is_deleted() and not x.is_deleted()
