"""Steps in which more than a layer's own gradient reads what it saves."""

import random

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxmem
from benchmarks.measure import hand_jit, matmul_flops
from tests import sharded
from tests.fit.test_small_bodies import scans
from tests.fit.test_stored_plans import FIXTURES
from tests.support import assert_close, assert_saves, normal, peak, scanned

LAYERS, ROWS, WIDTH, HIDDEN = 6, 512, 32, 256


def block(x, w):  # In `lax` alone, so that every JAX traces the same graph.
    return lax.add(x, lax.dot(lax.sin(lax.dot(x, w[0])), w[1]))


def inputs(form="scanned", rows=ROWS):
    weights = normal(0, LAYERS, WIDTH, HIDDEN) / 6, normal(1, LAYERS, HIDDEN, WIDTH) / 40
    x = normal(2, rows, WIDTH)
    return weights if form == "scanned" else list(zip(*weights, strict=True)), x


def model(layer):
    def apply(weights, x):
        if isinstance(weights, tuple):
            return lax.scan(lambda x, w: (layer(x, w), None), x, weights)[0]
        for w in weights:
            x = layer(x, w)
        return x

    return apply


def total(x):
    return lax.reduce_sum(lax.sin(x), tuple(range(x.ndim)))


def skips(layer):
    def loss(weights, x):
        x, down = lax.scan(lambda x, w: (layer(x, w), x), x, weights)
        up = lambda x, given: (layer(lax.add(x, given[1]), given[0]), None)  # noqa: E731
        return total(lax.scan(up, x, (weights, down), reverse=True)[0])

    return jax.grad(loss)


def returns(layer):
    def loss(weights, x):
        _, values = lax.scan(lambda x, w: (layer(x, w),) * 2, x, weights)
        _, later = lax.scan(lambda sum_, v: (0.9 * sum_ + v, sum_), x, values, reverse=True)
        return total(values - lax.stop_gradient(later))

    return jax.grad(loss)


def two_pullbacks(layer):
    def step(weights, x):
        y, pullback = jax.vjp(lambda weights: model(layer)(weights, x), weights)
        return pullback(y), pullback(lax.sin(y))

    return step


def three_losses(layer):
    def step(weights, x):
        apply = jax.jit(model(layer))
        return [jax.grad(lambda w, at=at: total(apply(w, x) + at))(weights) for at in range(3)]

    return step


def gauss_newton(layer):
    def step(weights, x):
        _, push = jax.linearize(lambda weights: model(layer)(weights, x), weights)
        return jax.linear_transpose(push, weights)(push(jax.tree.map(lax.sin, weights)))

    return step


CASES = [(skips, "scanned"), (returns, "scanned")]
CASES += [(s, f) for s in (two_pullbacks, three_losses, gauss_newton) for f in ("scanned", "list")]


@pytest.mark.parametrize(("step", "form"), CASES)
def test_it_takes_no_more_than_a_checkpoint_per_block(step, form):
    args, theirs = inputs(form), hand_jit(step(jax.checkpoint(block)))
    is_near_miss = (step, form) == (gauss_newton, "list") and jax.__version_info__ < (0, 11)
    budget = int((1.02 if is_near_miss else 1) * peak(theirs, *args))
    fitted = jaxmem.fit(step(block), budget, offload=False)
    assert peak(fitted, *args) <= budget < peak(jax.jit(step(block)), *args)
    assert matmul_flops(fitted, *args) <= matmul_flops(theirs, *args)
    assert_close(fitted(*args), jax.jit(step(block))(*args))


@pytest.mark.parametrize("step", [skips, two_pullbacks, gauss_newton])
def test_offload_alone_serves_each_pass(step):
    assert_saves(step(block), *inputs(), recompute=False)


def test_gradients_of_a_scan_that_is_too_long_to_unroll_each_keep_their_forward_one(monkeypatch):
    monkeypatch.setattr("jaxmem._graph.tangles._MOST_UNROLLED", 10)
    args = inputs()
    fitted = assert_saves(three_losses(block), *args, offload=False)
    assert len(list(scans(fitted.trace(*args).jaxpr))) >= 6


def test_each_pullback_sees_the_same_dropout_and_choices():
    def step(weights, x, keys):
        def layer(x, given):
            kept = jax.random.bernoulli(given[1], 0.8, x.shape)
            x = jnp.where(kept, block(x, given[0]), x.max(1, keepdims=True))
            return x, x.argmax(1)

        y, pullback, places = jax.vjp(
            lambda w: lax.scan(layer, x, (w, keys)), weights, has_aux=True
        )
        first = pullback(y)
        return first, pullback(y * first[0][0].mean()), places

    assert_saves(step, *inputs(), jax.random.split(jax.random.key(0), LAYERS), share=0.5)


