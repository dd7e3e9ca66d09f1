"""Attention's masks, and the order of a matmul's two gradients."""

import math
import re

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxmem
from jaxmem import policies
from tests import sharded
from tests.fit.test_stored_plans import FIXTURES
from tests.support import assert_close, normal, scanned, temporaries, unrolled

HEADS, LENGTH = 4, 128


def attention(x, w, groups=1):
    q = (x @ w).reshape(*x.shape[:2], HEADS, -1)
    k, padding = q[:, :, ::groups], (x[:, None, None, :, 0] > -9) | (jnp.arange(LENGTH) < 1)
    return x + jax.nn.dot_product_attention(q, k, k, mask=padding, is_causal=True).reshape(x.shape)


def causal(x, w):
    q = (x @ w).reshape(*x.shape[:2], HEADS, -1)
    return x + jax.nn.dot_product_attention(q, q, q, is_causal=True).reshape(x.shape)


def inputs(batch=4):
    return normal(0, 3, 16, 16) / 4, normal(1, batch, LENGTH, 16)


@pytest.mark.parametrize("form", [unrolled, scanned])
def test_a_mask_and_its_fill_are_not_held_for_each_head(form):
    def unmasked(x, w):
        q = (x @ w).reshape(*x.shape[:2], HEADS, -1)
        return x + jax.nn.dot_product_attention(q, q, q).reshape(x.shape)

    steps, args = [jax.grad(form(block)) for block in (causal, unmasked)], inputs()
    rerun, expected = jaxmem.fit(steps[0], policy=policies.RECOMPUTE_ALL), jax.jit(steps[0])(*args)
    assert_close(rerun(*args), expected)
    held = re.findall(r"(?:optimization_barrier|stablehlo.while).*", rerun.lower(*args).as_text())
    assert held and not re.search(f"4x{HEADS}x{LENGTH}x{LENGTH}xi1", "".join(held))
    assert not any(f"4x{HEADS}x{LENGTH}x{LENGTH}xf32" in op for op in held if "while" in op)
    fitted, bare = (jaxmem.fit(step, "min", offload=False) for step in steps)
    assert_close(fitted(*args), expected)
    scores = 4 * HEADS * LENGTH * LENGTH * 4
    assert temporaries(fitted, *args) < temporaries(bare, *args) + scores / 4


@pytest.mark.parametrize("op", [jnp.logical_and, jnp.logical_or, jnp.logical_xor])
def test_masks_along_different_axes_combine_as_written(op):
    def loss(x, rows, columns):
        across = jax.lax.broadcast_in_dim(rows, x.shape, (2,))
        mask = op(~across, jnp.broadcast_to(columns, x.shape))
        return jnp.sin(jnp.where(mask, jnp.sin(x), 0)).sum()

    args = normal(0, 64, 32, 32), normal(1, 32) > 0, normal(2, 32, 1) > 0
    fitted = jaxmem.fit(jax.grad(loss), policy=policies.RECOMPUTE_ALL)
    assert not re.search(r"stablehlo.(and|or|xor|not) .*<64x32x32x", fitted.lower(*args).as_text())
    assert_close(fitted(*args), jax.jit(jax.grad(loss))(*args))


@pytest.mark.slow
@pytest.mark.parametrize(("how", "groups"), [("auto", 2), ("explicit", 1), ("manual", 1)])
def test_a_gpus_plan_with_one_sequence_on_each_device(how, groups, gpu_rules):
    mesh, loss = sharded.data_parallel(scanned(lambda x, w: attention(x, w, groups)), how)
    args = jax.device_put(inputs(), (NamedSharding(mesh, P()), NamedSharding(mesh, P("d"))))
    with jax.set_mesh(mesh):
        fitted = jaxmem.fit(jax.grad(loss), "min", offload=False)
        assert_close(fitted(*args), jax.jit(jax.grad(loss))(*args))
        lowered = fitted.lower(*args)
    heads = HEADS // groups * (1 if how == "manual" else 4)
    assert re.search(f"barrier.*<{heads}x[\\dx]+x{LENGTH}xf32>", lowered.as_text())
    assert not re.search("all-to-all|all-gather", lowered.compile().as_text())


@pytest.mark.parametrize("mode", [AxisType.Auto, AxisType.Explicit])
def test_two_sharded_axes_merge_if_the_first_has_one_element_on_each_device(mode, gpu_rules):
    def loss(q, k):
        return jnp.einsum("bhqk,bhkd->bhqd", jnp.sin(jnp.einsum("bhqd,bhkd->bhqk", q, k)), k).sum()

    mesh = jax.make_mesh((2, 2), ("data", "model"), (mode, mode))
    args = [normal(seed, 2, HEADS, LENGTH, 8) for seed in range(2)]
    args = jax.device_put(args, NamedSharding(mesh, P("data", "model")))
    step = jax.grad(loss, (0, 1))
    with jax.set_mesh(mesh):
        fitted = jaxmem.fit(step, "min", policy=policies.KEEP_DOTS)
        assert_close(fitted(*args), jax.jit(step)(*args))
        lowered = fitted.lower(*args)
    assert re.search(f"barrier.*<{2 * HEADS}x{LENGTH}x{LENGTH}xf32>", lowered.as_text())
    assert not re.search("all-to-all|all-gather|collective-permute", lowered.compile().as_text())


