"""Compiled for an H100. Nothing here runs on one."""

import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.ad_checkpoint import checkpoint_name

import jaxmem
from benchmarks import measure
from benchmarks.h100 import on_h100
from benchmarks.hlo import MATMUL
from benchmarks.models import GPT, GRU, gradient
from jaxmem import policies
from jaxmem._rewrite import audit
from jaxmem._transfer import selfcheck
from tests import sharded
from tests.fit.test_branches import gated
from tests.fit.test_stored_plans import deciding
from tests.support import layer, peak, scanned, stack, temporaries, unrolled, unstacked

pytestmark = pytest.mark.h100


def copies(hlo):
    """For each done in the schedule: its kind, and the matmuls since the start that it reads."""
    found = []
    for computation in hlo.split("\n\n"):
        starts, matmuls = {}, 0
        for name, rest in re.findall(r"^\s*(?:ROOT )?%(\S+) = (.*)$", computation, re.MULTILINE):
            matmuls += bool(MATMUL.search(rest))
            if call := re.search(r'custom-call\(%([\w.-]+).*"jaxmem_(store|fetch)_(\w+)"', rest):
                operand, kind, end = call.groups()
                if end == "start":
                    starts[name] = kind, matmuls
                else:
                    assert starts[operand][0] == kind  # The very buffer, with no copy between.
                    found.append((kind, matmuls - starts.pop(operand)[1]))
        assert not starts
    return found


def test_an_unrolled_transformer_at_min_takes_under_half_of_jaxs_offload_policy():
    model = GPT(layers=4, width=256, heads=4, batch=32, length=256, dtype=jnp.bfloat16)
    shapes = on_h100(jax.eval_shape(lambda: (model.init(), model.data())))
    policy = jax.checkpoint_policies.offload_dot_with_no_batch_dims("device", "pinned_host")
    theirs = jax.jit(gradient(model, lambda block: jax.checkpoint(block, policy=policy)))
    fitted = jaxmem.fit(gradient(model), "min", target="h100")
    assert temporaries(fitted, *shapes) < temporaries(theirs, *shapes) / 2
    assert copies(fitted.lower(*shapes).compile().as_text())
    # A copy's window takes memory, of which "min" leaves none to spare.
    budget = peak(fitted, *shapes) + temporaries(fitted, *shapes) // 4
    roomier = jaxmem.fit(gradient(model), budget, target="h100")
    found = copies(roomier.lower(*shapes).compile().as_text())
    for kind in ("store", "fetch"):
        between = [matmuls for which, matmuls in found if which == kind]
        assert sum(map(bool, between)) > len(between) / 2


def test_min_does_not_count_on_writing_over_a_fetched_buffer():
    model = GPT(layers=2, width=1024, heads=16, batch=16, length=512, dtype=jnp.bfloat16)
    shapes = on_h100(jax.eval_shape(lambda: (model.init(), model.data())))
    fitted, scores = jaxmem.fit(gradient(model), "min", target="h100"), 16 * 16 * 512 * 512 * 2
    assert temporaries(fitted, *shapes) < 2.5 * scores
    estimate = fitted.plan(*shapes)._details.estimated_temporaries
    assert estimate == pytest.approx(temporaries(fitted, *shapes), rel=0.1)


def test_a_scan_keeps_its_budget_and_overlaps_its_copies():
    step, shapes = jax.grad(scanned()), on_h100(jax.eval_shape(lambda: stack(16, 4096, 256)))
    budget = peak(jax.jit(step), *shapes) // 2
    fitted = jaxmem.fit(step, budget, recompute=False, target="h100")
    assert peak(fitted, *shapes) <= budget
    hlo = fitted.lower(*shapes).compile().as_text()
    assert {kind for kind, matmuls in copies(hlo) if matmuls} == {"store", "fetch"}

    assert audit.copies_are_in_place(hlo)
    operand = re.search(r'custom-call\(%([\w.-]+)\), custom_call_target="jaxmem_store_done"', hlo)
    moved = hlo.replace(operand[0], operand[0].replace(operand[1], "moved"))
    assert not audit.copies_are_in_place(f"{moved}\n  %moved = f32[1]{{0}} copy(%{operand[1]})")


