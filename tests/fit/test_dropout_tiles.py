"""Dropout on attention's shares, whose random bits each tile makes for itself."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxmem
from benchmarks.h100 import on_h100
from jaxmem import policies
from jaxmem._graph import draws
from tests.fit import attentions
from tests.fit.test_query_tiles import check, has_a_square
from tests.fit.test_stored_plans import FIXTURES
from tests.support import assert_close, normal, peak, slow_but, temporaries

pytestmark = pytest.mark.usefixtures("small_tiles")


def each(key, shares, rate):
    return jnp.where(jax.random.bernoulli(key, 1 - rate, shares.shape), shares / (1 - rate), 0)


def shared(key, shares, rate):
    """One mask for all examples and heads, as Flax has it."""
    kept = jax.random.bernoulli(key, 1 - rate, (1, 1, *shares.shape[2:]))
    return shares * (kept.astype(shares.dtype) / (1 - rate))


def by_head(key, shares, rate):
    """A key for each example and head, as Equinox has it."""
    keys = jax.random.split(key, shares.shape[:2])
    return jax.vmap(jax.vmap(lambda key, own: each(key, own, rate)))(keys, shares)


def in_16_bits(key, shares, rate):
    return jnp.where(jax.random.bernoulli(key, jnp.float16(0.75), shares.shape), shares, 0)


def loss_with(dropout, *, scanned=False, placed=lambda q: q):
    def loss(weights, x, key, rate):
        def block(x, layer):
            q, k, v = (y.reshape(*x.shape[:2], 2, -1) for y in jnp.split(x @ layer[0], 3, -1))
            shares = dropout(layer[1], jax.nn.softmax(attentions.scores(placed(q), k)), rate)
            return x + attentions.mixed(shares, v).reshape(x.shape), None

        layers = weights, jax.random.split(key, len(weights))
        if scanned:
            x, _ = lax.scan(block, x, layers)
        else:
            for layer in zip(*layers, strict=True):
                x, _ = block(x, layer)
        return jnp.mean(x.astype("float32") ** 2)

    return loss


def inputs(batch=1, length=128, width=8, layers=1, key=None):
    weights = normal(0, layers, width, 3 * width) / width**0.5
    key = jax.random.key(5) if key is None else key
    return weights, normal(1, batch, length, width), key, jnp.float32(0.25)


@pytest.mark.parametrize("dropout", slow_but([each], [each, shared, by_head, in_16_bits]))
def test_tiles_draw_the_plain_steps_mask(dropout):
    args = inputs(length=131)  # Some queries are left over.
    assert not has_a_square(check(jax.value_and_grad(loss_with(dropout)), *args), *args, length=131)


@pytest.mark.slow
def test_in_a_scan_by_a_gpus_rules_with_a_raw_key(gpu_rules, tmp_path):
    step, args = (
        jax.grad(loss_with(each, scanned=True)),
        inputs(2, 128, 8, 3, jax.random.PRNGKey(5)),
    )
    fitted = check(step, *args)
    assert not has_a_square(fitted, *args)
    fitted.plan(*args).save(tmp_path / "plan.json")
    assert peak(jaxmem.fit(step, plan=tmp_path / "plan.json"), *args) == peak(fitted, *args)


@pytest.mark.slow
@pytest.mark.parametrize("cause", ["rbg", "unpartitioned", "unknown"])
def test_bits_that_do_not_follow_from_their_index_stay_whole(cause, monkeypatch):
    if cause == "unknown":
        monkeypatch.setattr(draws, "are_known", lambda: False)
    args = inputs(key=jax.random.key(5, impl="rbg") if cause == "rbg" else None)
    with jax.threefry_partitionable(cause != "unpartitioned"):
        assert has_a_square(check(jax.grad(loss_with(each)), *args), *args)


@pytest.mark.slow
def test_a_rule_can_keep_the_mask():
    def named(key, shares, rate):
        return shares * checkpoint_name(jax.random.bernoulli(key, 0.75, shares.shape), "mask")

    args = inputs(layers=2)
    fitted = check(jax.grad(loss_with(named)), *args, policy=policies.keep(names="mask"))
    assert fitted.plan(*args).kept_bytes >= 2 * 2 * 128**2


def test_another_stream_of_bits_is_noticed(monkeypatch):
    assert draws.are_known()
    usual = jax.random.bits
    monkeypatch.setattr(jax.random, "bits", lambda *args: usual(*args)[::-1])
    assert not draws.are_known.__wrapped__()


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_sharded_queries_draw_the_plain_steps_mask(kind):
    mesh = jax.make_mesh((2, 2), ("d", "s"), (kind, kind))
    placed = jax.sharding.reshard if kind == AxisType.Explicit else lax.with_sharding_constraint
    loss = loss_with(each, placed=lambda q: placed(q, P("d", "s")))
    specs = tuple(NamedSharding(mesh, spec) for spec in (P(), P("d"), P(), P()))
    args = jax.device_put(inputs(2, 256), specs)
    with jax.set_mesh(mesh):
        assert not has_a_square(check(jax.grad(loss), *args), *args, length=256)


@pytest.mark.slow
def test_each_device_of_a_shard_map_draws_with_its_own_key():
    mesh = jax.make_mesh((2,), ("d",), (AxisType.Auto,))

    @jax.shard_map(mesh=mesh, in_specs=(P(), P("d"), P(), P()), out_specs=P())
    def loss(weights, x, key, rate):
        key = jax.random.fold_in(key, lax.axis_index("d"))
        return lax.pmean(loss_with(each)(weights, x, key, rate), "d")

    args = inputs(2)
    assert not has_a_square(check(jax.grad(loss), *args), *args)


@pytest.mark.parametrize("shape", [(7, 9), (48, 2**14 + 3, 2**14 + 3), (2**16, 2**16, 2**31 - 1)])
def test_an_elements_index_has_64_bits(shape):
    rng = np.random.default_rng(0)
    places = [np.append(rng.integers(n, size=20), [0, n - 1]).astype("int32") for n in shape]
    high, low = jax.jit(lambda: draws.counters(list(map(jnp.asarray, places)), shape))()
    expected = np.ravel_multi_index(np.ix_(*places), shape)
    np.testing.assert_array_equal(np.asarray(high, "int64") << 32 | np.asarray(low), expected)


@pytest.mark.parametrize("dtype", ["uint8", "uint64"])
def test_a_part_of_the_bits_is_that_of_the_whole(dtype):
    @jax.jit
    def both(keys):
        whole = jax.vmap(lambda key: jax.random.bits(key, (6, 5), dtype))(keys)
        places = [jnp.arange(2), jnp.array([4, 1]), jnp.arange(5)]
        return draws.bits(keys, places, jax.typeof(whole)), whole[:, places[1]]

    with jax.enable_x64(True):
        np.testing.assert_array_equal(*both(jax.random.split(jax.random.key(3))))


@pytest.mark.h100
def test_on_a_gpu(monkeypatch):
    monkeypatch.undo()  # Tiles of their true size.
    weights, x, *rest = jax.eval_shape(lambda: inputs(1, 32768, 128, 2))
    shapes = on_h100((weights.update(dtype=jnp.bfloat16), x.update(dtype=jnp.bfloat16), *rest))
    step = jax.grad(loss_with(each, scanned=True))
    fitted = jaxmem.fit(step, "min", offload=False, target="h100")
    assert temporaries(fitted, *shapes) < 32768**2  # Half of one layer's mask.


def dropped(w, x, key):  # With a mask from a longer one, dropout, and a shifted loss.
    def loss(w):
        q = lax.dot_general(x, w[:, :8], (((2,), (0,)), ((), ())))
        scores = lax.dot_general(q, lax.sin(q), (((2,), (2,)), ((0,), (0,))))
        mask = lax.ge(*(lax.broadcasted_iota("int32", (2, 1100, 1100), at) for at in (1, 2)))
        mask = lax.slice(lax.convert_element_type(mask, x.dtype), (0, 0, 0), scores.shape)
        bits = jax.random.bits(key, scores.shape, "uint32")
        noise = lax.convert_element_type(lax.shift_right_logical(bits, np.uint32(31)), x.dtype)
        shares = lax.mul(lax.mul(lax.sin(scores), mask), noise)
        y = lax.dot_general(shares, x, (((2,), (1,)), ((0,), (0,))))
        logits = lax.dot_general(lax.sin(y / 32), w, (((2,), (0,)), ((), ())))
        return lax.reduce_sum(lax.cos(lax.slice_in_dim(logits, 0, 1023, axis=1)), (0, 1, 2))

    return jax.value_and_grad(loss)(w)


def dropped_inputs():
    return normal(0, 8, 2048) / 4, normal(1, 2, 1024, 8), jax.random.key(2)


@pytest.mark.parametrize("edition", slow_but([25], [24, 25]))
def test_a_plan_has_the_tiles_that_it_was_stored_with(edition, monkeypatch):
    monkeypatch.undo()
    fitted = jaxmem.fit(dropped, plan=FIXTURES / f"edition-{edition}-dropout.json")
    args = dropped_inputs()
    assert has_a_square(fitted, *args, length=1023) == (edition == 24)
    assert_close(fitted(*args), jax.jit(dropped)(*args))


@pytest.mark.slow
def test_a_near_miss_is_tried_by_the_edition_before(lucky_heap):
    lucky_heap(24, 2**15)
    step, args = jax.grad(loss_with(each)), inputs()
    budget = jaxmem.fit(step, "min", offload=False).plan(*args).peak_bytes - 1
    plan = jaxmem.fit(step, budget, offload=False).plan(*args)
    assert json.loads(plan._details.decisions)["program"] == 24
