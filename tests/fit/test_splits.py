"""Gates that are split from one matmul's result."""

import json

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxmem
from benchmarks.measure import hand_jit, matmul_flops
from jaxmem import policies
from tests.fit.test_stored_plans import FIXTURES, deciding
from tests.support import assert_close, normal, peak, scanned, slow_but, temporaries, unrolled


@pytest.fixture(params=["cpu", "gpu"])
def rules(request):
    if request.param == "gpu":
        request.getfixturevalue("gpu_rules")


def gated(x, w):
    normed = x * lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6)
    gate, value = jnp.split(normed @ w[0], 2, -1)
    return x + (jax.nn.gelu(gate) * checkpoint_name(value, "value")) @ w[1]


def uneven(x, w):
    _, gate, empty, scale, value = jnp.split(x @ w[0], [31, 63, 63, 64], -1)
    hidden = jnp.concatenate([gate, empty, -gate], -1) * jnp.tanh(scale * value)
    return x + hidden @ w[1]


def apart(x, w):
    early, late = jnp.split(jnp.sin(x @ w[0]), 2, -1)
    return x + (late * jnp.tanh(early @ w[1] @ w[1].T)) @ w[1]


def indexed(x, w):
    both = (x @ w[0]).reshape(len(x), 2, -1)
    return x + (jnp.tanh(both[:, 0]) * both[:, 1]) @ w[1]


def inputs(model, layers=3, width=16, batch=512):
    shapes = (layers, width, 8 * width), (layers, 4 * width, width)
    weights = [normal(at, *shape) / (4 * shape[1]) ** 0.5 for at, shape in enumerate(shapes)]
    layered = weights if model is scanned else list(zip(*weights, strict=True))
    return layered, normal(2, batch, width)


@pytest.mark.parametrize("model", [unrolled, scanned])
@pytest.mark.parametrize("block", slow_but([uneven], [gated, uneven, apart, indexed]))
def test_the_gradient_is_the_plain_one(rules, block, model):
    step, args = jax.value_and_grad(model(block), (0, 1)), inputs(model)
    assert_close(jaxmem.fit(step, "min")(*args), jax.jit(step)(*args))


def test_gated_blocks_recompute_less_than_under_a_checkpoint_at_its_peak():
    weights, x = inputs(unrolled, 5, 128, 1024)
    step, args = jax.value_and_grad(unrolled(gated)), (weights, x.reshape(8, 128, 128))
    theirs = hand_jit(jax.value_and_grad(unrolled(jax.checkpoint(gated))))
    fitted = jaxmem.fit(step, peak(theirs, *args), offload=False)
    assert matmul_flops(fitted, *args) < matmul_flops(theirs, *args)


def test_no_barrier_parts_the_last_steps_of_a_clipped_gates_gradient():
    def block(x, w):
        hidden = x * lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) @ w[0]
        gate, value = jnp.minimum(hidden[..., ::2], 1), jnp.clip(hidden[..., 1::2], -1, 1)
        return x + (gate * jax.nn.sigmoid(1.702 * gate) * (value + 1)) @ w[1]

    weights, x = inputs(unrolled, 3, 128, 1024)
    step, args = jax.value_and_grad(unrolled(block)), (weights, x.reshape(8, 128, 128))
    fitted = jaxmem.fit(step, "min", offload=False)
    assert temporaries(fitted, *args) < 3.5 * 8 * x.nbytes  # In results of the first matmul.
    plan = fitted.plan(*args)
    earlier = deciding(plan, json.loads(plan._details.decisions) | {"edition": 17, "program": 17})
    assert temporaries(jaxmem.fit(step, plan=earlier), *args) > 4 * 8 * x.nbytes
    assert_close(fitted(*args), jax.jit(step)(*args))


def test_a_rule_selects_one_part():
    step, args = jax.grad(unrolled(gated)), inputs(unrolled)
    fitted = jaxmem.fit(step, policy=policies.offload(names="value"))
    assert fitted.plan(*args).offloaded_bytes == 3 * 4 * args[1].nbytes
    assert_close(fitted(*args), jax.jit(step)(*args))


def test_a_part_is_compared_with_the_maximum_of_its_own_run(rules, drift):
    def block(x, w):
        gate, value = jnp.split(drift(x @ w[0]), 2, -1)
        return x + (gate.max(-1, keepdims=True) * value) @ w[1]

    step, args = jax.grad(unrolled(block)), inputs(unrolled)
    fitted = jaxmem.fit(step, "min", offload=False)
    assert fitted.plan(*args).recomputed_bytes
    assert_close(fitted(*args), jax.jit(step)(*args))


@pytest.mark.parametrize("kind", slow_but([AxisType.Explicit], [AxisType.Auto, AxisType.Explicit]))
def test_rows_that_are_sharded(rules, kind):
    mesh, (weights, x) = jax.make_mesh((4,), ("data",), (kind,)), inputs(unrolled)
    step, x = jax.grad(unrolled(gated)), jax.device_put(x, NamedSharding(mesh, P("data")))
    with jax.set_mesh(mesh):
        assert_close(jaxmem.fit(step, "min")(weights, x), jax.jit(step)(weights, x))


def forked(weights, x):  # In `lax` alone, so that every JAX traces the same graph.
    def loss(weights, x):
        for w in weights:
            gate, value = lax.split(lax.dot(x, w[0]), (64, 64), 1)
            x = lax.dot(lax.mul(lax.sin(gate), value), w[1])
        return lax.reduce_sum(x, (0, 1))

    return jax.grad(loss)(weights, x)


@pytest.mark.parametrize(("name", "is_whole"), [("edition-17-split", True), ("edition-18", False)])
def test_a_plan_has_the_splits_that_it_was_stored_with(name, is_whole):
    plan, args = jaxmem.Plan.load(FIXTURES / f"{name}.json"), inputs(unrolled)
    fitted = jaxmem.fit(forked, plan=plan)
    assert (" split[" in str(fitted.trace(*args).jaxpr)) == is_whole
    assert matmul_flops(fitted, *args) == plan._details.flops[1] > plan._details.flops[0]
    assert_close(fitted(*args), jax.jit(forked)(*args))
