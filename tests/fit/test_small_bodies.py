"""Scans of small ops, whose time goes into starting kernels."""

import re

import jax
import jax.numpy as jnp
import pytest

import jaxmem
from benchmarks.measure import hand_jit, matmul_flops
from benchmarks.models import GRU, gradient, unwrapped
from jaxmem import policies
from jaxmem._rewrite.stages import Stages
from tests.support import assert_close, normal, peak


def recurrent(wrap=unwrapped, **options):
    def loss(weights, inputs):
        def cell(h, u):
            h = jnp.tanh(jnp.sin(h @ weights[0] + u) @ weights[1])
            return h, h[0, 0]

        h, outputs = jax.lax.scan(wrap(cell), jnp.ones((16, 16)), inputs, **options)
        return (h**2).sum() + (outputs**2).sum()

    return jax.value_and_grad(loss, (0, 1))


def inputs(length):
    return [normal(at, 16, 16) / 5 for at in range(2)], normal(2, length, 16)


def scans(jaxpr):
    for eqn in jaxpr.eqns:
        if eqn.primitive.name == "scan":
            yield eqn.params
            yield from scans(eqn.params["jaxpr"])


def barriers_in_loops(fitted, args):
    bodies = (params["jaxpr"] for params in scans(fitted.trace(*args).jaxpr))
    return sum(eqn.primitive.name == "jaxmem_barrier" for body in bodies for eqn in body.eqns)


def test_a_cell_has_no_barriers_where_there_is_room_and_has_them_at_min():
    step, args = recurrent(), inputs(120)
    budget = peak(hand_jit(recurrent(jax.checkpoint)), *args)
    roomy, leanest = (jaxmem.fit(step, b, offload=False) for b in (budget, "min"))
    assert peak(leanest, *args) < peak(roomy, *args) <= budget
    assert barriers_in_loops(roomy, args) == 0 < barriers_in_loops(leanest, args)
    assert_close(roomy(*args), jax.jit(step)(*args))


@pytest.mark.parametrize(
    ("length", "unroll", "reverse"), [(120, 4, False), (127, 3, True), (12, True, False)]
)
def test_a_cell_is_unrolled_as_it_was_written(length, unroll, reverse):
    step, args = recurrent(unroll=unroll, reverse=reverse), inputs(length)
    options = {"policy": policies.RECOMPUTE_ALL} if unroll is True else {"budget": 130 * 1024}
    fitted = jaxmem.fit(step, offload=False, **options)
    loops = list(scans(fitted.trace(*args).jaxpr))
    assert max(params["unroll"] for params in loops) == (length if unroll is True else unroll)
    assert all(params["length"] % params["unroll"] == 0 for params in loops)
    assert_close(fitted(*args), jax.jit(step)(*args))


def test_a_body_gets_its_barriers_back_if_it_is_over_the_budget_without(monkeypatch):
    """Here such a body takes a large array, which no lower target makes up for."""

    def wasteful(self, values):
        arrays = take(self, values)
        if self.plan.is_loose:
            waste = jnp.sort(jnp.tile(arrays[0].ravel(), 1024))[0]
            arrays[0] += 0 * waste
        return arrays

    take = Stages.take
    monkeypatch.setattr(Stages, "take", wasteful)
    step, args = recurrent(), inputs(120)
    budget = peak(jax.jit(step), *args) // 2
    fitted = jaxmem.fit(step, budget, offload=False)
    assert 0.8 * budget < peak(fitted, *args) <= budget  # And not just the leanest plan.
    assert barriers_in_loops(fitted, args) > 0


@pytest.mark.parametrize(
    "options",
    [
        {"wrap": lambda cell: jaxmem.checkpoint(cell, policies.OFFLOAD_DOTS)},
        {"policy": policies.OFFLOAD_DOTS},
    ],
    ids=["checkpoint", "fit"],
)
def test_a_cell_that_copies_keeps_its_barriers(options):
    step, args = recurrent(options.get("wrap", unwrapped)), inputs(12)
    fitted = jaxmem.fit(step, policy=options.get("policy", policies.keep(ops="inputs")))
    assert barriers_in_loops(fitted, args) > 0
    assert_close(fitted(*args), jax.jit(recurrent())(*args))


def test_a_cpu_offloads_a_long_scans_small_values_and_fetches_none_ahead():
    model = GRU()
    args = jax.eval_shape(lambda: (model.init(), model.data()))
    budget = peak(hand_jit(gradient(model, jax.checkpoint)), *args)
    fitted = jaxmem.fit(gradient(model), budget)
    assert matmul_flops(fitted, *args) == matmul_flops(jax.jit(gradient(model)), *args)
    calls = re.findall(r"@jaxmem_(store|fetch)_start", fitted.lower(*args).as_text())
    assert calls.count("store") == calls.count("fetch") > 0
