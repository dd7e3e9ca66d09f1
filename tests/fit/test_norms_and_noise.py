"""Norms in float32 and dropout, by a GPU's rules: run on a CPU, and compiled for an H100."""

import json

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxmem
from benchmarks.h100 import on_h100
from jaxmem import policies
from tests.fit.test_h100 import assert_no_worse_than_a_checkpoint
from tests.fit.test_sections import barriers
from tests.fit.test_stored_plans import FIXTURES, deciding
from tests.support import assert_close, normal, scanned, stack, temporaries, unrolled, unstacked


def dropout(key, x):
    return jnp.where(jax.random.bernoulli(key, 0.9, x.shape), x / 0.9, 0)


def with_keys(model, block):
    """The loss and gradient of `block(x, w, key)`, with a key for each layer."""

    def step(weights, x, key):
        keys = jax.random.split(key, len(weights))
        layers = (weights, keys) if model is scanned else list(zip(weights, keys, strict=True))
        loss = model(lambda x, both: block(x, *both))
        value, gradient = jax.value_and_grad(loss, allow_int=True)(layers, x)
        return value, gradient[0] if model is scanned else [w for w, _ in gradient]

    return step


def noisy(x, w, key):
    first, second = jax.random.split(key)
    hidden = dropout(first, jnp.tanh(x @ w))
    return x + hidden * (1 + 0.3 * jax.random.normal(second, x.shape))


@pytest.mark.parametrize(("model", "data"), [(unrolled, unstacked), (scanned, stack)])
@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey], ids=["typed", "raw"])
def test_a_rerun_draws_the_same_noise(large_gpu_rules, model, data, make_key):
    step, args = with_keys(model, noisy), (*data(3), make_key(0))
    fitted = jaxmem.fit(step, policy=policies.RECOMPUTE_ALL)
    draws = str(fitted.trace(*args).jaxpr).count(" random_bits[")
    assert draws > 2 * (3 if model is unrolled else 1)
    assert_close(fitted(*args), jax.jit(step)(*args))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_noise_on_rows_that_are_sharded(large_gpu_rules, kind):
    mesh, (weights, x) = jax.make_mesh((4,), ("data",), (kind,)), stack(4)
    step, x = with_keys(scanned, noisy), jax.device_put(x, NamedSharding(mesh, P("data")))
    with jax.set_mesh(mesh):
        args = weights, x, jax.random.key(0)
        assert_close(jaxmem.fit(step, policy=policies.RECOMPUTE_ALL)(*args), jax.jit(step)(*args))


def test_an_earlier_plan_keeps_a_barrier_after_its_random_bits(large_gpu_rules):
    step, args = with_keys(unrolled, noisy), (*unstacked(3), jax.random.key(0))
    fitted = jaxmem.fit(step, policy=policies.RECOMPUTE_ALL)
    plan = fitted.plan(*args)
    decisions = json.loads(plan._details.decisions) | {"joined": False}

    def pinned(edition):
        earlier = deciding(plan, decisions | {"edition": edition, "program": edition})
        return jaxmem.fit(step, policy=policies.RECOMPUTE_ALL, plan=earlier)

    assert barriers(pinned(18), *args) > barriers(pinned(19), *args)
    assert_close(pinned(18)(*args), pinned(19)(*args))


def normed(weights, x):  # In `lax` alone, so that every JAX traces the same graph.
    def loss(weights, x):
        for w in weights:
            wide = lax.convert_element_type(x, jnp.float32)
            sums = lax.broadcast_in_dim(lax.reduce_sum(lax.mul(wide, wide), (0,)), x.shape, (1,))
            y = lax.convert_element_type(lax.mul(wide, lax.log(sums)), x.dtype)
            x = lax.add(x, lax.dot(lax.sin(lax.dot(y, w)), w))
        return lax.reduce_sum(x, (0, 1))

    return jax.grad(loss)(weights, x)


def normed_inputs():
    weights = [normal(at, 32, 32, dtype=jnp.bfloat16) / 32 for at in range(3)]
    return weights, normal(3, 512, 32, dtype=jnp.bfloat16)


def casts(step, *args):
    return step.lower(*args).as_text().count("(tensor<512x32xbf16>) -> tensor<512x32xf32>")


@pytest.mark.parametrize(("name", "count"), [("edition-18-norms", 8), ("edition-19", 10)])
def test_a_plan_casts_as_often_as_it_was_stored(large_gpu_rules, name, count):
    args = normed_inputs()
    fitted = jaxmem.fit(normed, policy=policies.RECOMPUTE_ALL, plan=FIXTURES / f"{name}.json")
    assert casts(fitted, *args) == count
    assert_close(fitted(*args), jax.jit(normed)(*args), tolerance=0.05)


def group_norm(x):
    y = x.astype(jnp.float32).reshape(*x.shape[:2], 32, -1)
    y = (y - y.mean((1, 3), keepdims=True)) * lax.rsqrt(y.var((1, 3), keepdims=True) + 1e-5)
    return y.reshape(x.shape).astype(x.dtype)


def response_norm(x):
    lengths = jnp.sqrt((x.astype(jnp.float32) ** 2).sum(1, keepdims=True))
    return x + x * (lengths / (lengths.mean(-1, keepdims=True) + 1e-6)).astype(x.dtype)


def wide_shapes():
    sizes = (1024, 4096), (4096, 1024), (16, 512, 1024)
    *weights, x = on_h100([jax.ShapeDtypeStruct(size, "bfloat16") for size in sizes])
    return [weights] * 3, x


@pytest.mark.h100
@pytest.mark.parametrize(
    "hidden",
    [lambda h: jax.nn.silu(group_norm(h)), lambda h: response_norm(jax.nn.gelu(h))],
    ids=["groups", "responses"],
)
def test_a_norm_over_the_sequence_is_no_worse_than_under_a_checkpoint(hidden):
    def block(x, w):
        return x + hidden(x @ w[0]) @ w[1]

    assert_no_worse_than_a_checkpoint(unrolled, block, wide_shapes())


@pytest.mark.h100
def test_dropout_takes_a_byte_for_each_element():
    def block(x, w, key):
        return x + dropout(key, jax.nn.relu(x @ w[0])) @ w[1]

    key, hidden = on_h100(jax.ShapeDtypeStruct((2,), "uint32")), 2 * 16 * 512 * 4096
    fitted = jaxmem.fit(with_keys(unrolled, block), "min", offload=False, target="h100")
    # Two hidden arrays, the mask, and the layers' inputs. The random bits would be two more.
    assert temporaries(fitted, *wide_shapes(), key) < 3.3 * hidden
