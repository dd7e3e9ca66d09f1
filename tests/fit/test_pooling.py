"""On a CPU, a plan runs a pool's gradient in its own way. JAX's is the reference."""

import json

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxmem
from jaxmem import policies
from tests.fit.test_stored_plans import deciding
from tests.support import assert_saves, normal, temporaries, unrolled, unstacked


def pullback(window, strides, padding, least=False):
    start, pick = (np.inf, jax.lax.min) if least else (-np.inf, jax.lax.max)

    def step(x):
        y, back = jax.vjp(
            lambda x: jax.lax.reduce_window(x, start, pick, window, strides, padding), x
        )
        # Small integers, so that sums in any order are equal.
        return back(
            jnp.zeros_like(y) + (jnp.arange(y.size).reshape(y.shape) % 7 + 1).astype(y.dtype)
        )

    return step


def assert_same(step, x, *, is_ours=True):
    fitted = jaxmem.fit(step, policy=policies.keep())
    assert ("select_and_scatter" not in fitted.lower(x).as_text()) == is_ours
    chex.assert_trees_all_equal(fitted(x), jax.jit(step)(x))


@pytest.mark.parametrize("seed", range(12))
def test_any_window_among_ties_infinities_and_nans(seed):
    rng = np.random.default_rng(seed)
    window = (1, rng.integers(2, 4), rng.integers(1, 4), 1)
    strides = (1, *rng.integers(1, 5, 2), 1)
    padding = ((0, 0), *((rng.integers(3), rng.integers(3)) for _ in range(2)), (0, 0))
    x = rng.choice([0, 0, 1, 1, 2, -1, np.inf, -np.inf, np.nan], (2, 9, 8, 3))
    dtype = (jnp.float32, jnp.bfloat16, jnp.float16)[seed % 3]
    assert_same(pullback(window, strides, padding, least=seed % 2), jnp.asarray(x, dtype))


@pytest.mark.parametrize("seed", range(8))
def test_any_wide_window_among_ties_infinities_and_nans(seed):
    rng = np.random.default_rng(seed)
    window = rng.permutation([rng.integers(1, 3), *rng.integers(6, 8, 2)]).tolist()
    strides, padding = rng.integers(1, 4, 3).tolist(), rng.integers(8, size=(3, 2)).tolist()
    # So that a window often has one of the last three, and often has none.
    x = rng.choice([*range(-20, 20), np.inf, -np.inf, np.nan], (9, 11, 12))
    dtype = (jnp.float32, jnp.float16)[seed // 4]
    assert_same(pullback(window, strides, padding, least=seed % 2), jnp.asarray(x, dtype))


@pytest.mark.parametrize("padding", ["VALID", ((0, 0), (1, 2), (2, 0))])
def test_a_window_of_one_element(padding):
    x = np.random.default_rng(0).choice([0, 1, np.inf, -np.inf, np.nan], (2, 9, 8))
    assert_same(pullback((1, 1, 1), (1, 2, 3), padding), jnp.asarray(x, jnp.float32))


def test_a_window_with_a_long_side_is_left_to_xla():
    assert_same(pullback((1, 2, 28), (1, 3, 3), "SAME"), normal(0, 2, 12, 40), is_ours=False)


@pytest.mark.parametrize("side", [3, 6])
@pytest.mark.parametrize("how", ["auto", "explicit", "manual", "split"])
def test_sharded_images(how, side):
    mesh = jax.make_mesh((4,), ("d",), (AxisType.Explicit if how == "explicit" else AxisType.Auto,))
    step = pullback((1, side, side), (1, 2, 2), "SAME")
    spec = P(None, "d") if how == "split" else P("d")
    if how == "manual":
        step = jax.shard_map(step, mesh=mesh, in_specs=spec, out_specs=spec)
    with jax.set_mesh(mesh):
        x = jax.device_put(normal(0, 8, 16, 16), NamedSharding(mesh, spec))
        assert_same(step, x, is_ours=how != "split")


def test_the_memory_of_pooling_layers_does_not_grow_with_their_number():
    def block(x, w):
        pooled = jax.lax.reduce_window(x @ w, -np.inf, jax.lax.max, (2, 1), (2, 1), "VALID")
        return x + jnp.repeat(jnp.sin(pooled), 2, 0)

    args = unstacked(8)
    fitted = assert_saves(jax.grad(unrolled(block)), *args)
    assert temporaries(fitted, *args) < 6 * args[1].nbytes


def test_an_older_plan_leaves_a_window_of_one_element_to_xla():
    step, x, keep = pullback((1, 1), (2, 2), "VALID"), normal(0, 8, 8), policies.keep()
    plan = jaxmem.fit(step, policy=keep).plan(x)
    older = deciding(plan, json.loads(plan._details.decisions) | {"program": 25})
    assert "select_and_scatter" in jaxmem.fit(step, policy=keep, plan=older).lower(x).as_text()