@pytest.mark.parametrize(
    ("layout", "mode"), [("data", "shard_map"), ("fsdp", "auto"), ("tensor", "explicit")]
)
def test_four_cards_each_offload_their_own_shard(layout, mode):
    step, args, mesh = sharded.case(layout, mode)
    with jax.set_mesh(mesh):
        plain = jaxmem.fit(step, target="h100x4")
        fitted = jaxmem.fit(step, "min", recompute=False, target="h100x4")
        assert temporaries(fitted, *args) <= temporaries(plain, *args) / 3
        sharded.assert_moves_only_shards(fitted, plain, args)
        assert copies(fitted.lower(*args).compile().as_text())


def test_an_activation_function_writes_over_a_matmuls_result_of_three_axes():
    step = jax.grad(unrolled(lambda x, w: x + jax.nn.gelu(x @ w[0]) @ w[1]))
    weights = [(jnp.zeros((64, 256)), jnp.zeros((256, 64)))] * 3
    shapes = on_h100((weights, jax.ShapeDtypeStruct((16, 8192, 64), jnp.float32)))
    fitted, hidden = jaxmem.fit(step, "min", offload=False, target="h100"), 16 * 8192 * 256 * 4
    # Two hidden arrays and three narrow ones, and room for a hole in the heap.
    assert temporaries(fitted, *shapes) < 3.25 * hidden


def test_a_recurrent_cell_starts_no_more_kernels_than_under_a_checkpoint():
    model = GRU(steps=256)
    shapes = on_h100(jax.eval_shape(lambda: (model.init(), model.data())))
    theirs = jax.jit(gradient(model, jax.checkpoint))
    fitted = jaxmem.fit(gradient(model), peak(theirs, *shapes), offload=False, target="h100")
    assert model.steps < measure.kernels(fitted, *shapes) <= measure.kernels(theirs, *shapes)


def test_a_wide_cell_recomputes_less_than_under_a_checkpoint_and_starts_fewer_kernels():
    model = GRU(steps=256, width=1024, batch=256)
    shapes = on_h100(jax.eval_shape(lambda: (model.init(), model.data())))
    theirs, plain = jax.jit(gradient(model, jax.checkpoint)), jax.jit(gradient(model))
    fitted = jaxmem.fit(gradient(model), peak(theirs, *shapes), offload=False, target="h100")
    ours, by_hand, once = (measure.matmul_flops(s, *shapes) for s in (fitted, theirs, plain))
    assert ours - once <= 0.9 * (by_hand - once)
    assert measure.kernels(fitted, *shapes) < 0.85 * measure.kernels(theirs, *shapes)


def test_a_scanned_layer_starts_no_more_kernels_than_under_a_checkpoint():
    def block(x, w):
        return x + (jax.nn.silu(x @ w[0]) * (x @ w[1])) @ w[2]

    wide, narrow = (jax.ShapeDtypeStruct((4, *s), "bfloat16") for s in ((512, 2048), (2048, 512)))
    shapes = on_h100(((wide, wide, narrow), jax.ShapeDtypeStruct((32768, 512), "bfloat16")))
    theirs = jax.jit(jax.grad(scanned(jax.checkpoint(block))))
    fitted = jaxmem.fit(jax.grad(scanned(block)), policy=policies.recompute(), target="h100")
    assert measure.kernels(fitted, *shapes) <= measure.kernels(theirs, *shapes)


def test_kept_results_of_one_operand_are_not_copied_out_of_a_merged_matmul():
    step = jax.grad(unrolled(lambda x, w: (jnp.sin(x @ w[0]) * (x @ w[1])) @ w[2]))
    wide, narrow = (jax.ShapeDtypeStruct(s, "bfloat16") for s in ((256, 1024), (1024, 256)))
    shapes = on_h100(([(wide, wide, narrow)] * 2, jax.ShapeDtypeStruct((8192, 256), "bfloat16")))
    fitted = jaxmem.fit(step, policy=policies.KEEP_DOTS, target="h100")
    assert temporaries(fitted, *shapes) <= temporaries(jax.jit(step), *shapes)


