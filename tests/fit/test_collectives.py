"""What a plan does to the collectives that XLA adds to a sharded step."""

import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax

import jaxmem
from benchmarks import hlo
from benchmarks.h100 import h100s
from benchmarks.measure import hand_jit, matmul_flops
from benchmarks.sharded import LAYOUTS, Stack
from tests.fit.test_stored_plans import FIXTURES
from tests.support import assert_close, normal, peak, slow_but, temporaries


def on_cpus(layout, is_scanned):
    return Stack(layout, np.array(jax.devices()[:4]), is_scanned, layers=3, width=64, length=64)


def on_cards(layout, is_scanned):
    return Stack(
        layout, h100s(4), is_scanned, 4 if is_scanned else 2, 2048, 64, 16, 512, jnp.bfloat16
    )


def placed(*spec):
    return jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:4], ("all",)), P(*spec))


def gathering(weights, x):  # In `lax` alone, so that every JAX traces the same graph.
    def loss(weights, x):
        for first, second, third, down in weights:
            whole = lax.with_sharding_constraint(lax.sin(x), placed())
            wide = lax.mul(lax.dot(whole, first), lax.dot(whole, second))
            wide = lax.add(wide, lax.dot(whole, third))
            x = lax.with_sharding_constraint(lax.add(x, lax.dot(wide, down)), placed("all"))
        return lax.reduce_sum(lax.sin(x), (0, 1))

    return jax.grad(loss)(weights, x)


def gathering_inputs():
    def block(at):
        ups = [jax.device_put(normal(at + i, 32, 128) / 9, placed(None, "all")) for i in range(3)]
        return *ups, jax.device_put(normal(at + 3, 128, 32) / 30, placed("all"))

    return [block(4 * at) for at in range(4)], jax.device_put(normal(99, 1024, 32), placed("all"))


def test_a_rerun_is_gathered_once_for_all_its_readers():
    model = on_cpus("sequence", is_scanned=True)
    args, theirs = model.shapes(), hand_jit(model.gradient(jax.checkpoint))
    fitted = jaxmem.fit(model.gradient(), "min", offload=False)
    ours, theirs = (hlo.traffic(step, *args).by_kind["all-gather"] for step in (fitted, theirs))
    assert ours < 1.75 * theirs  # Its gradients' matmuls still gather their cotangent apart.


@pytest.mark.parametrize(("edition", "constraints"), [(20, 48), (21, 18)])
def test_a_plan_has_the_gathers_that_it_was_stored_with(edition, constraints):
    plan, args = jaxmem.Plan.load(FIXTURES / f"edition-{edition}-gathers.json"), gathering_inputs()
    fitted = jaxmem.fit(gathering, plan=plan)
    assert matmul_flops(fitted, *args) == 4 * plan._details.flops[1]
    assert fitted.lower(*args).as_text().count("sdy.sharding_constraint") == constraints
    assert_close(fitted(*args), jax.jit(gathering)(*args))


@pytest.mark.slow
@pytest.mark.parametrize("edition", [19, 20])
def test_a_near_miss_is_tried_by_each_edition_that_the_last_release_tried(edition, lucky_heap):
    lucky_heap(edition, 2**20)
    fit, args = functools.partial(jaxmem.fit, gathering, offload=False), gathering_inputs()
    budget = fit("min").plan(*args).peak_bytes - 1
    assert json.loads(fit(budget).plan(*args)._details.decisions)["program"] == edition


def test_the_matmuls_that_need_no_all_reduce_are_rerun_first():
    def step(weights, x):
        def loss(weights, x):
            for summed, whole in weights:
                part = lax.with_sharding_constraint(x, placed(None, "all"))
                x = jnp.sin(lax.with_sharding_constraint(part @ summed, placed()))
                x = jnp.sin(lax.with_sharding_constraint(x @ whole, placed()))
            return (x**2).mean()

        return jax.grad(loss)(weights, x)

    weights = [(normal(at, 32, 32) / 6, normal(at + 9, 32, 32) / 6) for at in range(8)]
    weights = jax.device_put(weights, [(placed("all"), placed())] * 8)
    args, plain = (weights, jax.device_put(normal(99, 2048, 32), placed())), jax.jit(step)
    # There is room for the results of two thirds of the matmuls.
    budget = peak(plain, *args) - temporaries(plain, *args) + 14 * args[1].nbytes
    fitted = jaxmem.fit(step, budget, offload=False)
    assert matmul_flops(fitted, *args) > matmul_flops(plain, *args)
    ours, theirs = (hlo.traffic(each, *args).by_kind["all-reduce"] for each in (fitted, plain))
    assert ours == theirs


@pytest.mark.slow
def test_gradients_that_are_constrained_as_they_lie_are_not_estimated_twice():
    model = Stack("data", np.array(jax.devices()[:4]), True, layers=16, batch=4, length=32)
    args = model.shapes()
    fitted = jaxmem.fit(model.gradient(), "min", offload=False)
    estimate = fitted.plan(*args)._details.estimated_temporaries
    assert estimate < 1.5 * temporaries(fitted, *args)


@pytest.mark.parametrize(
    ("layout", "is_scanned"),
    slow_but(
        [("sequence", False), ("data", True)],
        [*((name, False) for name in LAYOUTS), ("data", True), ("sequence", True)],
    ),
)
def test_sums_that_pass_fewer_barriers_give_the_plain_gradient(layout, is_scanned, large_gpu_rules):
    model = on_cpus(layout, is_scanned)
    args, plain = model.arrays(), jax.jit(model.gradient())
    budget = peak(plain, *args) - temporaries(plain, *args) // 4
    assert_close(jaxmem.fit(model.gradient(), budget)(*args), plain(*args))


@pytest.mark.h100
@pytest.mark.parametrize("layout", ["tensor", "sequence"])
def test_at_a_checkpoints_peak_the_cards_exchange_no_more_than_under_it(layout):
    model = on_cards(layout, is_scanned=True)
    args, theirs = model.shapes(), hand_jit(model.gradient(jax.checkpoint), on_cpu=False)
    fitted = jaxmem.fit(model.gradient(), peak(theirs, *args), offload=False)
    ours, theirs = (hlo.traffic(step, *args).by_kind for step in (fitted, theirs))
    assert ours["all-reduce"] <= theirs["all-reduce"]
    assert 0 < ours.total() <= theirs.total()


@pytest.mark.h100
def test_with_all_the_barriers_the_gradients_of_one_operand_share_an_all_reduce():
    model = on_cards("tensor", is_scanned=False)
    args = model.shapes()
    fitted = jaxmem.fit(model.gradient(), "min", recompute=False)
    ours, theirs = (
        hlo.traffic(step, *args).by_kind for step in (fitted, jax.jit(model.gradient()))
    )
    assert ours["all-reduce"] == theirs["all-reduce"] > 0


@pytest.mark.h100
def test_a_weights_gradient_is_summed_across_cards_while_a_matmul_runs():
    model = Stack("data", h100s(8), False, 4, 2048, 64, 64, 512, jnp.bfloat16)
    args = model.shapes()
    budget = peak(hand_jit(model.gradient(jax.checkpoint), on_cpu=False), *args)
    traffic = hlo.traffic(jaxmem.fit(model.gradient(), budget, offload=False), *args)
    assert traffic.exposed < traffic.by_kind["all-reduce"] / 5
