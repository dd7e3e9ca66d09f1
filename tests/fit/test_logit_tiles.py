"""Logits, made a tile of rows at a time."""

import json
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.flatten_util import ravel_pytree
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxmem
from benchmarks import hlo, measure, models
from benchmarks.h100 import h100s, on_h100
from jaxmem import policies
from tests.fit import losses
from tests.fit.test_stored_plans import FIXTURES
from tests.support import assert_close, normal, peak, slow_but, temporaries

BATCH, LENGTH, WIDTH, CLASSES = 8, 24, 4, 128


def inputs(batch=BATCH, length=LENGTH, width=WIDTH, classes=CLASSES, dtype=jnp.float32):
    weights = {
        "layer": normal(0, width, width, dtype=dtype) / width**0.5,
        "head": normal(1, width, classes, dtype=dtype) / width**0.5,
        "bias": normal(2, classes, dtype=dtype),
    }
    labels = np.random.default_rng(3).integers(classes, size=(batch, length), dtype=np.int32)
    return weights, normal(4, batch, length, width, dtype=dtype), jnp.asarray(labels)


def logits_of(weights, x, **options):
    wide = jnp.dot(jnp.sin(x @ weights["layer"]), weights["head"], **options)
    return (wide + weights["bias"]).astype(jnp.float32)


def model(loss=losses.usual, **options):
    return lambda weights, x, labels: loss(logits_of(weights, x, **options), labels)


def has_whole_logits(fitted, *args, elements=BATCH * LENGTH * CLASSES):
    shapes = re.findall(r"-> tensor<([\dx]+)x\w+>", fitted.lower(*args).as_text())
    return any(math.prod(map(int, shape.split("x"))) > elements / 2 for shape in shapes)


def check(step, *args, is_tiled=True, **options):
    fitted = jaxmem.fit(step, "min", offload=False, **options)
    assert has_whole_logits(fitted, *args) != is_tiled
    assert_close(fitted(*args), jax.jit(step)(*args))
    return fitted


def heads_rerun(fitted, step, *args):
    """By how many of the head's matmuls its FLOPs exceed the plain step's."""
    ours, plain = (measure.matmul_flops(each, *args) for each in (fitted, jax.jit(step)))
    return round((ours - plain) / (2 * BATCH * LENGTH * WIDTH * CLASSES))


def test_a_step_fits_in_a_fraction_of_its_logits_and_computes_them_once():
    step, args = jax.value_and_grad(model()), inputs(16, 128, 16, 4096)
    logits = 16 * 128 * 4096 * 4
    fitted = jaxmem.fit(step, logits // 3, offload=False)
    assert peak(fitted, *args) <= logits // 3
    assert_close(fitted(*args), jax.jit(step)(*args))
    plan, flops = fitted.plan(*args), measure.matmul_flops(jax.jit(step), *args)
    assert measure.matmul_flops(fitted, *args) == flops
    assert plan._details.flops == pytest.approx([flops, flops])
    assert plan.recomputed_bytes < logits / 10
    assert re.search(r"In 16 tiles: float32\[16, 128, 4096\] from .*logits_of", str(plan))


@pytest.mark.parametrize(
    "loss", slow_but((losses.indexed, losses.with_a_live_maximum), losses.ONE_PASS)
)
def test_a_loss_of_each_row_shares_a_loop_with_its_gradient(loss, small_tiles):
    step, args = jax.value_and_grad(model(loss)), inputs()
    assert heads_rerun(check(step, *args), step, *args) == 0


@pytest.mark.parametrize("loss", slow_but([losses.preference], losses.TWO_PASSES))
def test_a_cotangent_that_needs_other_rows_makes_the_logits_again(loss, small_tiles):
    step, args = jax.value_and_grad(model(loss)), inputs()
    fitted = check(step, *args)
    assert heads_rerun(fitted, step, *args) == 1
    assert fitted.plan(*args).recomputed_bytes >= BATCH * LENGTH * CLASSES * 4


@pytest.mark.parametrize("loss", slow_but([losses.over_all], losses.WHOLE))
def test_logits_stay_whole_if_a_tile_needs_the_others(loss, small_tiles):
    check(jax.value_and_grad(model(loss)), *inputs(), is_tiled=False)


@pytest.mark.slow
@pytest.mark.parametrize("loss", [losses.usual, losses.indexed, losses.mapped])
def test_by_a_gpus_rules(loss, small_tiles, gpu_rules):
    check(jax.value_and_grad(model(loss)), *inputs())


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_random_ops_on_the_logits_give_the_plain_gradient(seed, small_tiles):
    step, args = jax.value_and_grad(model(losses.random_loss(seed))), inputs()
    found, plain = jaxmem.fit(step, "min", offload=False)(*args), jax.jit(step)(*args)
    assert_close(found[0], plain[0])
    assert_close(*(ravel_pytree(each[1])[0] for each in (found, plain)))  # The bias may cancel.


def test_metrics_after_the_update_join_the_loop(small_tiles):
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(0.1))

    def step(weights, x, labels):
        def loss(weights):
            x_out, _ = lax.scan(lambda x, _: (jnp.sin(x @ weights["layer"]), None), x, length=3)
            logits = logits_of(weights, x_out)
            return losses.usual(logits, labels), logits

        gradients, logits = jax.grad(loss, has_aux=True)(weights)
        updates, _ = optimizer.update(gradients, optimizer.init(weights))
        extremes = logits.max((0, 1)), (logits + 9).min(), (logits > -9).all(), (logits > 3).any()
        return optax.apply_updates(weights, updates), logits.argmax(-1), extremes

    args = inputs()
    assert heads_rerun(check(step, *args), step, *args) == 0


