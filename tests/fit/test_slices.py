"""Scans whose layers have large weights, which should wait in their stacks."""

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxmem
from benchmarks.measure import hand_jit
from jaxmem import policies
from tests.fit.test_small_bodies import scans
from tests.support import assert_close, normal, scanned, temporaries

WIDTH = 256
WEIGHT = 4 * WIDTH**2


def chain(x, weights):
    for w in weights:
        x = x + 0.3 * jnp.sin(x @ w)
    return x


def inputs(matrices, layers=3, rows=16):
    weights = [normal(seed, layers, WIDTH, WIDTH) / WIDTH**0.5 for seed in range(matrices)]
    return weights, normal(99, rows, WIDTH)


def test_a_layer_holds_few_of_its_weights_and_gradients_at_once():
    step, args = jax.grad(scanned(chain)), inputs(8)
    fitted = jaxmem.fit(step, "min", offload=False)
    assert temporaries(hand_jit(jax.grad(scanned(jax.checkpoint(chain)))), *args) > 8 * WEIGHT
    assert temporaries(fitted, *args) < 4 * WEIGHT
    assert fitted.plan(*args)._details.estimated_temporaries < 4 * WEIGHT
    assert_close(fitted(*args), jax.jit(step)(*args))


@pytest.mark.h100
def test_so_it_does_on_an_h100():
    weights = [jax.ShapeDtypeStruct((3, 4096, 4096), jnp.bfloat16)] * 8
    args = weights, jax.ShapeDtypeStruct((256, 4096), jnp.bfloat16)
    fitted = jaxmem.fit(jax.grad(scanned(chain)), "min", offload=False, target="h100")
    assert temporaries(fitted, *args) < 4 * 2 * 4096**2


def test_a_weight_does_not_wait_from_its_rerun_to_its_gradient():
    step, args = jax.grad(scanned(chain)), inputs(8)
    fitted = jaxmem.fit(step, policy=policies.keep(ops="inputs") | policies.RECOMPUTE_ALL)
    assert temporaries(fitted, *args) < 4 * WEIGHT
    assert_close(fitted(*args), jax.jit(step)(*args))


def test_what_an_iteration_has_saved_is_not_all_copied_out_at_its_start():
    step, args = jax.grad(scanned(chain)), inputs(8, layers=2, rows=2048)
    fitted = jaxmem.fit(step, policy=policies.KEEP_DOTS | policies.keep(ops="add"))
    each = args[1].nbytes
    assert 2 * 16 * each <= temporaries(fitted, *args) < (2 * 16 + 8) * each
    assert_close(fitted(*args), jax.jit(step)(*args))


@pytest.mark.parametrize(("reverse", "offload"), [(False, False), (True, False), (True, True)])
def test_each_iteration_gets_its_own_rows_of_every_kind(reverse, offload):
    def loss(weights, x, shifts, masks, keys):
        def body(x, rows):
            w, shift, mask, key = rows
            y = chain(x + shift, [jnp.where(mask, w[0], 0), w[1], w[1].T])
            return y * jax.random.uniform(key, minval=0.9), (shift, y)

        rows = weights, shifts, masks, keys
        x, (shifts, ys) = jax.lax.scan(body, x, rows, reverse=reverse)
        return jnp.mean(x**2) + jnp.mean(shifts * ys)

    layers, step = 11, jax.grad(loss, (0, 1, 2))
    args = *inputs(2, layers, rows=256), normal(5, layers, 256, WIDTH)
    args += normal(6, layers, WIDTH, WIDTH) > 0, jax.random.split(jax.random.key(0), layers)
    fitted = jaxmem.fit(step, "min", offload=offload)
    assert offload or len(list(scans(fitted.trace(*args).jaxpr))) > 2
    assert_close(fitted(*args), jax.jit(step)(*args))


def test_two_weights_with_one_gradient_both_get_it():
    step = jax.grad(scanned(lambda x, w: chain(x, [w[0] + w[1], w[2]])))
    fitted, args = jaxmem.fit(step, policy=policies.RECOMPUTE_ALL), inputs(3)
    assert_close(fitted(*args), jax.jit(step)(*args))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_sharded_weights_wait_in_their_stacks_too(kind):
    mesh = jax.make_mesh((2,), ("data",), (kind,))
    weights, x = inputs(8, rows=32)
    weights = jax.device_put(weights, NamedSharding(mesh, P(None, "data")))
    args, step = (
        (weights, jax.device_put(x, NamedSharding(mesh, P("data")))),
        jax.grad(scanned(chain)),
    )
    with jax.set_mesh(mesh):
        fitted = jaxmem.fit(step, "min", offload=False)
        assert temporaries(fitted, *args) < 4 * WEIGHT
        assert_close(fitted(*args), jax.jit(step)(*args))
