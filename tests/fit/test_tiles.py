"""Wide arrays between batched matmuls, made a tile at a time."""

import functools
import math
import random
import re

import jax
import jax.numpy as jnp
import pytest
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxmem
from benchmarks import measure
from benchmarks.h100 import on_h100
from jaxmem import autotune, policies
from tests import sharded
from tests.fit.test_attention import softmaxes, softmaxes_inputs
from tests.fit.test_h100 import assert_no_worse_than_a_checkpoint
from tests.fit.test_stored_plans import FIXTURES
from tests.support import assert_close, normal, peak, scanned, temporaries, unrolled

BATCH, HEADS, LENGTH, WIDTH = 4, 4, 64, 16
SCORES = BATCH, HEADS, LENGTH, LENGTH


def attention(x, w, change=jax.nn.softmax):
    q = (x @ w).reshape(*x.shape[:2], HEADS, -1)
    shares = change(jnp.einsum("bqhd,bkhd->bhqk", q, jnp.sin(q)))
    return x + jnp.einsum("bhqk,bkhd->bqhd", shares, jnp.cos(q)).reshape(x.shape)


def grouped(x, w):
    q = (x @ w).reshape(*x.shape[:2], HEADS, -1)
    k, mask = q[:, :, ::2], (x[:, None, None, :, 0] > 0) | (jnp.arange(x.shape[1]) < 1)
    return x + jax.nn.dot_product_attention(q, k, k, mask=mask, is_causal=True).reshape(x.shape)


def inputs(batch=BATCH, length=LENGTH):
    return normal(0, 2, WIDTH, WIDTH) / 4, normal(1, batch, length, WIDTH)


def has_whole_scores(fitted, *args, elements=BATCH * HEADS * LENGTH**2):
    shapes = re.findall(r"dot_general.*-> tensor<([\dx]+)x", fitted.lower(*args).as_text())
    return any(math.prod(map(int, shape.split("x"))) >= elements for shape in shapes)


def check(step, *args, is_tiled=True, **options):
    fitted = jaxmem.fit(step, "min", offload=False, **options)
    assert has_whole_scores(fitted, *args) != is_tiled
    assert_close(fitted(*args), jax.jit(step)(*args))
    return fitted


@pytest.mark.parametrize("form", [unrolled, scanned])
def test_a_step_fits_in_less_than_one_layers_scores(form):
    step, args = jax.grad(form(grouped)), inputs(batch=8, length=384)
    fitted, scores = jaxmem.fit(step, "min", offload=False), 8 * HEADS * 384 * 384 * 4
    assert temporaries(fitted, *args) < scores
    assert_close(fitted(*args), jax.jit(step)(*args))
    plan = fitted.plan(*args)
    assert plan.recomputed_bytes >= 2 * scores
    flops = [measure.matmul_flops(each, *args) for each in (jax.jit(step), fitted)]
    assert plan._details.flops == pytest.approx(flops)


@pytest.mark.slow
def test_the_estimate_holds_for_tiles_of_one_example():
    args = normal(0, 3, 128, 128) / 12, normal(1, 4, 512, 128)
    details = jaxmem.fit(jax.grad(unrolled(attention)), "min", offload=False).plan(*args)._details
    assert details.after.temporaries == pytest.approx(details.estimated_temporaries, rel=0.2)


def test_a_budget_with_room_for_the_scores_keeps_them_whole(small_tiles):
    step, args = jax.grad(unrolled(attention)), inputs()
    plain = jax.jit(step)
    fitted = jaxmem.fit(step, measure.peak_bytes(plain, *args) - 1, offload=False)
    assert fitted.plan(*args).recomputed_bytes and has_whole_scores(fitted, *args)


def test_tuning_times_tiles_against_whole_scores(small_tiles):
    step, args = jax.grad(unrolled(attention)), inputs()
    budget, tuning = peak(jax.jit(step), *args) - 1, autotune.Config(tuning_range=(0, 3))
    fitted = jaxmem.fit(step, budget, offload=False, tuning=tuning)
    for _ in range(4):
        assert_close(fitted(*args), jax.jit(step)(*args))
    (search,) = fitted.tuning_status().searches
    assert [*search.seconds] == ["first choice", "most tiles"] and "fewest tiles" in search.dropped
    assert has_whole_scores(fitted, *args) == (search.winner == "first choice")


@pytest.mark.slow
def test_tiles_get_a_second_try_if_the_whole_scores_need_far_more(small_tiles, monkeypatch):
    monkeypatch.setattr("jaxmem._fit.tiling._WORTH_TILES", 0)
    check(jax.grad(unrolled(attention)), *inputs())