def test_a_weight_on_the_left_takes_no_more_memory_than_one_on_the_right():
    def left(x, w):
        return x + w[1].T @ jax.nn.gelu(w[0].T @ x)

    def right(x, w):
        return x + jax.nn.gelu(x @ w[0]) @ w[1]

    weights, x = [(normal(0, 16, 256) / 4, normal(1, 256, 16) / 16)] * 3, normal(2, 1024, 16)
    steps = [jaxmem.fit(jax.grad(unrolled(b)), "min", offload=False) for b in (left, right)]
    assert_close(steps[0](weights, x.T), jax.jit(jax.grad(unrolled(right)))(weights, x))
    assert temporaries(steps[0], weights, x.T) < 1.1 * temporaries(steps[1], weights, x)


def test_the_estimate_counts_the_operands_that_wait_for_a_softmaxs_gradient():
    def block(x, w):
        q, k, v = (part.reshape(*x.shape[:2], HEADS, -1) for part in jnp.split(x @ w, 3, -1))
        shares = jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", q, k))
        return x + jnp.einsum("bhqk,bkhd->bqhd", shares, v).reshape(x.shape)

    args = normal(0, 4, 128, 384), normal(1, 8, LENGTH, 128)
    details = jaxmem.fit(jax.grad(scanned(block)), "min").plan(*args)._details
    assert details.after.temporaries == pytest.approx(details.estimated_temporaries, rel=0.1)


def softmaxes(weights, x):  # In `lax` alone, so that every JAX traces the same graph.
    lax = jax.lax

    def loss(weights, x):
        for w in weights:
            q, k, v = (lax.dot_general(x, m, (((2,), (0,)), ((), ()))) for m in w)
            scores = lax.exp(lax.dot_general(q, k, (((2,), (2,)), ((0,), (0,)))))
            scale = lax.exp(lax.neg(lax.log(lax.reduce_sum(scores, (2,)))))
            shares = lax.mul(scores, lax.broadcast_in_dim(scale, scores.shape, (0, 1)))
            x = lax.add(x, lax.dot_general(shares, v, (((2,), (1,)), ((0,), (0,)))))
        return lax.reduce_sum(x, (0, 1, 2))

    return jax.grad(loss)(weights, x)


def softmaxes_inputs():
    weights = [[normal(3 * at + m, 32, 32) / 32 for m in range(3)] for at in range(3)]
    return weights, normal(9, 32, LENGTH, 32)


def stored_bytes(text):
    stored = re.findall(r"@jaxmem_store_start.*-> tensor<([\dx]+)xf32>", text)
    return 4 * sum(math.prod(map(int, shape.split("x"))) for shape in stored)


@pytest.mark.parametrize(("edition", "mib"), [(19, 19), (20, 15)])
def test_a_plan_around_a_softmax_has_the_copies_that_it_was_stored_with(edition, mib):
    plan, args = FIXTURES / f"edition-{edition}-softmax.json", softmaxes_inputs()
    fitted = jaxmem.fit(softmaxes, plan=plan)
    assert stored_bytes(fitted.lower(*args).as_text()) == mib * 2**20
    assert_close(fitted(*args), jax.jit(softmaxes)(*args))


def classifier(weights, x, labels):  # In `lax` alone, so that every JAX traces the same graph.
    lax, shape = jax.lax, (1, 256, 256)
    numbers = lax.GatherDimensionNumbers((), (2,), (2,), (0, 1), (0, 1))

    def loss(weights, x):
        places = lax.broadcasted_iota("int32", (256,), 0)
        even = lax.eq(lax.bitwise_and(places, 1), 0)
        mask = lax.bitwise_and(lax.full(shape, True), lax.broadcast_in_dim(even, shape, (2,)))
        for w in weights:
            scores = lax.dot_general(x, w, (((2,), (2,)), ((0,), (0,))))
            wide = lax.exp(lax.select(mask, scores, lax.neg(scores)))
            x = lax.sin(lax.dot_general(w, wide, (((1,), (2,)), ((0,), (0,)))))
            x = lax.transpose(x, (0, 2, 1))
        picked = lax.gather(x, labels, numbers, (1, 1, 1), mode="clip")
        return lax.reduce_sum(picked, (0, 1))

    return jax.grad(loss)(weights, x)


def classifier_inputs():
    weights = [normal(at, 1, 256, 8) / 16 for at in range(3)]
    return weights, normal(3, 1, 256, 8), jnp.arange(256).reshape(1, 256, 1) % 8


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
@pytest.mark.parametrize("edition", [16, 17])
def test_a_plan_has_the_masks_picks_and_order_that_it_was_stored_with(edition, platform, request):
    if platform == "gpu":
        request.getfixturevalue("gpu_rules")
    plan = jaxmem.Plan.load(FIXTURES / f"edition-{edition}-{platform}.json")
    fitted, args = jaxmem.fit(classifier, plan=plan), classifier_inputs()
    text, is_old = fitted.lower(*args).as_text(), edition == 16
    is_new_on_a_gpu = platform == "gpu" and not is_old
    assert ("stablehlo.scatter" not in text) == is_new_on_a_gpu
    assert bool(re.search("stablehlo.and .*<1x256x256xi1>", text)) == is_old
    assert bool(re.search("barrier.*<256x256xf32>", text)) == is_new_on_a_gpu
    assert stored_bytes(text) == plan.offloaded_bytes > 0
    assert_close(fitted(*args), jax.jit(classifier)(*args))