@pytest.mark.parametrize("loss", slow_but([losses.by_position], [losses.by_position, losses.usual]))
def test_rows_that_do_not_divide_leave_a_smaller_tile(loss, small_tiles):
    def step(weights, x, labels):
        lowest = (logits_of(weights, x) + 9).min((0, 1))
        return jax.value_and_grad(model(loss))(weights, x, labels), lowest

    check(step, *inputs(1, 191))


def test_a_maximum_is_compared_with_the_very_logits_that_it_is_of(small_tiles):
    """XLA's CPU compiler rounds a product and a sum once in some kernels, and twice in others."""

    def gradient(loss):
        return jax.grad(model(lambda logits, labels: loss(logits * 1.1 + 0.3, labels)))

    fitted, args = jaxmem.fit(gradient(losses.with_a_live_maximum), "min"), inputs()
    assert not has_whole_logits(fitted, *args)
    assert_close(fitted(*args), jax.jit(gradient(losses.usual))(*args))


def test_a_tie_with_a_maximum_from_outside_keeps_the_logits_whole(small_tiles):
    @jax.custom_vjp
    def boosted(logits, other):
        return logits

    def backward(saved, cotangent):
        other, most = saved
        return jnp.where(other == most, 2 * cotangent, cotangent), None

    boosted.defvjp(lambda logits, x: (logits, (x, x.max(-1, keepdims=True))), backward)

    def loss(weights, x, labels, other):
        return losses.usual(boosted(logits_of(weights, x), jnp.sin(other)), labels)

    args = *inputs(), normal(5, BATCH, LENGTH, CLASSES)
    assert "In " not in str(check(jax.grad(loss), *args, is_tiled=False).plan(*args))


def test_logits_that_are_returned_or_kept_stay_whole(small_tiles):
    def loss(weights, x, labels):
        logits = checkpoint_name(logits_of(weights, x), "logits")
        return losses.usual(logits, labels), logits

    check(jax.grad(loss, has_aux=True), *inputs(), is_tiled=False)
    step = jax.grad(lambda *args: loss(*args)[0])
    check(step, *inputs(), is_tiled=False, policy=policies.keep(names="logits"))


def test_without_recompute_there_are_only_tiles_that_are_made_once(small_tiles):
    step, args = jax.value_and_grad(model(losses.indexed)), inputs()
    plan = jaxmem.fit(step, "min", recompute=False).plan(*args)
    fitted = jaxmem.fit(step, recompute=False, plan=plan)
    assert not has_whole_logits(fitted, *args) and not plan.recomputed_bytes
    assert_close(fitted(*args), jax.jit(step)(*args))
    twice = jaxmem.fit(jax.value_and_grad(model(losses.perplexity)), "min", recompute=False)
    assert has_whole_logits(twice, *args)


