"""Steps on a real card: `JAX_PLATFORMS=cuda,cpu pytest -m gpu`."""

import concurrent.futures

import jax
import jax.numpy as jnp
import optax
import pytest

import jaxmem
from benchmarks import models
from jaxmem import autotune, device, policies, transfer
from jaxmem._transfer import native
from tests import support
from tests.fit.test_tiles import grouped
from tests.support import assert_close, normal, scanned, stack, unrolled, unstacked
from tests.transfer.helpers import (
    empty_pool,
    fitted_update,
    inputs,
    offloading,
    plain_update,
    process_usage,
    train,
    update,
)

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("card")]
TF32 = 5e-3  # A card multiplies float32 matrices with 10 bits.
PREALLOCATED = {"XLA_PYTHON_CLIENT_PREALLOCATE": "true"}


def test_the_allocators_own_peak_is_inside_the_budget():
    code = """
    import jax, jaxmem
    from tests.support import scanned, stack

    args = jax.block_until_ready(stack(32, 16384, 256))
    step = jaxmem.fit(jax.grad(scanned()), "256MiB")
    assert step.plan(*args).baseline_peak_bytes > 2**30
    jax.block_until_ready(step(*args))
    print(jax.devices()[0].memory_stats()["peak_bytes_in_use"])
    """
    # A new process has no earlier peak. Autotuning would make one, with its own buffers.
    environment = {"XLA_FLAGS": "--xla_gpu_autotune_level=0"}
    process = support.start(code, XLA_PYTHON_CLIENT_PREALLOCATE="false", **environment)
    assert 64 << 20 < int(support.finish(process)) <= 256 << 20


@pytest.mark.parametrize("donated", ["", "0 1"], ids=["kept", "donated"])
def test_with_no_budget_a_step_that_jit_cannot_run_trains(donated):
    code = """
    import sys, jax, optax, pytest, jaxmem
    from tests.support import scanned, stack

    def step(weights, state, x):
        loss, gradient = jax.value_and_grad(scanned())(weights, x)
        updates, state = tx.update(gradient, state)
        return optax.apply_updates(weights, updates), state, loss

    tx, limit = optax.adam(1e-4), jax.devices()[0].memory_stats()["bytes_limit"]
    weights, x = stack(32, limit // 2**17, 1024)  # The layers' inputs alone fill the pool.
    state, losses = tx.init(weights), []
    with pytest.raises(jax.errors.JaxRuntimeError, match="RESOURCE_EXHAUSTED"):
        jax.block_until_ready(jax.jit(step)(weights, state, x))
    fitted = jaxmem.fit(step, donate_argnums=tuple(map(int, sys.argv[1].split())))
    for _ in range(8):
        weights, state, loss = fitted(weights, state, x)
        losses.append(loss)
    print(*losses)
    """
    process = support.start(code, donated, XLA_PYTHON_CLIENT_MEM_FRACTION="0.03", **PREALLOCATED)
    losses = [float(loss) for loss in support.finish(process).split()]
    assert losses == sorted(losses, reverse=True) and len(set(losses)) == 8


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_verify_accepts_a_transformer(dtype):
    model = models.GPT(layers=4, scanned=True, dtype=dtype)
    jaxmem.fit(models.gradient(model), "min").verify(model.init(), model.data())


def test_attention_in_tiles_has_the_plain_gradient():
    args = normal(0, 3, 256, 256) / 16, normal(1, 8, 2048, 256)
    support.assert_saves(jax.grad(scanned(grouped)), *args, share=1 / 6, tolerance=TF32)


def test_cudnns_attention_is_planned():
    def block(x, w):
        q = (x @ w).reshape(*x.shape[:2], -1, 64)
        attended = jax.nn.dot_product_attention(q, q, q, is_causal=True, implementation="cudnn")
        return x + attended.reshape(x.shape)

    weights = normal(0, 12, 128, 128, dtype=jnp.bfloat16) / 16
    x = normal(1, 8, 512, 128, dtype=jnp.bfloat16)
    support.assert_saves(jax.grad(scanned(block)), weights, x, share=1 / 2, tolerance=0.05)


