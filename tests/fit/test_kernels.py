"""Pallas kernels, which work on Refs of their own and yet are functions of their operands."""

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.experimental.pallas import tpu as pltpu

import jaxmem
from benchmarks import measure
from benchmarks.h100 import on_h100
from jaxmem import policies
from tests.fit.test_stored_plans import FIXTURES, forbid_search
from tests.support import assert_close, normal, peak, scanned, stack, unrolled, unstacked


def mapped(function, x, dtype=jnp.float32, **options):
    def kernel(x_ref, out_ref):
        out_ref[...] = function(x_ref[...]).astype(dtype)

    return pl.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, dtype), interpret=True, **options)(
        x
    )


@jax.custom_vjp
def sine(x):
    """Its forward pass calls a kernel for what it saves, as fused attention does."""
    return jnp.sin(x)


sine.defvjp(lambda x: (jnp.sin(x), mapped(jnp.cos, x)), lambda slope, g: (slope * g,))


def block(x, w):
    return x + sine(x @ w)


def calls(step, *args):
    return str(step.trace(*args).jaxpr).count("= pallas_call[")


def test_a_kernel_is_recomputed_to_meet_a_checkpoints_peak():
    args, step = stack(8), jax.grad(scanned(block))
    budget = peak(measure.hand_jit(jax.grad(scanned(jax.checkpoint(block)))), *args)
    fitted = jaxmem.fit(step, budget, offload=False)
    assert peak(fitted, *args) <= budget
    assert_close(fitted(*args), jax.jit(step)(*args))


def test_a_long_scan_of_kernels_is_nested():
    weights, x = stack(64, batch=128)
    args, step = (weights / 8, x), jax.grad(scanned(block))
    fitted = jaxmem.fit(step, "min", offload=False)
    assert measure.temporary_bytes(fitted, *args) < 32 * x.nbytes
    assert_close(fitted(*args), jax.jit(step)(*args))


def forward_block(x, w):
    activation = jax.custom_jvp(lambda x: mapped(jax.lax.sin, x))
    activation.defjvps(lambda t, _, x: jax.lax.mul(t, jax.lax.cos(x)))
    return jax.lax.add(x, jax.lax.dot(activation(jax.lax.dot(x, w)), w))


@pytest.mark.parametrize(("form", "args"), [(scanned, stack), (unrolled, unstacked)])
def test_a_checkpoint_around_a_kernel_is_decided_afresh(form, args):
    args, step = args(2), jax.grad(form(jax.checkpoint(forward_block)))
    fitted = jaxmem.fit(step, policy=policies.keep(ops="pallas_call"))
    assert calls(fitted, *args) == (1 if form is scanned else 2)
    assert_close(fitted(*args), jax.jit(step)(*args))


def test_a_layers_policy_recomputes_a_kernel():
    args = stack(4)
    step = jax.jit(jax.grad(scanned(jaxmem.checkpoint(forward_block, policies.KEEP_DOTS))))
    assert calls(step, *args) == 2
    assert_close(step(*args), jax.jit(jax.grad(scanned(forward_block)))(*args))


def printing(x):
    jax.debug.print("{}", x[0, 0])
    return jnp.cos(x)


@pytest.mark.parametrize(
    ("gate", "runs"),
    [
        pytest.param(lambda x: mapped(jnp.cos, x), 2, id="a function"),
        pytest.param(lambda x: mapped(lambda x: jnp.cos(x) > 0, x, jnp.int32), 1, id="a choice"),
        pytest.param(lambda x: mapped(printing, x), 1, id="a print"),
        pytest.param(
            lambda x: mapped(
                jnp.cos, x, compiler_params=pltpu.CompilerParams(has_side_effects=True)
            ),
            1,
            id="declared effects",
        ),
    ],
)
def test_only_a_kernel_that_is_safe_to_repeat_runs_twice(gate, runs):
    def gated(x, w):
        return x + jnp.sin(x @ w) * gate(jax.lax.stop_gradient(x @ w))

    fitted = jaxmem.fit(jax.grad(scanned(gated)), policy=policies.RECOMPUTE_ALL)
    assert calls(fitted, *stack(2)) == runs


@pytest.mark.h100
def test_hoppers_fused_attention_meets_a_checkpoints_peak_without_offload():
    from jax.experimental.pallas.ops.gpu import attention_mgpu

    sizes = [f"block_{of}{part}" for of in ("q", "kv") for part in ("", "_dq", "_dkv")]
    config = attention_mgpu.TuningConfig(max_concurrent_steps=2, **dict.fromkeys(sizes, 64))

    def attend(x, w):
        q, k, v = ((x @ part).reshape(8, 2048, 8, 64) for part in w[:3])
        return x + attention_mgpu.attention(q, k, v, config).reshape(x.shape) @ w[3]

    shapes = (12, 4, 512, 512), (8, 2048, 512)
    args = on_h100([jax.ShapeDtypeStruct(shape, jnp.float16) for shape in shapes])
    budget = peak(jax.jit(jax.grad(scanned(jax.checkpoint(attend)))), *args)
    fitted = jaxmem.fit(jax.grad(scanned(attend)), budget, offload=False, target="h100")
    assert peak(fitted, *args) <= budget


def checkpointed(weights, x):  # In `lax` alone, so that every JAX traces the same graph.
    def loss(weights, x):
        for w in weights:
            x = jax.checkpoint(forward_block)(x, w)
        return jax.lax.reduce_sum(x, (0, 1))

    return jax.grad(loss)(weights, x)


def checkpointed_inputs():
    return [normal(at, 32, 32) / 32 for at in range(4)], normal(0, 512, 32)


@pytest.mark.parametrize(("name", "kernels"), [("edition-9-kernels", 7), ("edition-10", 4)])
def test_a_plan_calls_the_kernels_that_it_was_stored_with(name, kernels, monkeypatch):
    plan, args = jaxmem.Plan.load(FIXTURES / f"{name}.json"), checkpointed_inputs()
    forbid_search(monkeypatch)
    fitted = jaxmem.fit(checkpointed, plan=plan, policy=policies.OFFLOAD_DOTS)
    assert calls(fitted, *args) == kernels
    assert_close(fitted(*args), jax.jit(checkpointed)(*args))


def signalling(x_ref, out_ref):
    pl.semaphore_signal(pltpu.get_barrier_semaphore())


def drawing(x_ref, out_ref):
    pltpu.prng_seed(0)
    out_ref[...] = pltpu.prng_random_bits(x_ref.shape).astype(jnp.float32)


def accumulating(x_ref, out_ref):
    plgpu.atomic_add(out_ref, x_ref[...])


def copying(x_ref, out_ref):
    out_ref[...] = x_ref[...]


@pytest.mark.parametrize(
    ("kernel", "runs"), [(copying, 2), (signalling, 1), (drawing, 1), (accumulating, 1)]
)
def test_a_kernel_that_shares_state_on_an_accelerator_runs_once(kernel, runs):
    def gated(x, w):  # Only traced, since a CPU cannot run these.
        call = pl.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype))
        return x + jnp.sin(x @ w) * call(jax.lax.stop_gradient(x))

    step = jax.jit(jax.grad(scanned(jaxmem.checkpoint(gated, policies.RECOMPUTE_ALL))))
    assert calls(step, *stack(2)) == runs
