"""A GPU's plans have fewer barriers. Here a CPU runs such plans, against the plain step."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import pytest

import jaxmem
from jaxmem import policies
from jaxmem._graph.lower import Lowering
from tests.fit.test_stored_plans import FIXTURES, deciding, widening, widening_inputs
from tests.support import assert_close, normal, scanned, temporaries, unrolled


@pytest.fixture(autouse=True)
def joined(monkeypatch):
    graph = Lowering._graph

    def joining(*args, **kwargs):
        found = graph(*args, **kwargs)
        return dataclasses.replace(found, joins_stages=True)

    monkeypatch.setattr(Lowering, "_graph", joining)
    monkeypatch.setattr("jaxmem._graph.launches.priced", lambda body, rates: body)


def block(x, w):
    return x + jnp.sin(x @ w) @ w.T


def barriers(step, *args):
    return step.lower(*args).as_text().count("optimization_barrier")


@pytest.mark.parametrize("model", [unrolled, scanned])
@pytest.mark.parametrize("means", [{"offload": False}, {"recompute": False}])
def test_a_joined_plan_has_the_plain_gradient(model, means):
    weights = normal(0, 9, 8, 64) / 32
    args = list(weights) if model is unrolled else weights, normal(1, 1024, 8)
    step = jax.grad(model(block))
    plain = jax.jit(step)
    fitted = jaxmem.fit(step, jaxmem.fit(step).plan(*args).peak_bytes * 2 // 3, **means)
    assert '"joined":true' in fitted.plan(*args)._details.decisions
    assert_close(fitted(*args), plain(*args))


def test_a_joined_scan_that_offloads_has_barriers_and_the_plain_gradient():
    step, args = jax.grad(scanned(block)), (normal(0, 6, 8, 64) / 32, normal(1, 1024, 8))
    fitted = jaxmem.fit(step, policy=policies.OFFLOAD_DOTS)
    assert fitted.plan(*args).offloaded_bytes > 0 and barriers(fitted, *args) >= 4
    assert_close(fitted(*args), jax.jit(step)(*args))


def test_a_plan_has_the_barriers_that_it_was_stored_with():
    plan, args = jaxmem.Plan.load(FIXTURES / "edition-7.json"), widening_inputs()
    pinned = json.loads(plan._details.decisions)
    del pinned["step"]["joined"]
    fitted, plain = jaxmem.fit(widening, plan=plan), jax.jit(widening)
    assert barriers(fitted, *args) == 33
    assert barriers(jaxmem.fit(widening, plan=deciding(plan, pinned)), *args) > 2 * 33
    assert temporaries(fitted, *args) < temporaries(plain, *args) / 2
    assert_close(fitted(*args), plain(*args))