def test_a_scanned_softmax_starts_no_more_kernels_than_under_a_checkpoint():
    def block(x, w):
        return x + jax.nn.softmax(x @ w[0]) @ w[1]

    weights = tuple(jax.ShapeDtypeStruct((8, *s), "bfloat16") for s in ((256, 1024), (1024, 256)))
    shapes = on_h100((weights, jax.ShapeDtypeStruct((32768, 256), "bfloat16")))
    theirs = jax.jit(jax.grad(scanned(jax.checkpoint(block))))
    budget = peak(theirs, *shapes) * 21 // 20
    fitted = jaxmem.fit(jax.grad(scanned(block)), budget, offload=False, target="h100")
    assert measure.kernels(fitted, *shapes) <= measure.kernels(theirs, *shapes)


def test_a_matmul_adds_to_the_residual_stream_in_its_own_kernel():
    step = jax.grad(unrolled(lambda x, w: x + jnp.sin(x @ w[0]) @ w[1]))
    weights = [(jnp.zeros((256, 1024), "bfloat16"), jnp.zeros((1024, 256), "bfloat16"))] * 3
    shapes = on_h100((weights, jax.ShapeDtypeStruct((16384, 256), "bfloat16")))
    hlo = jaxmem.fit(step, policy=policies.KEEP_DOTS, target="h100").lower(*shapes).compile()
    kernels = re.findall(r"^%\S+ \(.*?^\}", hlo.as_text(), re.M | re.S)
    assert sum(" dot(" in kernel and " add(" in kernel for kernel in kernels) >= 3


def test_copies_inside_a_cond_stay_in_place():
    step, shapes = jax.grad(scanned(gated)), on_h100(stack(8, 8192))
    fitted = jaxmem.fit(step, "min", target="h100", recompute=False)
    assert temporaries(fitted, *shapes) < temporaries(jax.jit(step), *shapes) / 4
    assert copies(fitted.lower(*shapes).compile().as_text())


@pytest.mark.parametrize("form", [scanned, unrolled])
def test_a_checkpoint_copies_a_slice_from_a_buffer_of_its_own(form):
    """XLA can fuse a slice into a custom call, and nothing reads a checkpoint's program first."""

    def block(x, w):
        upper, lower = (checkpoint_name(half, "half") for half in jnp.split(x @ w, 2))
        return jnp.concatenate([jnp.sin(upper @ w) * lower, jnp.tanh(lower @ w) * upper])

    step = jax.jit(jax.grad(form(jaxmem.checkpoint(block, policies.offload(names="half")))))
    hlo = step.lower(*on_h100(stack(2, 8192))).compile().as_text()
    assert len(copies(hlo.replace("jaxmem_parcel_", "jaxmem_"))) >= 4


@pytest.mark.parametrize("block", [layer, gated])
def test_a_scan_offloads_without_the_engine(block, monkeypatch):
    monkeypatch.setattr(selfcheck, "engine_works", lambda *args, **kwargs: False)
    step, shapes = jax.grad(scanned(block)), on_h100(stack(32, 8192))
    fitted = jaxmem.fit(step, policy=policies.OFFLOAD_INPUTS | policies.OFFLOAD_DOTS, target="h100")
    assert measure.figures(fitted, *shapes).host_temp_size_in_bytes >= 32 * 2**20


@pytest.mark.parametrize("form", [scanned, unrolled])
def test_a_checkpoint_offloads_without_the_engine(form, monkeypatch):
    monkeypatch.setattr(selfcheck, "engine_works", lambda *args, **kwargs: False)
    block = jaxmem.checkpoint(layer, policies.OFFLOAD_DOTS | policies.OFFLOAD_INPUTS)
    shapes = on_h100((stack if form is scanned else unstacked)(8, 8192))
    figures = measure.figures(jax.jit(jax.grad(form(block))), *shapes)
    assert figures.temp_size_in_bytes < figures.host_temp_size_in_bytes / 2