@pytest.mark.parametrize("hidden", [7 * WIDTH, 32 * WIDTH])
def test_only_a_very_wide_hidden_layer_is_tiled(hidden, small_tiles):
    def loss(weights, x, labels):
        return (jnp.tanh(logits_of(weights, x)) @ weights["head"].T).var()

    step, args = jax.grad(loss), inputs(32, classes=hidden)
    fitted = jaxmem.fit(step, "min", offload=False)
    is_whole = has_whole_logits(fitted, *args, elements=32 * LENGTH * hidden)
    assert is_whole == (hidden < 8 * WIDTH)
    assert_close(fitted(*args), jax.jit(step)(*args))


def test_many_terms_in_bfloat16_are_summed_in_float32(small_tiles):
    """The tiles are all alike, so a sum in bfloat16 would stall."""
    weights, x, labels = inputs(1, 4, classes=256, dtype=jnp.bfloat16)
    args = weights, jnp.tile(x, (512, 1, 1)), jnp.tile(labels, (512, 1))
    fitted = jaxmem.fit(jax.grad(model()), "min", offload=False)
    assert "In 256 tiles" in str(fitted.plan(*args))
    exact = jax.grad(model())(jax.tree.map(jnp.float32, weights), jnp.float32(x), labels)
    assert_close(jax.tree.map(jnp.float32, fitted(*args)), exact, tolerance=2e-2)


def in_microbatches(weights, x, labels):
    def add(total, batch):
        return jax.tree.map(jnp.add, total, jax.grad(model())(weights, *batch)), None

    batches = jnp.stack([x, x[::-1]]), jnp.stack([labels, labels])
    return lax.scan(add, jax.tree.map(jnp.zeros_like, weights), batches)[0]


def of_a_scan(weights, x, labels):
    def loss(weights):
        return lax.map(lambda x: model()(weights, x, labels), jnp.stack([x, x[::-1]])).sum()

    return jax.value_and_grad(loss)(weights)


def with_a_teacher(weights, x, labels):
    def loss(own):
        targets = jax.nn.softmax(logits_of(weights, x[::-1]))
        return optax.softmax_cross_entropy(logits_of(own, x), targets).mean()

    return jax.value_and_grad(loss)(jax.tree.map(jnp.sin, weights))


def penalised(weights, x, labels):
    return jax.grad(lambda w: jnp.sum(jax.grad(model(), 1)(w, x, labels) ** 2))(weights)


@pytest.mark.slow
@pytest.mark.parametrize("step", [in_microbatches, of_a_scan, with_a_teacher, penalised, model()])
def test_in_other_steps(step, small_tiles):
    check(step, *inputs())


@pytest.mark.slow
def test_attention_is_tiled_only_where_tiles_of_the_logits_are_not_enough(small_tiles):
    gpt = models.GPT(2, width=8, heads=4, batch=4, length=64, vocabulary=1024)
    step, args = models.gradient(gpt), (gpt.init(), gpt.data())

    def tiled(budget):
        fitted = jaxmem.fit(step, budget, offload=False)
        assert_close(fitted(*args), jax.jit(step)(*args))
        return set(re.findall(r"tiles: float32\[(.*?)\]", str(fitted.plan(*args))))

    assert tiled(peak(jax.jit(step), *args) // 2) == {"4, 64, 1024"}
    assert tiled("min") == {"4, 64, 1024", "4, 4, 64, 64"}


LAYOUTS = {  # The head, and the logits.
    "data": (P(), P("d")),
    "fsdp": (P("d"), P("d")),
    "both": (P("d", "m"), P("d", None, "m")),
}


@pytest.mark.parametrize(
    ("kind", "layout", "loss"),
    [
        (AxisType.Auto, "both", losses.by_position),
        pytest.param(AxisType.Auto, "data", losses.indexed, marks=pytest.mark.slow),
        pytest.param(AxisType.Explicit, "data", losses.perplexity, marks=pytest.mark.slow),
        (AxisType.Explicit, "fsdp", losses.usual),
    ],
)
def test_tiles_add_no_collective(kind, layout, loss, small_tiles):
    mesh, (head, wide) = jax.make_mesh((2, 2), ("d", "m"), (kind, kind)), LAYOUTS[layout]
    specs = {"layer": P(), "head": head, "bias": P()}, P("d"), P("d")
    # A prime length, so that only the sharded axis can be cut well.
    args = jax.device_put(inputs(64, 7), jax.tree.map(lambda s: NamedSharding(mesh, s), specs))
    if kind == AxisType.Explicit:
        step = jax.grad(model(loss, out_sharding=wide))
    else:
        step = jax.grad(model(lambda x, y: loss(lax.with_sharding_constraint(x, wide), y)))
    with jax.set_mesh(mesh):
        fitted, plain = jaxmem.fit(step, "min", offload=False), jax.jit(step)
        assert not has_whole_logits(fitted, *args, elements=64 * 7 * CLASSES)
        assert_close(fitted(*args), plain(*args))
        ours, theirs = (hlo.traffic(each, *args).by_kind.total() for each in (fitted, plain))
        assert ours <= 1.1 * theirs


@pytest.mark.slow
def test_a_batch_of_one_with_a_sharded_head(small_tiles):
    mesh = jax.make_mesh((2,), ("m",), (AxisType.Auto,))
    specs = {"layer": P(), "head": P(None, "m"), "bias": P("m")}, P(), P()
    placed = jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)
    check(jax.grad(model()), *jax.device_put(inputs(1, 1024), placed))


