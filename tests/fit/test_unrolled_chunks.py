"""A long scan's short chunks, which run again with no loop of their own."""

import json

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxmem
from benchmarks.measure import hand_jit, matmul_flops
from benchmarks.models import GRU, gradient
from jaxmem._planner.loops import PairSearch
from jaxmem._planner.plans import Range
from tests.fit.test_small_bodies import scans
from tests.fit.test_stored_plans import FIXTURES, deciding
from tests.support import assert_close, normal, peak, temporaries

ROWS, WIDTH = 256, 64
CARRY_BYTES = 4 * ROWS * WIDTH


def with_room(step, args, carries):
    """Fitted where the temporaries are at most this many carries."""
    plain = jax.jit(step)
    budget = peak(plain, *args) - temporaries(plain, *args) + carries * CARRY_BYTES
    return jaxmem.fit(step, budget, offload=False)


def lengths(fitted, args):
    return [params["length"] for params in scans(fitted.trace(*args).jaxpr)]


def is_unrolled(fitted, args):
    return '"unrolled":true' in fitted.plan(*args)._details.decisions


def test_a_long_scan_recomputes_less_than_under_a_checkpoint_with_no_inner_loop():
    model = GRU(steps=256)
    args = model.init(), model.data()
    theirs, plain = hand_jit(gradient(model, jax.checkpoint)), jax.jit(gradient(model))
    fitted = jaxmem.fit(gradient(model), peak(theirs, *args), offload=False)
    ours, by_hand, once = (matmul_flops(step, *args) for step in (fitted, theirs, plain))
    assert ours - once <= 0.9 * (by_hand - once)
    assert len(lengths(fitted, args)) == 4  # Two ranges, in both directions.
    assert_close(fitted(*args), plain(*args))


@pytest.mark.parametrize(("length", "reverse", "is_small"), [(64, False, True), (67, True, False)])
def test_carries_inputs_and_outputs_of_every_type(length, reverse, is_small, monkeypatch, request):
    if is_small:  # Such a body has no barriers of its own, and is unrolled for a GPU alone.
        request.getfixturevalue("gpu_rules")
    else:
        monkeypatch.setattr("jaxmem._graph.launches.priced", lambda body, rates: body)

    def loss(w, h, inputs, key):
        def cell(carry, given):
            (h, count, key), (u, at) = carry, given
            key, draw = jax.random.split(key)
            h = jnp.tanh(h @ w + u * (count + at) / 99 + jax.random.uniform(draw) / 9)
            return (h, count + 1, key), (h[0], jnp.argmax(u), draw)

        start, given = (h, 0, key), (inputs, jnp.arange(length))
        (h, count, _), (rows, places, keys) = lax.scan(cell, start, given, reverse=reverse)
        return (h**2).sum() + (rows**2).sum(), (count, places, jax.random.key_data(keys))

    step = jax.value_and_grad(loss, (0, 1, 2), has_aux=True)
    args = normal(0, WIDTH, WIDTH) / 9, normal(1, ROWS, WIDTH), normal(2, length, WIDTH)
    args = *args, jax.random.key(0)
    fitted = with_room(step, args, 36)
    assert is_unrolled(fitted, args)
    assert_close(fitted(*args), jax.jit(step)(*args))


def layers(weights, x):  # In `lax` alone, so that every JAX traces the same graph.
    def loss(weights):
        def body(x, w):
            return lax.add(x, lax.dot(lax.sin(lax.dot(x, w[0])), w[1])), None

        return lax.reduce_sum(lax.scan(body, x, weights)[0], (0, 1))

    return jax.grad(loss)(weights)


def inputs():
    shapes = (32, WIDTH, 256), (32, 256, WIDTH)  # Each row is sliced by the body.
    return tuple(normal(at, *s) / 40 for at, s in enumerate(shapes)), normal(2, ROWS, WIDTH)


def test_a_plan_has_no_inner_loops_if_it_was_stored_so():
    plan, args = jaxmem.Plan.load(FIXTURES / "edition-18-chunks.json"), inputs()
    fitted = jaxmem.fit(layers, plan=plan)
    assert lengths(fitted, args) == [7, 4, 4, 7]  # Seven chunks of four, and four iterations.
    assert matmul_flops(fitted, *args) == plan._details.flops[1]
    assert_close(fitted(*args), jax.jit(layers)(*args))


def test_a_chunks_last_iteration_runs_again_only_as_far_as_it_saves():
    def saving_all(self, budget, *, thorough):
        return self._plan(Range(32, self._body.untouched(4), 4, is_unrolled=True))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(PairSearch, "_best", saving_all)
        fitted, args = jaxmem.fit(layers, "min", offload=False), inputs()
        reported = fitted.plan(*args)._details.flops[1]
    flops, matmul = matmul_flops(fitted, *args), 2 * ROWS * WIDTH * 256
    assert reported == flops == matmul_flops(jax.jit(layers), *args) + 8 * (2 * 4 - 1) * matmul
    assert_close(fitted(*args), jax.jit(layers)(*args))


def test_a_plan_has_the_inner_loops_that_it_was_stored_with():
    fitted, args = jaxmem.fit(layers, plan=FIXTURES / "edition-17-chunks.json"), inputs()
    assert lengths(fitted, args) == [7, 4, 4, 4, 7, 4, 4]
    assert_close(fitted(*args), jax.jit(layers)(*args))


def test_a_stored_plan_cannot_unroll_a_long_chunk():
    plan = jaxmem.Plan.load(FIXTURES / "edition-18-chunks.json")
    data = json.loads(plan._details.decisions)
    data["step"]["inner"][0][0]["chunk"] = 14
    assert 14 in lengths(jaxmem.fit(layers, plan=deciding(plan, data)), inputs())


def test_inside_a_shard_map():
    def loss(w, x):
        def own(w, x):
            return lax.scan(lambda h, _: (jnp.tanh(h @ w), None), x, length=64)[0]

        return (jax.shard_map(own, in_specs=(P(), P("data")), out_specs=P("data"))(w, x) ** 2).sum()

    step, args = jax.grad(loss, (0, 1)), (normal(0, WIDTH, WIDTH) / 7, normal(1, 4 * ROWS, WIDTH))
    with jax.set_mesh(jax.make_mesh((4,), ("data",), (AxisType.Auto,))):
        fitted = with_room(step, args, 36)
        assert is_unrolled(fitted, args)
        assert_close(fitted(*args), jax.jit(step)(*args))
