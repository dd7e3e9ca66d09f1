"""Scores that are cut along the queries, so that memory grows with the length alone."""

import json
import re

import jax
import jax.numpy as jnp
import optax
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.flatten_util import ravel_pytree
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxmem
from benchmarks import hlo, measure
from benchmarks.h100 import on_h100
from jaxmem import policies
from tests.fit import attentions
from tests.fit.attentions import inputs, loss_with
from tests.fit.test_stored_plans import FIXTURES
from tests.support import assert_close, normal, peak, slow_but, temporaries

LENGTH = 128


def has_a_square(fitted, *args, length=LENGTH):
    """An array with all of the queries and all of the keys: scores, or a mask."""
    shapes = re.findall(r"tensor<([\dx]+)x\w+>", fitted.lower(*args).as_text())
    return any(sum(int(n) >= length for n in shape.split("x")) > 1 for shape in shapes)


def tiles_of(fitted, *args):
    return [int(count) for count in re.findall(r"In (\d+) tiles", str(fitted.plan(*args)))]


def check(step, *args, **options):
    fitted = jaxmem.fit(step, "min", **{"offload": False} | options)
    assert_close(fitted(*args), jax.jit(step)(*args))
    return fitted


@pytest.fixture
def small_masks(small_tiles, monkeypatch):
    monkeypatch.setattr("jaxmem._graph.lifted_masks._LARGE", LENGTH**2)


@pytest.mark.parametrize("scanned", slow_but([True], [False, True]))
def test_memory_grows_with_the_length_and_not_with_its_square(scanned):
    step = jax.grad(loss_with(attentions.given_mask, scanned=scanned))
    fitted = jaxmem.fit(step, "min", offload=False)
    short, long = (jax.eval_shape(lambda n=n: inputs(1, n, 4, 128)) for n in (4096, 16384))
    assert temporaries(fitted, *long) <= 4.4 * temporaries(fitted, *short)
    assert temporaries(fitted, *long) < 16384**2  # One byte for each query and key.


@pytest.mark.parametrize("attention", slow_but([attentions.with_sinks], attentions.LINEAR))
def test_no_array_has_all_queries_and_keys(attention, small_tiles):
    args = inputs(layers=1)
    assert not has_a_square(check(jax.grad(loss_with(attention)), *args), *args)


@pytest.mark.slow
@pytest.mark.parametrize("attention", [attentions.alibi, attentions.given_mask, attentions.causal])
def test_a_mask_from_outside_a_scan_is_made_in_tiles(attention, small_masks):
    args = inputs(batch=2)
    assert not has_a_square(check(jax.grad(loss_with(attention, scanned=True)), *args), *args)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("attention", "scanned"), [(attentions.cropped, False), (attentions.cropped_in_flax, True)]
)
def test_a_mask_that_is_cut_from_a_larger_one_is_made_in_tiles(attention, scanned, small_masks):
    step, args = jax.grad(loss_with(attention, scanned=scanned)), inputs(length=256)
    assert not has_a_square(check(step, *args), *args, length=256)


@pytest.mark.slow
def test_a_mask_of_two_arrays_stays_outside(small_masks):
    def loss(params, x, documents, lengths):
        mask = attentions.mask_of(documents) & (jnp.arange(LENGTH) < lengths[:, None, None, None])
        attention = lambda *args: attentions.given_mask(*args[:4], mask)  # noqa: E731
        return loss_with(attention, scanned=True)(params, x, documents)

    args = *inputs(batch=2), jnp.array([100, 120])
    fitted = check(jax.grad(loss), *args)
    assert has_a_square(fitted, *args) and tiles_of(fitted, *args)


@pytest.mark.slow
def test_where_the_queries_cannot_be_cut_the_heads_are(small_tiles):
    args = inputs(heads=4, layers=1)
    assert tiles_of(check(jax.grad(loss_with(attentions.shifted)), *args), *args) == [4]


def test_a_gradients_norm_leaves_the_tiles_of_a_learned_temperature(small_tiles):
    optimizer = optax.chain(optax.clip_by_global_norm(1), optax.adamw(1e-3))

    def step(params, state, x, documents):
        grads = jax.grad(loss_with(attentions.heated))(params, x, documents)
        return optimizer.update(grads, state, params)

    params, *batch = inputs(layers=1)
    params["others"] = [normal(3, 2)] * 48  # With their updates, they are more than a region holds.
    args = params, optimizer.init(params), *batch
    assert not has_a_square(jaxmem.fit(step, "min", offload=False), *args)


@pytest.mark.slow
def test_a_rule_may_offload_the_result_and_the_plan_lists_the_tile(small_tiles):
    named = lambda *args: checkpoint_name(attentions.causal(*args), "read")  # noqa: E731
    args, policy = inputs(), policies.offload(names="read")
    fitted = check(jax.grad(loss_with(named)), *args, policy=policy, offload=True)
    assert not has_a_square(fitted, *args)
    stored = re.findall(r"@jaxmem_store_start.*-> tensor<(\w+)>", fitted.lower(*args).as_text())
    assert "1x2x4x128xf32" in stored
    assert re.search(r"a tile's work and sums .*\(scores\)", str(fitted.plan(*args)))


@pytest.mark.slow
def test_a_prime_length_with_offload(small_tiles):
    args = inputs(length=131, layers=3)
    fitted = check(jax.grad(loss_with(attentions.packed)), *args, offload=True)
    assert not has_a_square(fitted, *args)