def test_pools_hold_no_zeros_from_the_start_and_older_plans_stay_as_they_are():
    def block(x, w):
        window, strides = (1, 3, 3, 1), (1, 2, 2, 1)
        y = jax.lax.reduce_window(jax.nn.relu(x @ w), -np.inf, jax.lax.max, window, strides, "SAME")
        return jnp.tile(y, (1, 2, 2, 1))

    step = jax.grad(unrolled(block))
    args = on_h100(jax.eval_shape(lambda: ([jnp.eye(32)] * 4, jnp.zeros((64, 32, 32, 32)))))
    fitted = jaxmem.fit(step, "min", offload=False)
    plan = fitted.plan(*args)
    older = deciding(plan, json.loads(plan._details.decisions) | {"program": 10})
    older = jaxmem.fit(step, "1GiB", plan=older, offload=False)
    assert older.lower(*args).as_text().count("stablehlo.select_and_scatter") == 4
    assert temporaries(fitted, *args) < temporaries(older, *args)
    assert measure.kernels(fitted, *args) <= measure.kernels(older, *args)


def test_a_loss_in_float32_holds_its_logits_once_and_in_bfloat16():
    def loss(head, x, labels):
        logits = (jnp.sin(x) @ head).astype("float32")
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    types = ((256, 32768), "bfloat16"), ((8, 512, 256), "bfloat16"), ((8, 512), "int32")
    shapes = on_h100([jax.ShapeDtypeStruct(*each) for each in types])
    fitted = jaxmem.fit(jax.grad(loss), "min", offload=False, target="h100")
    assert temporaries(fitted, *shapes) < 1.2 * 8 * 512 * 32768 * 2


@pytest.mark.parametrize(("batch", "groups"), [(1, 1), (4, 2)])
def test_attention_holds_its_scores_once_and_their_gradient_once(batch, groups):
    def block(x, w):
        q = (x @ w).reshape(batch, 1024, 8, 16)
        k = q[:, :, ::groups]
        return x + jax.nn.dot_product_attention(q, k, k, is_causal=True).reshape(x.shape)

    shapes = (jax.ShapeDtypeStruct(s, "bfloat16") for s in ((4, 128, 128), (batch, 1024, 128)))
    shapes, scores = on_h100(list(shapes)), batch * 8 * 1024 * 1024
    fitted = jaxmem.fit(jax.grad(scanned(block)), "min", offload=False, target="h100")
    assert temporaries(fitted, *shapes) < 1.15 * (4 + 2) * scores
    estimate = fitted.plan(*shapes)._details.estimated_temporaries
    assert estimate == pytest.approx(temporaries(fitted, *shapes), rel=0.1)


def test_a_scan_of_gated_blocks_at_min_takes_less_than_a_checkpoint_per_block():
    def block(x, w):
        h = x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6)
        return x + (jax.nn.silu(h @ w[0]) * (h @ w[1])) @ w[2]

    sizes = (6, 1024, 4096), (6, 1024, 4096), (6, 4096, 1024), (16, 512, 1024)
    *weights, x = on_h100([jax.ShapeDtypeStruct(size, "bfloat16") for size in sizes])
    fitted = jaxmem.fit(jax.grad(scanned(block)), "min", offload=False, target="h100")
    theirs = jax.jit(jax.grad(scanned(jax.checkpoint(block))))
    assert temporaries(fitted, weights, x) < 0.95 * temporaries(theirs, weights, x)


def gated_block(x, w):
    return x + (jax.nn.silu(x @ w[0]) * (x @ w[1])) @ w[2]


def gated_shapes(model, layers):
    sizes, stacked = [(1024, 4096), (1024, 4096), (4096, 1024)], (layers,) * (model is scanned)
    weights = [jax.ShapeDtypeStruct((*stacked, *size), "bfloat16") for size in sizes]
    x = jax.ShapeDtypeStruct((16, 512, 1024), "bfloat16")
    return on_h100((weights if model is scanned else [weights] * layers, x))


