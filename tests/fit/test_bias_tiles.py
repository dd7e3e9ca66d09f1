"""A learned bias on the scores, of which each tile makes its own part and its own gradient."""

import json

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxmem
from benchmarks.h100 import on_h100
from tests.fit import attentions
from tests.fit.attentions import BUCKETS, LOW, distances, inputs, loss_with
from tests.fit.test_query_tiles import check, has_a_square, tiles_of
from tests.fit.test_stored_plans import FIXTURES
from tests.support import assert_close, normal, slow_but, temporaries

pytestmark = pytest.mark.usefixtures("small_tiles")


def looked_up(table, documents):
    return table.T[jnp.clip(distances(documents), 0, BUCKETS - 1)].transpose(2, 0, 1)[None]


def with_a_mask(table, documents):
    return looked_up(table, documents) + jnp.where(attentions.mask_of(documents), 0, LOW / 1e8)


def under_a_mask(table, documents):
    return jnp.where(distances(documents) >= 0, 2 * looked_up(table, documents), LOW)


def one_hot(table, documents):
    rows = jax.nn.one_hot(jnp.abs(distances(documents)) % BUCKETS, BUCKETS)
    return jnp.einsum("qkr,hr->hqk", rows, table)[None]


def squashed(table, documents):
    return jnp.tanh(looked_up(table, documents))


def sharing(bias_of):
    """All layers add one bias, as in T5."""

    def loss(params, x, documents):
        bias = bias_of(params["table"], documents)

        def attention(q, k, v, *_):
            return attentions.attend(attentions.scores(q, k) + bias, v)

        return loss_with(attention)(params, x, documents)

    return loss


def changing(q, k, v, table, documents):
    """From layer to layer, or else JAX would make it before a scan."""
    return attentions.attend(attentions.scores(q, k) + looked_up(table * v.mean(), documents), v)


OWN = [
    (attentions.bucketed, False),
    (changing, True),
    (attentions.one_hot_buckets, False),
    (attentions.by_distance, False),
]


@pytest.mark.parametrize(("attention", "scanned"), slow_but(OWN[:1], OWN))
def test_a_layers_own_bias_is_never_whole(attention, scanned, monkeypatch):
    monkeypatch.setattr("jaxmem._graph.lifted_masks._LARGE", 128**2)
    args = inputs(batch=2)
    assert not has_a_square(check(jax.grad(loss_with(attention, scanned=scanned)), *args), *args)


SHARED = [(with_a_mask, 2), (looked_up, 1), (looked_up, 2), (under_a_mask, 2), (one_hot, 1)]


@pytest.mark.parametrize(("bias_of", "batch"), slow_but(SHARED[:1], SHARED))
def test_a_bias_that_layers_share_is_never_whole(bias_of, batch):
    args = inputs(batch, layers=3)
    assert not has_a_square(check(jax.grad(sharing(bias_of)), *args), *args)


@pytest.mark.slow
@pytest.mark.parametrize("after", [jnp.abs, lambda grad: 1e6 * (grad * grad)])
def test_a_sum_of_the_layers_terms_is_not_taken_apart_through_a_curve(after):
    @jax.custom_vjp
    def curved(bias):
        return bias

    curved.defvjp(lambda bias: (bias, None), lambda _, grad: (after(grad),))
    check(jax.grad(sharing(lambda *args: curved(looked_up(*args)))), *inputs(2, layers=3))


@pytest.mark.slow
def test_a_shared_bias_with_a_function_of_each_element_gets_its_gradient():
    check(jax.grad(sharing(squashed)), *inputs(2, layers=3))


@pytest.mark.slow
def test_the_tables_gradient_is_as_near_to_float64s_as_the_plain_steps():
    step, (params, x, documents) = jax.grad(sharing(looked_up)), inputs(length=1024, layers=3)
    with jax.enable_x64():
        exact = jax.jit(step)(*jax.tree.map(lambda x: x.astype("float64"), (params, x)), documents)
        exact = exact["table"].astype("float32")
    ours, plain = (
        jnp.linalg.norm(each(params, x, documents)["table"] - exact)
        for each in (jaxmem.fit(step, "min", offload=False), jax.jit(step))
    )
    assert ours <= plain


@pytest.mark.slow
@pytest.mark.parametrize("spec", [P("d"), P(None, "d")])
def test_on_several_devices(spec):
    mesh = jax.make_mesh((2,), ("d",), (AxisType.Auto,))
    specs = tuple(NamedSharding(mesh, each) for each in (P(), spec, spec))
    args = jax.device_put(inputs(2, 256), specs)
    assert not has_a_square(check(jax.grad(sharing(looked_up)), *args), *args, length=256)


@pytest.mark.h100
def test_on_a_gpu():
    params, x, documents = jax.eval_shape(lambda: inputs(1, 16384, 4, 256))
    shapes = on_h100((params, x, documents))
    fitted = jaxmem.fit(jax.grad(sharing(with_a_mask)), "min", offload=False, target="h100")
    assert temporaries(fitted, *shapes) < 16384**2 * 4  # One head's bias.


def biased(weights, slopes, x):  # In `lax` alone, so that every JAX traces the same graph.
    def loss(weights, slopes):
        shape = x.shape[1], x.shape[1]
        apart = lax.sub(*(lax.broadcasted_iota(x.dtype, shape, axis) for axis in (0, 1)))
        bias = lax.mul(apart, lax.broadcast_in_dim(slopes, shape, (1,)))
        y, bias = x, lax.broadcast_in_dim(bias, (len(x), *shape), (1, 2))
        for w in weights:
            q = lax.dot_general(y, w, (((2,), (0,)), ((), ())))
            scores = lax.dot_general(q, lax.sin(q), (((2,), (2,)), ((0,), (0,))))
            shares = lax.sin(lax.add(scores, bias))
            y = lax.sin(lax.dot_general(shares, y, (((2,), (1,)), ((0,), (0,)))) / 32)
        return lax.reduce_sum(y, (0, 1, 2))

    return jax.value_and_grad(loss, (0, 1))(weights, slopes)


def biased_inputs():
    return [normal(at, 8, 8) / 4 for at in range(2)], normal(2, 128) / 128, normal(3, 2, 128, 8)


@pytest.mark.parametrize("name", ["edition-26-bias", "edition-27"])
def test_a_plan_has_the_tiles_that_it_was_stored_with(name):
    fitted, args = jaxmem.fit(biased, plan=FIXTURES / f"{name}.json"), biased_inputs()
    assert bool(tiles_of(fitted, *args)) == (name == "edition-27")
    assert_close(fitted(*args), jax.jit(biased)(*args))


@pytest.mark.slow
def test_a_near_miss_is_tried_by_the_edition_before(lucky_heap):
    lucky_heap(26, 2**15)
    step, args = jax.grad(loss_with(attentions.causal)), inputs(layers=1)
    budget = jaxmem.fit(step, "min", offload=False).plan(*args).peak_bytes - 1
    plan = jaxmem.fit(step, budget, offload=False).plan(*args)
    assert json.loads(plan._details.decisions)["program"] == 26