@pytest.mark.slow
def test_the_keys_gradient_in_bfloat16_is_no_worse_than_the_plain_steps(small_tiles):
    step, (params, x, documents) = jax.grad(loss_with(attentions.causal)), inputs(length=1024)
    params, x = jax.tree.map(lambda x: x.astype("bfloat16"), (params, x))
    exact = jax.jit(step)(*jax.tree.map(lambda x: x.astype("float32"), (params, x)), documents)
    fitted = jaxmem.fit(step, "min", offload=False)
    assert tiles_of(fitted, params, x, documents)[0] >= 32
    ours, plain = (
        jnp.linalg.norm(ravel_pytree(each(params, x, documents))[0] - ravel_pytree(exact)[0])
        for each in (fitted, jax.jit(step))
    )
    assert ours <= 1.2 * plain


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "attention"),
    [(AxisType.Auto, attentions.causal), (AxisType.Explicit, attentions.heated)],
)
def test_sharded_queries_add_no_collective(kind, attention, small_tiles):
    mesh = jax.make_mesh((2, 2), ("d", "s"), (kind, kind))
    placed = jax.sharding.reshard if kind == AxisType.Explicit else lax.with_sharding_constraint

    def parallel(q, k, v, *rest):
        return attention(placed(q, P("d", "s")), placed(k, P("d")), placed(v, P("d")), *rest)

    step = jax.grad(loss_with(parallel))
    specs = tuple(NamedSharding(mesh, spec) for spec in (P(), P("d", "s"), P("d")))
    args = jax.device_put(inputs(2, 256, layers=1), specs)
    with jax.set_mesh(mesh):
        fitted = check(step, *args)
        assert not has_a_square(fitted, *args, length=256)
        ours, theirs = (hlo.traffic(f, *args).by_kind.total() for f in (fitted, jax.jit(step)))
        assert ours <= 1.1 * theirs


@pytest.mark.slow
def test_fine_tiles_are_for_budgets_that_need_them(small_tiles, monkeypatch, tmp_path):
    monkeypatch.setattr("jaxmem._graph.tiles.over_sums", lambda platform: 8)
    step, args = jax.grad(loss_with(attentions.causal)), inputs(length=512, heads=4, width=16)
    roomy = jaxmem.fit(step, int(1.3 * 4 * 512 * 512 * 4), offload=False)
    lean = check(step, *args)
    assert 4 * tiles_of(roomy, *args)[0] <= tiles_of(lean, *args)[0]
    lean.plan(*args).save(tmp_path / "plan.json")
    assert peak(jaxmem.fit(step, plan=tmp_path / "plan.json"), *args) == peak(lean, *args)


@pytest.mark.h100
def test_on_a_gpu():
    step = jax.grad(loss_with(attentions.given_mask, scanned=True))
    params, x, documents = jax.eval_shape(lambda: inputs(1, 32768, 4, 256))
    halves = jax.tree.map(lambda x: x.update(dtype=jnp.bfloat16), (params, x))
    shapes, head = on_h100((*halves, documents)), 32768**2 * 2
    fitted = jaxmem.fit(step, "min", offload=False, target="h100")
    assert temporaries(fitted, *shapes) < head / 4
    rival = jax.jit(jax.grad(loss_with(attentions.given_mask, scanned=True, wrap=jax.checkpoint)))
    assert measure.matmul_flops(fitted, *shapes) <= measure.matmul_flops(rival, *shapes)


def masked(weights, x):  # In `lax` alone, so that every JAX traces the same graph.
    def loss(weights):
        shape = len(x), x.shape[1], x.shape[1]
        mask = lax.ge(*(lax.broadcasted_iota("int32", shape, axis) for axis in (1, 2)))
        mask = lax.convert_element_type(mask, x.dtype)

        def block(x, w):
            q = lax.dot_general(x, w, (((2,), (0,)), ((), ())))
            scores = lax.dot_general(q, lax.sin(q), (((2,), (2,)), ((0,), (0,))))
            shares = lax.mul(lax.sin(scores), mask)
            return lax.sin(lax.dot_general(shares, x, (((2,), (1,)), ((0,), (0,)))) / 32), None

        return lax.reduce_sum(lax.scan(block, x, weights)[0], (0, 1, 2))

    return jax.value_and_grad(loss)(weights)


def masked_inputs():
    return normal(0, 2, 8, 8) / 4, normal(1, 2, 1024, 8)


@pytest.mark.parametrize(("edition", "count"), [(23, 2), (24, 4)])
def test_a_plan_has_the_tiles_and_masks_that_it_was_stored_with(edition, count):
    path, args = FIXTURES / f"edition-{edition}-queries.json", masked_inputs()
    fitted = jaxmem.fit(masked, plan=path)
    assert tiles_of(fitted, *args) == [count]
    assert has_a_square(fitted, *args, length=1024) == (edition == 23)
    assert_close(fitted(*args), jax.jit(masked)(*args))


@pytest.mark.slow
def test_a_near_miss_is_tried_by_the_edition_before(small_tiles, lucky_heap):
    lucky_heap(23, 2**15)
    step, args = jax.grad(loss_with(attentions.causal)), inputs(layers=1)
    budget = jaxmem.fit(step, "min", offload=False).plan(*args).peak_bytes - 1
    plan = jaxmem.fit(step, budget, offload=False).plan(*args)
    assert json.loads(plan._details.decisions)["program"] == 23