@pytest.mark.parametrize(("form", "data"), [(scanned, stack), (unrolled, unstacked)])
def test_checkpoint_gets_each_layers_own_values_back(form, data):
    layer = jaxmem.checkpoint(support.layer, policies.OFFLOAD_DOTS | policies.OFFLOAD_INPUTS)
    ours, args = jax.jit(jax.grad(form(layer))), data(12, 8192, 256)
    assert "jaxmem_parcel_store_start" in ours.lower(*args).as_text()
    assert_close([ours(*args) for _ in range(3)], [jax.jit(jax.grad(form()))(*args)] * 3, TF32)


def test_optimizer_state_stays_on_the_host_beside_offloaded_activations():
    def trained(tx, jit):
        def step(weights, state, x):
            updates, state = tx.update(jax.grad(scanned())(weights, x), state, weights)
            return optax.apply_updates(weights, updates), state

        (weights, x), step = stack(12, 8192, 256), jit(step, donate_argnums=(0, 1))
        state = tx.init(weights)
        for _ in range(4):
            weights, state = step(weights, state, x)
        return weights, optax.tree.get(state, "trace")

    tx = optax.sgd(0.1, momentum=0.9)
    weights, momentum = trained(jaxmem.offload_state(tx), offloading)
    assert momentum.sharding.memory_kind == "pinned_host"
    assert_close((weights, momentum), trained(tx, jax.jit), TF32)


def test_threads_share_a_step_and_interleave_two():
    other, scales = offloading(update), [0.5, 1.0, 1.5, 2.0]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = list(pool.map(train, [fitted_update(), other] * 2, [30] * 4, scales))
    assert_close(results, [train(plain_update, 30, scale) for scale in scales], TF32)


def test_nothing_grows_over_2000_steps(card):
    def after(count):
        train(fitted_update(), count).block_until_ready()
        device.synchronize(card)
        held = device.memory_allocated(card), transfer.pool_stats().reserved_bytes
        return *process_usage(), *held

    (resident, *counts), (resident_after, *counts_after) = after(500), after(2000)
    assert resident_after - resident < 4 << 20
    assert all(later <= earlier for earlier, later in zip(counts, counts_after, strict=True))


def test_memory_that_cannot_be_pinned_is_reported_before_anything_is_donated(monkeypatch):
    step, (weights, x), reserve = fitted_update(), inputs(), native.reserve
    empty_pool()
    with monkeypatch.context() as patch:  # More than there are addresses.
        patch.setattr(native, "reserve", lambda card, nbytes, count: reserve(card, 2**60, count))
        with pytest.raises(OSError, match=r"cannot pin.*no argument was donated"):
            step(weights, x)
    expected = plain_update(weights, x)
    assert_close(step(weights, x), expected, TF32)


def test_a_process_ends_cleanly_with_copies_in_flight():
    code = """
    import jax.numpy as jnp
    from jaxmem import transfer
    from tests.transfer.helpers import fitted_update, inputs

    step, (weights, x), big = fitted_update(), inputs(), jnp.ones(1 << 25)
    for _ in range(8):
        weights = step(weights, x)
        task = transfer.reload(transfer.offload(big).value)
    print("queued")
    """
    assert support.finish(support.start(code, XLA_PYTHON_CLIENT_PREALLOCATE="false")) == "queued\n"


def test_every_plan_that_tuning_tries_is_right():
    loss, args = jax.grad(scanned()), stack(12, 8192, 256)
    step = jaxmem.fit(loss, "96MiB", tuning=autotune.Config(tuning_range=(1, 8)))
    assert_close([step(*args) for _ in range(10)], [jax.jit(loss)(*args)] * 10, TF32)
    assert "device_put route" in str(step.tuning_status())