@pytest.mark.parametrize("extra", ["effect", "no steps", "many steps"])
def test_what_cannot_be_unrolled_stays_a_loop(extra):
    seen = []

    def layer(x, w):
        if extra == "effect":
            jax.debug.callback(seen.append, x[0, 0])
        length = {"no steps": 0, "many steps": 9999}.get(extra, 1)
        _, halves = lax.scan(lambda c, _: (c / 2, c), lax.stop_gradient(x[0, 0]), length=length)
        return block(x, w) + halves.sum() / 99

    step, args = two_pullbacks(layer), inputs()
    fitted = jaxmem.fit(step, policy=jaxmem.policies.RECOMPUTE_ALL)
    result = jax.block_until_ready(fitted(*args))
    jax.effects_barrier()
    assert len(seen) == LAYERS * (extra == "effect")
    assert_close(result, jax.jit(step)(*args))
    assert len(fitted.trace(*args).jaxpr.eqns) < 5000


@pytest.mark.parametrize("step", [two_pullbacks, gauss_newton])
def test_a_rule_still_selects_the_carries_of_a_scan_that_is_unrolled(step):
    fitted, args = jaxmem.fit(step(block), policy=jaxmem.policies.OFFLOAD_INPUTS), inputs()
    assert fitted.plan(*args).offloaded_bytes >= (LAYERS - 1) * args[1].nbytes
    assert_close(fitted(*args), jax.jit(step(block))(*args))


@pytest.mark.parametrize(
    "cell", [lambda h, x, w: jnp.tanh(h @ w + x), lambda h, x, w: jnp.exp(-h - x)]
)
def test_recurrent_layers_that_read_each_others_outputs_stay_loops(cell):
    def loss(weights, xs):
        for w in weights:
            xs = lax.scan(lambda h, x, w=w: (cell(h, x, w),) * 2, xs[0], xs)[1]
        return total(xs)

    args = [normal(at, WIDTH, WIDTH) / 9 for at in range(3)], normal(3, 16, ROWS, WIDTH)
    fitted = jaxmem.fit(jax.grad(loss, (0, 1)), policy=jaxmem.policies.RECOMPUTE_ALL)
    assert len(list(scans(fitted.trace(*args).jaxpr))) >= 6


@pytest.mark.parametrize("how", ["auto", "explicit"])
def test_two_pullbacks_on_several_devices(how):
    mesh, _ = sharded.data_parallel(None, how)
    with jax.set_mesh(mesh):
        args = jax.device_put(inputs(rows=4 * ROWS), (jax.P(), jax.P("d")))
        assert_saves(two_pullbacks(block), *args)


@pytest.mark.parametrize("around", ["shard_map", "cond"])
def test_gradients_of_one_function_each_keep_their_own_forward_op(around):
    mesh, mapped = sharded.data_parallel(scanned(block), "manual")

    def branching(weights, x):
        return lax.cond(x[0, 0] > -9, scanned(block), lambda weights, x: x.sum(), weights, x)

    def step(weights, x):
        loss = jax.jit(mapped if around == "shard_map" else branching)
        return [jax.grad(lambda w, at=at: jnp.sin(loss(w, x) + at))(weights) for at in range(2)]

    with jax.set_mesh(mesh):
        assert_saves(step, *inputs(rows=4 * ROWS), offload=False)


@pytest.mark.parametrize("edition", [19, 20])
@pytest.mark.parametrize(("step", "form"), [(skips, "scanned"), (two_pullbacks, "list")])
def test_a_plan_has_the_pairs_and_phases_that_it_was_stored_with(step, form, edition):
    plan = jaxmem.Plan.load(FIXTURES / f"edition-{edition}-{step.__name__}.json")
    fitted, args = jaxmem.fit(step(block), plan=plan), inputs(form)
    assert matmul_flops(fitted, *args) == plan._details.flops[1] > plan._details.flops[0]
    assert_close(fitted(*args), jax.jit(step(block))(*args))


def random_step(seed):
    """Scans in both directions that read each other's outputs, under one or several pullbacks."""
    rng = random.Random(seed)
    layout = [(rng.random() < 0.5, rng.randrange(at + 1), rng.randrange(4)) for at in range(3)]
    pullbacks = rng.choice([1, 1, 2, 3])

    def apply(weights, x):
        stacks = [jnp.broadcast_to(x, (LAYERS, *x.shape))]
        for reverse, source, kind in layout:

            def layer(x, given, kind=kind):
                y = (jax.checkpoint(block) if kind == 0 else block)(x + given[1] / 9, given[0])
                return y, (y, x, jnp.tanh(y), lax.stop_gradient(y))[kind]

            x, stack = lax.scan(layer, x, (weights, stacks[source]), reverse=reverse)
            stacks.append(stack)
        return x + stacks[-1].mean(0)

    def step(weights, x):
        y, pullback = jax.vjp(apply, weights, x)
        found = [pullback(y)]
        for _ in range(1, pullbacks):
            found.append(pullback(found[-1][1] / 9 if seed % 2 else jnp.sin(y)))
        return found

    return step


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_random_scans_have_the_plain_gradients(seed):
    step, args = random_step(seed), inputs()
    assert_saves(step, *args, share=0.6, recompute=seed % 3 != 0, offload=seed % 3 != 1)