def gpu_shapes(batch):
    return jax.eval_shape(lambda: inputs(batch, 1024, 512, 32768, jnp.bfloat16))


@pytest.mark.h100
def test_on_a_gpu():
    step, shapes = jax.value_and_grad(model()), on_h100(gpu_shapes(16))
    fitted = jaxmem.fit(step, "min", offload=False, target="h100")
    assert temporaries(fitted, *shapes) < 16 * 1024 * 32768 * 2 / 3


@pytest.mark.h100
def test_an_fsdp_head_is_gathered_and_scattered_once_on_gpus():
    mesh = jax.sharding.Mesh(h100s(4), ("d",))
    specs = {"layer": P(), "head": P("d"), "bias": P()}, P("d"), P("d")
    placed = jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)
    shapes = jax.tree.map(lambda x, s: x.update(sharding=s), gpu_shapes(64), placed)

    def step(*args):
        loss = model(lambda x, y: losses.usual(lax.with_sharding_constraint(x, placed[1]), y))
        return lax.with_sharding_constraint(jax.grad(loss)(*args), placed[0])

    fitted = jaxmem.fit(step, "min", offload=False, target="h100x4")
    assert temporaries(fitted, *shapes) < 16 * 1024 * 32768 * 2 / 2
    moved, head = hlo.traffic(fitted, *shapes).by_kind, 512 * 32768 * 2
    assert moved["all-gather"] == moved["reduce-scatter"] == head


def squashed(weights, x):  # In `lax` alone, so that every JAX traces the same graph.
    def loss(weights, x):
        for w in weights:
            x = lax.sin(lax.dot(x, w))
        return lax.reduce_sum(x, (0, 1))

    return jax.value_and_grad(loss)(weights, x)


def squashed_inputs():
    return [normal(0, 16, 16) / 4, normal(1, 16, 1024) / 4], normal(2, 2048, 16)


@pytest.mark.parametrize("edition", [22, 23])
def test_a_plan_has_tiles_of_logits_if_it_was_stored_with_them(edition):
    plan, args = FIXTURES / f"edition-{edition}-logits.json", squashed_inputs()
    fitted = jaxmem.fit(squashed, policy=policies.RECOMPUTE_ALL, plan=plan)
    assert has_whole_logits(fitted, *args, elements=2048 * 1024) == (edition == 22)
    assert_close(fitted(*args), jax.jit(squashed)(*args))


def test_a_gate_that_is_sliced_from_one_matmul_is_not_taken_for_logits(small_tiles):
    def loss(weights, x, labels):
        both = x @ weights["head"][:, :16]
        gated = jnp.tanh(both[..., :8]) * both[..., 8:]
        return model()(weights, gated @ weights["head"].T[:8], labels)

    args = inputs()
    plan = jaxmem.fit(jax.grad(loss), "min", offload=False).plan(*args)
    (line,) = re.findall(r"In \d+ tiles.*", str(plan))
    assert "logits_of" in line


@pytest.mark.slow
def test_a_near_miss_is_tried_by_the_edition_before_them(small_tiles, lucky_heap):
    lucky_heap(22, 2**15)
    step, args = jax.grad(model()), inputs()
    budget = jaxmem.fit(step, "min", offload=False).plan(*args).peak_bytes - 1
    plan = jaxmem.fit(step, budget, offload=False).plan(*args)
    assert json.loads(plan._details.decisions)["program"] == 22
