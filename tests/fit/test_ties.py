"""A rerun may round otherwise than the first run did, and no tie may be lost through that."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxmem
from jaxmem import policies
from jaxmem._graph import primitives
from tests.support import assert_close, normal, unrolled, unstacked


def largest(x):
    return x.max(-1, keepdims=True)


def second_largest(x):
    return jax.lax.top_k(x, 2)[0][:, 1:]


def scaled(x):
    return x * jnp.sin(largest(x))


def above(x, threshold):
    return jnp.where(x >= threshold, x, 0)


def equal(x, most):
    return (x == most).astype(x.dtype)


def in_a_scan(function):
    def run(*arrays):
        parts = [x.reshape(-1, 4, x.shape[-1]).swapaxes(0, 1) for x in arrays]
        result = jax.lax.map(lambda rows: function(*rows), parts)
        return result.swapaxes(0, 1).reshape(-1, result.shape[-1])

    return run


def in_a_cond(function):
    return lambda x: jax.lax.cond(x[0, 0] < 99, function, jnp.sin, x)


def in_a_shard_map(function):
    def run(x):
        mesh = jax.make_mesh((2,), ("d",), (AxisType.Auto,))
        return jax.shard_map(function, mesh=mesh, in_specs=P("d"), out_specs=P("d"))(x)

    return run


def by_hand(forward, winners):
    @jax.custom_vjp
    def most(x):
        return forward(x)

    most.defvjp(lambda x: (y := forward(x), (x, y)), lambda saved, ct: (winners(*saved) * ct,))
    return lambda x: x * jnp.sin(most(x))


def through_many_views(x):
    return scaled(x.reshape(4, -1, 32).swapaxes(0, 1).reshape(2, -1, 32).mT.mT.reshape(x.shape))


def peaks(x):
    return above(x, jax.lax.reduce_window(x, -np.inf, jax.lax.max, (1, 3), (1, 1), "SAME"))


CASES = {
    "max": scaled,
    "max of views": through_many_views,
    "max in a scan": in_a_scan(scaled),
    "max in a cond": in_a_cond(scaled),
    "max in a shard_map": in_a_shard_map(scaled),
    "max in a scan in a cond": in_a_cond(in_a_scan(scaled)),
    "scattered max": lambda x: x.at[jnp.arange(len(x)) // 2].max(jnp.full(x.shape, 0.5)),
    "own gradient in a scan": by_hand(largest, in_a_scan(equal)),
    "own gradient by order": by_hand(largest, lambda x, most: (x >= most).astype(x.dtype)),
    "threshold": lambda x: above(x, second_largest(x)),
    "threshold in a scan": in_a_scan(lambda x: above(x, second_largest(x))),
    "threshold from outside a scan": lambda x: in_a_scan(above)(x, second_largest(x)),
    "threshold out of a shard_map": lambda x: above(x, in_a_shard_map(second_largest)(x)),
    "threshold by its index": lambda x: above(x, x.take(jnp.argmax(x[0]), 1)[:, None]),
    "peaks": peaks,
    "difference from the max": lambda x: x * (x - largest(x) == 0),
    "difference from a threshold": lambda x: x * (0 <= x - second_largest(x)),  # noqa: SIM300
    "rectified difference": lambda x: jax.nn.relu(jax.lax.stop_gradient(second_largest(x)) - x),
    "share of the max": lambda x: (y := jnp.exp(x)) * (y / largest(y) >= 1) / 9,
    "median": lambda x: above(x, jnp.median(x[:, 1:], -1, keepdims=True)),
    "quantile": lambda x: above(x, jnp.quantile(x[:, :5], 0.75, -1, keepdims=True)),
}
SAVED = {
    "threshold out of a shard_map": "shard_map",
    "threshold by its index": "gather",
    "median": "gather",
    "quantile": "gather",
}


@pytest.mark.parametrize("case", CASES)
def test_what_won_in_the_forward_pass_gets_the_gradient(case, drift):
    block = lambda x, w: x + 0.1 * jnp.sin(CASES[case](drift(x @ w))) @ w  # noqa: E731
    step, args = jax.grad(unrolled(block)), unstacked(2, 64)
    picks = policies.keep(ops=SAVED.get(case) or re.compile(".*[_-]max|top_k"))
    fitted = jaxmem.fit(step, policy=picks | policies.RECOMPUTE_ALL)
    assert_close(fitted(*args), jax.jit(step)(*args))


ACTIVATIONS = {
    "max": scaled,
    "max of a clip": lambda x: scaled(jnp.clip(x / 9, -1, 1)),
    "max of magnitudes": lambda x: scaled(jax.lax.abs(x)),
}


@pytest.mark.parametrize("case", ACTIVATIONS)
def test_nor_is_a_tie_lost_where_an_activation_is_remade_after_a_matmul(case, drift, monkeypatch):
    monkeypatch.setattr(primitives, "_DEAR", primitives._DEAR | {"drift"})

    def block(x, w):
        h = x @ w
        return x + 0.1 * (ACTIVATIONS[case](drift(h)) * h) @ w

    step, args = jax.grad(unrolled(block)), unstacked(2, 64)
    fitted = jaxmem.fit(step, policy=policies.RECOMPUTE_ALL)
    assert_close(fitted(*args), jax.jit(step)(*args))


def test_a_threshold_does_not_keep_its_operand_from_being_recomputed(drift):
    step = jax.grad(unrolled(lambda x, w: above(y := drift(x @ w), second_largest(y))))
    fitted, args = jaxmem.fit(step, policy=policies.RECOMPUTE_ALL), unstacked(2, 64)
    text = str(fitted.trace(*args).jaxpr)
    assert text.count("= ge ") == 2 < text.count("= drift ")


@pytest.mark.parametrize("in_a_loop", [False, True])
def test_singular_vectors_keep_their_signs(in_a_loop, drift):
    def decompose(x):
        return jnp.linalg.svd(drift(x), full_matrices=False)

    def loss(x):
        u, s, vt = jax.lax.map(decompose, x) if in_a_loop else decompose(x)
        with jax.named_scope("saved"):
            scaled = u * jnp.tanh(s)[:, None]
        return jnp.sin(scaled @ vt).sum()

    # The singular values lie well apart, so that the gradient hardly moves with the drift.
    left, _, right = np.linalg.svd(normal(0, 1024, 8, 8))
    x, step = left * np.linspace(0.2, 2, 8, dtype=np.float32) @ right, jax.value_and_grad(loss)
    by_rule = jaxmem.fit(step, policy=policies.keep(scope="saved") | policies.RECOMPUTE_ALL)
    for fitted in (by_rule, jaxmem.fit(step, "min", offload=False)):
        assert_close(fitted(x)[1], jax.jit(step)(x)[1], 1e-3)
