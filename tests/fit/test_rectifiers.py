"""A plan takes a ReLU's mask from its result. The plain step is the reference."""

import json

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxmem
from benchmarks.measure import matmul_flops
from jaxmem import policies
from tests.fit.test_stored_plans import FIXTURES
from tests.support import assert_close, scanned, stack, temporaries, unrolled, unstacked

SAVE_RESULTS = policies.keep(ops="max") | policies.RECOMPUTE_ALL


@jax.custom_jvp
def relu(x):  # In `lax` alone, so that every JAX traces the same graph.
    return lax.max(x, 0.0)


relu.defjvps(lambda g, _, x: lax.select(lax.gt(x, 0.0), g, lax.full_like(g, 0)))


def rectified(weights, x):
    def loss(weights, x):
        for w in weights:
            x = relu(lax.dot(x, w))
        return lax.reduce_sum(x, (0, 1))

    return jax.grad(loss)(weights, x)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
def test_the_same_elements_get_a_gradient_among_zeros_infinities_and_nans(dtype):
    tiny = float(jnp.finfo(dtype).tiny)
    sizes = np.array([0, tiny / 4, tiny, 1, np.inf, np.nan])
    x = jnp.asarray(np.concatenate([sizes, -sizes]), dtype)
    step = jax.value_and_grad(lambda x: jax.nn.relu(-x).sum())
    chex.assert_trees_all_equal(jaxmem.fit(step, policy=SAVE_RESULTS)(x), jax.jit(step)(x))


@pytest.mark.parametrize(("model", "inputs"), [(unrolled, unstacked), (scanned, stack)])
def test_with_its_result_saved_no_matmul_runs_again(model, inputs):
    step, args = jax.grad(model(lambda x, w: jax.nn.relu(x @ w))), inputs(4)
    fitted, plain = jaxmem.fit(step, policy=SAVE_RESULTS), jax.jit(step)
    assert matmul_flops(fitted, *args) <= matmul_flops(plain, *args)
    assert_close(fitted(*args), plain(*args))


@pytest.mark.parametrize(("name", "matmuls"), [("edition-25-relu", 14), ("edition-26", 11)])
def test_a_plan_has_the_masks_that_it_was_stored_with(name, matmuls):
    fitted = jaxmem.fit(rectified, policy=SAVE_RESULTS, plan=FIXTURES / f"{name}.json")
    args = unstacked(4)
    assert fitted.lower(*args).as_text().count("dot_general") == matmuls
    assert_close(fitted(*args), jax.jit(rectified)(*args))


def test_a_near_miss_is_tried_by_the_edition_before(lucky_heap):
    args = unstacked(4)
    lucky_heap(25, temporaries(jax.jit(rectified), *args) // 2)
    budget = jaxmem.fit(rectified, "min", offload=False).plan(*args).peak_bytes - 1
    plan = jaxmem.fit(rectified, budget, offload=False).plan(*args)
    assert json.loads(plan._details.decisions)["program"] == 25