@pytest.mark.h100
@pytest.mark.parametrize("form", [unrolled, scanned])
def test_grouped_attention_on_a_gpu(form):
    shapes = on_h100(
        [jax.ShapeDtypeStruct(s, "bfloat16") for s in [(2, 256, 256), (16, 2048, 256)]]
    )
    fitted = jaxmem.fit(jax.grad(form(grouped)), "min", offload=False, target="h100")
    assert temporaries(fitted, *shapes) < 16 * HEADS * 2048 * 2048 * 4  # One layer's scores.
    assert_no_worse_than_a_checkpoint(form, grouped, shapes)


def dropped(scores):
    return jnp.where(normal(3, *SCORES) > 0, scores, 0)


def by_example(scores):
    return scores * jax.lax.broadcasted_iota(scores.dtype, scores.shape, 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "is_tiled"),
    [
        (dropped, True),
        (by_example, True),
        (jax.nn.relu, True),
        (lambda s: s - s.mean(0), True),
        (lambda s: s - s.mean(1, keepdims=True), True),
        (lambda s: jnp.tanh(s.reshape(-1, LENGTH, LENGTH)).reshape(s.shape), True),
        (lambda s: s - s.mean(0) * s.mean(1, keepdims=True), True),
        (lambda s: s - s.mean((0, 1, 2)), False),
        (lambda s: s * s.transpose(1, 0, 2, 3), True),
        (lambda s: s * s.transpose(1, 0, 3, 2), False),
        (lambda s: s / s.max(-1, keepdims=True), True),
        (lambda s: s / s.max(), False),
        (lambda s: s * jnp.round(s), False),
        (lambda s: jnp.cumsum(s, -1), True),
        (lambda s: jnp.cumsum(s, 0)[:, ::-1, ::-1] / 4, False),
    ],
)
def test_tiles_go_along_an_axis_that_no_op_mixes(change, is_tiled, small_tiles):
    block = functools.partial(attention, change=lambda s: jax.nn.softmax(change(s)))
    check(jax.grad(unrolled(block)), *inputs(), is_tiled=is_tiled)


def test_a_bias_for_each_head_gets_its_gradient_and_sums_leave_the_tiles(small_tiles):
    def loss(weights, bias, x):
        sums = []

        def change(scores):
            sums.append(jax.nn.logsumexp(scores + bias, -1))
            return jnp.exp(scores + bias - sums[-1][..., None])

        error = unrolled(functools.partial(attention, change=change))(weights, x)
        return error + sum(jnp.mean(each**2) for each in sums)

    weights, x = inputs()
    check(jax.grad(loss, (0, 1)), weights, normal(2, *SCORES[1:]), x)


def test_two_regions_may_share_ops_and_read_each_others_wide_arrays(small_tiles):
    def loss(weights, x):
        sums = []

        def change(scores):
            sums.append(jax.nn.logsumexp(scores, -1))
            return scores @ normal(3, LENGTH, LENGTH) / LENGTH**2

        error = unrolled(functools.partial(attention, change=change))(weights, x)
        return error + sum(jnp.mean(each**2) for each in sums)

    step, args = jax.grad(loss), inputs()
    assert_close(jaxmem.fit(step, "min", offload=False)(*args), jax.jit(step)(*args))


def test_scores_that_are_returned_stay_whole(small_tiles):
    def step(weights, x):
        seen = []
        block = functools.partial(attention, change=lambda s: seen.append(s) or jnp.tanh(s))
        return jax.grad(lambda w: (unrolled(block)(w, x), seen), has_aux=True)(weights)

    check(step, *inputs(), is_tiled=False)


@pytest.mark.slow
def test_scores_that_a_rule_keeps_stay_whole(small_tiles):
    block = functools.partial(attention, change=lambda s: jnp.tanh(checkpoint_name(s, "scores")))
    step = jax.grad(unrolled(block))
    check(step, *inputs())
    check(step, *inputs(), is_tiled=False, policy=policies.keep(names="scores"))


def test_without_recompute_there_are_no_tiles(small_tiles):
    args = inputs()
    fitted = jaxmem.fit(jax.grad(unrolled(attention)), "min", recompute=False)
    assert has_whole_scores(fitted, *args) and not fitted.plan(*args).recomputed_bytes


def twice(x, w):
    return jax.lax.scan(lambda x, w: (attention(x, w) / 2, None), x, jnp.stack([w, w.T]))[0]


