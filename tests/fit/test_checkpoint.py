"""`jaxmem.checkpoint`, under the user's own transformations."""

import jax
import jax.numpy as jnp
import pytest
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxmem
from benchmarks.measure import hand_jit, matmul_flops
from jaxmem import policies, transfer
from tests.support import assert_close, normal, scanned, stack, temporaries, unrolled, unstacked

EVERYTHING = policies.OFFLOAD_DOTS | policies.OFFLOAD_INPUTS


def block(x, w):
    hidden = checkpoint_name(jnp.sin(x @ w), "hidden")
    return x + 0.3 * jnp.sin(hidden @ w.T)


def both(form, policy):
    return (jax.value_and_grad(form(b), (0, 1)) for b in (jaxmem.checkpoint(block, policy), block))


@pytest.mark.parametrize(("form", "make"), [(unrolled, unstacked), (scanned, stack)])
def test_offload_goes_through_the_engine_and_leaves_nothing_behind(form, make):
    (ours, plain), args = map(jax.jit, both(form, EVERYTHING)), make(24)
    assert "jaxmem_parcel_store_start" in ours.lower(*args).as_text()
    assert temporaries(ours, *args) < temporaries(plain, *args) / 4
    assert matmul_flops(ours, *args) == matmul_flops(plain, *args)
    before = transfer.pool_stats().in_use_bytes
    assert_close(ours(*args), plain(*args))
    assert transfer.pool_stats().in_use_bytes <= before


@pytest.mark.parametrize(
    ("policy", "like"),
    [
        (policies.RECOMPUTE_ALL, jax.checkpoint_policies.nothing_saveable),
        (policies.KEEP_DOTS, jax.checkpoint_policies.dots_saveable),
        (None, jax.checkpoint_policies.dots_saveable),
        (None, jax.checkpoint_policies.save_only_these_names("hidden")),
    ],
)
def test_it_saves_and_recomputes_as_jaxs_checkpoint_does(policy, like):
    (ours, plain), args = map(hand_jit, both(scanned, policy or like)), stack(16)
    theirs = hand_jit(jax.value_and_grad(scanned(jax.checkpoint(block, policy=like)), (0, 1)))
    assert matmul_flops(ours, *args) == matmul_flops(theirs, *args)
    assert temporaries(ours, *args) == pytest.approx(temporaries(theirs, *args), rel=0.2)
    assert_close(ours(*args), plain(*args))


def test_jaxs_offload_policy_uses_the_engine():
    policy = jax.checkpoint_policies.offload_dot_with_no_batch_dims("device", "pinned_host")
    (ours, plain), args = map(jax.jit, both(scanned, policy)), stack(4)
    assert ours.lower(*args).as_text().count("@jaxmem_parcel_store_start") == 2
    assert_close(ours(*args), plain(*args))


def test_an_unrolled_scan_and_parallel_branches_get_their_own_values_back():
    def towers(layer):
        def loss(weights, x):
            return scanned(layer, unroll=3)(weights, x) * scanned(layer)(weights, x[::-1] * 2)

        return loss

    (ours, plain), args = map(jax.jit, both(towers, EVERYTHING)), stack(7)
    assert_close(ours(*args), plain(*args))


@pytest.mark.parametrize("inside", [False, True])
def test_under_vmap(inside):
    weights, xs = stack(3)[0], normal(2, 512, 3, 32)

    def transformed(layer):
        loss = scanned(layer)
        if inside:
            return jax.grad(lambda w, xs: jax.vmap(loss, (None, 1))(w, xs).sum())
        return jax.vmap(jax.grad(loss), (None, 1))

    ours, plain = (jax.jit(transformed(b)) for b in (jaxmem.checkpoint(block, EVERYTHING), block))
    assert_close(ours(weights, xs), plain(weights, xs))


@pytest.mark.parametrize("mode", ["shard_map", "explicit", "auto"])
def test_under_sharding(mode):
    mesh = jax.make_mesh(
        (4,), ("d",), (AxisType.Explicit if mode == "explicit" else AxisType.Auto,)
    )

    def form(layer):
        if mode != "shard_map":
            return scanned(layer)
        mean = lambda *args: jax.lax.pmean(scanned(layer)(*args), "d")  # noqa: E731
        return jax.shard_map(mean, in_specs=(P(), P("d")), out_specs=P())

    with jax.set_mesh(mesh):
        weights, x = stack(3)
        args = weights, jax.device_put(x, NamedSharding(mesh, P("d")))
        ours, plain = map(jax.jit, both(form, EVERYTHING))
        assert_close(ours(*args), plain(*args))
        text = ours.lower(*args).compile().as_text()
    assert "all-gather" not in text and ("jaxmem_parcel" in text) == (mode != "auto")


def test_no_tracer_leaks():
    ours, plain = map(jax.jit, both(scanned, EVERYTHING))
    with jax.checking_leaks():
        assert_close(ours(*stack(3)), plain(*stack(3)))


def test_with_no_jit_with_closures_and_with_a_python_flag():
    (w, _), x = stack(2)

    def loss(w, wrap):
        def layer(x, *, train):
            return block(x, w) if train else x

        return wrap(layer)(x, train=True).sum()

    ours = jax.grad(loss)(w, lambda layer: jaxmem.checkpoint(layer, EVERYTHING))
    assert_close(ours, jax.grad(loss)(w, lambda layer: layer))


def test_a_pullback_that_offloads_is_good_once():
    (w, _), x = stack(2)
    y, pullback = jax.vjp(jaxmem.checkpoint(block, EVERYTHING), x, w)
    assert_close(pullback(y), jax.vjp(block, x, w)[1](y))
    with pytest.raises(jax.errors.JaxRuntimeError, match="only once"):
        jax.block_until_ready(pullback(y))


@pytest.mark.parametrize("policy", [policies.KEEP_DOTS, policies.OFFLOAD_DOTS])
def test_under_fit(policy):
    (ours, plain), args = both(scanned, policy), stack(16)
    fitted = jaxmem.fit(ours, "min")
    assert temporaries(fitted, *args) < temporaries(jax.jit(plain), *args) / 3
    assert_close(fitted(*args), jax.jit(plain)(*args))


def test_bad_policies_are_errors():
    with pytest.raises(TypeError, match="policy must come from"):
        jaxmem.checkpoint(block, "dots")
    with pytest.raises(ValueError, match="The nearest: 'hidden'"):
        next(both(scanned, policies.offload(names="hiden")))(*stack(2))