def assert_no_worse_than_a_checkpoint(model, block, shapes):
    """At the peak of a checkpoint per block, the step fits and recomputes no more."""
    theirs = jax.jit(jax.value_and_grad(model(jax.checkpoint(block))))
    budget = peak(theirs, *shapes)
    fitted = jaxmem.fit(jax.value_and_grad(model(block)), budget, offload=False, target="h100")
    assert peak(fitted, *shapes) <= budget
    assert measure.matmul_flops(fitted, *shapes) <= measure.matmul_flops(theirs, *shapes)


@pytest.mark.parametrize("model", [scanned, unrolled])
def test_gated_blocks_recompute_no_more_than_under_a_checkpoint_at_its_peak(model):
    assert_no_worse_than_a_checkpoint(model, gated_block, gated_shapes(model, 6))


@pytest.mark.parametrize(
    "halves",
    [
        lambda h: jnp.split(h, 2, -1),
        lambda h: [h.reshape(16, 512, 2, -1)[:, :, at] for at in (0, 1)],
    ],
    ids=["split", "indexed"],
)
def test_a_gate_that_is_taken_from_one_matmul_needs_about_two_of_its_results(halves):
    def block(x, w):
        gate, value = halves(x @ w[0])
        return x + (jax.nn.gelu(gate) * value) @ w[1]

    sizes = (1024, 8192), (4096, 1024), (16, 512, 1024)
    *weights, x = on_h100([jax.ShapeDtypeStruct(size, "bfloat16") for size in sizes])
    fitted = jaxmem.fit(jax.grad(unrolled(block)), "min", offload=False, target="h100")
    assert temporaries(fitted, [weights] * 3, x) < 2.5 * (2 * 16 * 512 * 8192)


def test_min_is_no_higher_than_a_budget_that_holds():
    def block(x, w):
        hidden = x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) @ w[0]
        return x + hidden.reshape(*x.shape[:2], -1, 2).max(-1) @ w[1]

    sizes = (1024, 8192), (4096, 1024), (16, 512, 1024)
    *weights, x = on_h100([jax.ShapeDtypeStruct(size, "bfloat16") for size in sizes])
    step, shapes = jax.grad(unrolled(block)), ([weights] * 3, x)
    budget = peak(jax.jit(jax.grad(unrolled(jax.checkpoint(block)))), *shapes) - 96 * 2**20
    fitted, leanest = (jaxmem.fit(step, b, offload=False, target="h100") for b in (budget, "min"))
    assert peak(leanest, *shapes) <= peak(fitted, *shapes) <= budget


def test_both_gradients_of_a_product_write_over_its_operands():
    shapes = gated_shapes(scanned, 4)
    fitted = jaxmem.fit(
        jax.value_and_grad(scanned(gated_block)), "min", offload=False, target="h100"
    )
    stream = 2 * 16 * 512 * 1024  # A hidden array is four times as large.
    assert temporaries(fitted, *shapes) < (4 + 4 * 4) * stream
    estimate = fitted.plan(*shapes)._details.estimated_temporaries
    assert estimate == pytest.approx(temporaries(fitted, *shapes), rel=0.1)


def test_layers_that_are_alike_get_all_the_barriers_before_they_are_nested():
    def block(x, w):
        shift, scale, gate = jnp.split(jax.nn.silu(x.mean(1, keepdims=True)) @ w[2], 3, -1)
        y = x.astype(jnp.float32)
        y -= y.mean(-1, keepdims=True)
        y = (y * jax.lax.rsqrt(jnp.mean(y * y, -1, keepdims=True) + 1e-6)).astype(x.dtype)
        return x + gate * (jax.nn.gelu((y * (1 + scale) + shift) @ w[0]) @ w[1])

    sizes = [(1024, 4096), (4096, 1024), (1024, 3072), (16, 512, 1024)]
    *weights, x = (jax.ShapeDtypeStruct(size, "bfloat16") for size in sizes)
    assert_no_worse_than_a_checkpoint(unrolled, block, on_h100(([weights] * 4, x)))