@pytest.mark.parametrize(
    ("loss", "layers"),
    [
        (scanned(attention), 16),
        (scanned(twice), 9),
        pytest.param(unrolled(twice), 8, marks=pytest.mark.slow),
    ],
)
def test_a_chunks_first_run_has_tiles_too(loss, layers, small_tiles):
    step, args = jax.grad(loss), (normal(0, layers, WIDTH, WIDTH) / 16, inputs()[1])
    fitted = check(step, *args)
    assert re.search(r'"chunk":[1-9]|"chunks":\[\[', fitted.plan(*args)._details.decisions)


def test_a_scan_with_no_gradient_has_tiles(small_tiles):
    check(scanned(grouped), *inputs())


def pulled_back_twice(weights, x):
    _, pullback = jax.vjp(lambda w: attention(x, w[0]), weights)
    return pullback(x), pullback(x**2)


def penalised(weights, x):
    return jax.grad(lambda w: jnp.sum(jax.grad(unrolled(attention), 1)(w, x) ** 2))(weights)


@pytest.mark.slow
@pytest.mark.parametrize("step", [pulled_back_twice, penalised])
def test_several_backward_passes(step, small_tiles):
    check(step, *inputs())


@pytest.mark.parametrize("how", ["auto", "explicit", "manual"])
def test_tiles_go_along_an_axis_that_is_not_sharded(how, small_tiles):
    mesh, loss = sharded.data_parallel(scanned(attention), how)
    args = jax.device_put(inputs(8), (NamedSharding(mesh, P()), NamedSharding(mesh, P("d"))))
    with jax.set_mesh(mesh):
        fitted = jaxmem.fit(jax.grad(loss), "min", offload=False)
        assert_close(fitted(*args), jax.jit(jax.grad(loss))(*args))
        whole = math.prod(SCORES) * 2 // (4 if how == "manual" else 1)
        assert not has_whole_scores(fitted, *args, elements=whole)
        assert not re.search("all-to-all|all-gather", fitted.lower(*args).compile().as_text())


def random_change(seed):
    """A few ops on the scores, each of which may mix an axis or move it."""
    rng = random.Random(seed)

    def pick():
        axis, order = rng.randrange(4), [*rng.sample(range(2), 2), *rng.sample(range(2, 4), 2)]
        shape = [extent if rng.random() < 0.5 else 1 for extent in SCORES]
        merged = (*SCORES[: axis % 3], -1, *SCORES[axis % 3 + 2 :])
        return rng.choice(
            [
                lambda s: s - s.mean(axis, keepdims=True),
                lambda s: s.transpose(order),
                lambda s: s + jnp.sin(s.transpose(order)),
                lambda s: s * normal(seed, *shape),
                lambda s: s + jnp.sin(jax.lax.broadcasted_iota(s.dtype, s.shape, axis)),
                lambda s: jax.nn.softmax(s.reshape(merged), axis - 1).reshape(s.shape),
                lambda s: jnp.tanh(s.reshape(s.shape[::-1]) * jnp.arange(BATCH)).reshape(s.shape),
                lambda s: s @ normal(seed, LENGTH, LENGTH) / 8,
            ]
        )

    ops = [pick() for _ in range(3)]
    return lambda scores: functools.reduce(lambda s, op: op(s), ops, scores)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_random_ops_on_the_scores_give_the_plain_gradient(seed, small_tiles):
    step = jax.grad(unrolled(functools.partial(attention, change=random_change(seed))))
    args = inputs()
    assert_close(jaxmem.fit(step, "min", offload=False)(*args), jax.jit(step)(*args))


def test_a_mask_under_vmap_is_combined_before_it_is_broadcast():
    args = inputs(length=128)
    fitted = jaxmem.fit(jax.grad(unrolled(grouped)), policy=policies.RECOMPUTE_ALL)
    masks = re.findall(r"stablehlo.and .*<([\dx]+)xi1>", fitted.lower(*args).as_text())
    assert max(math.prod(map(int, shape.split("x"))) for shape in masks) < BATCH * HEADS * 128 * 128


def long_inputs():
    return softmaxes_inputs()[0], normal(9, 8, 512, 32)


@pytest.mark.parametrize("edition", [21, 22])
def test_a_plan_has_tiles_if_it_was_stored_with_them(edition):
    fitted, args = (
        jaxmem.fit(softmaxes, plan=FIXTURES / f"edition-{edition}-tiles.json"),
        long_inputs(),
    )
    assert has_whole_scores(fitted, *args, elements=8 * 512 * 512) == (edition == 21)
    assert_close(fitted(*args), jax.jit(softmaxes)(*args))
