"""Whatever the graph, the results are the plain step's and the budget is kept."""

import dataclasses
import itertools

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmem
from jaxmem._fit.call import Call
from jaxmem._fit.problem import Problem
from jaxmem._fit.step import Step
from jaxmem._graph import costs
from jaxmem._planner import editions, schedule
from jaxmem._planner.graph import Means
from jaxmem._planner.search import Search
from jaxmem._transfer import selfcheck
from jaxmem._transfer.routes import DevicePutRoute, EngineRoute
from tests.support import assert_close, normal, peak

OPS = [
    lambda a, b, w: jnp.tanh(a @ w),
    lambda a, b, w: jnp.sin(a) * b,
    lambda a, b, w: a + jax.nn.gelu(b @ w.T),
    lambda a, b, w: jax.nn.softmax(a @ b.T / 4) @ a,
    lambda a, b, w: a - a.max(-1, keepdims=True) * jnp.cos(b),
    lambda a, b, w: jnp.concatenate([a[:, :5], jnp.maximum(b, a / 2)[:, 5:]], axis=1),
    lambda a, b, w: jax.checkpoint(lambda a: jnp.sin(a @ w))(a) + b,
    lambda a, b, w: jax.lax.scan(lambda h, v: (jnp.sin(h @ w + v) + b, None), a, w[:7])[0],
    lambda a, b, w: jax.lax.scan(lambda h, r: (jnp.tanh(h @ w + r),) * 2, b[0], a, reverse=True)[1],
    lambda a, b, w: jax.lax.cond(w[0, 0] > 0, *OPS[2:4], a, b, w),
    lambda a, b, w: jax.checkpoint(lambda a: jax.lax.cond(w[0, 1] > 0, OPS[0], OPS[7], a, b, w))(a),
]


def random_step(seed):
    """Each op reads any two earlier results, so there are skip connections of every length."""
    rng = np.random.default_rng(seed)
    wiring = [(rng.integers(len(OPS)), rng.integers(at + 1)) for at in range(rng.integers(3, 7))]

    def loss(weights, x):
        results = [x]
        for (op, other), w in zip(wiring, weights, strict=True):
            results.append(OPS[op](results[-1], results[other], w))
        return (results[-1] ** 2).mean(), results[len(results) // 2]

    weights = [normal(seed + at, 16, 16) / 4 for at in range(len(wiring))]
    return jax.value_and_grad(loss, (0, 1), has_aux=True), (weights, normal(seed, 64, 16))


def seeded(examples):
    return hypothesis.settings(
        max_examples=examples,
        derandomize=True,
        deadline=None,
        database=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )


@pytest.mark.slow
@seeded(5)
@hypothesis.given(st.integers(0, 10**6), st.sampled_from([0.9, 0.7, 0.5]), st.booleans())
def test_results_are_equal_and_the_budget_is_kept(seed, share, offload):
    step, args = random_step(seed)
    plain = jax.jit(step)
    budget = int(share * peak(plain, *args))
    fitted = jaxmem.fit(step, budget, offload=offload)
    try:
        fitted.plan(*args)
    except jaxmem.BudgetError as error:
        assert error.lowest_bytes > budget
        budget = error.lowest_bytes
        fitted = jaxmem.fit(step, budget, offload=offload)
    assert peak(fitted, *args) <= budget
    assert_close(fitted(*args), plain(*args))


def problem_of(fun, args):
    step = Step.of(fun, {})
    problem = Problem(step, Call.raw(step, args, {}), None)
    problem.assume({})
    return problem, problem.graph(costs.CPU, (), editions.LATEST, editions.LATEST)


@seeded(4)
@hypothesis.given(st.integers(0, 10**6))
def test_choices_that_share_a_timeline_have_the_same_schedule(seed):
    graph, rng = problem_of(*random_step(seed))[1], np.random.default_rng(seed)
    for part in (graph, *(body for pair in graph.pairs for body in pair.bodies)):
        search = Search(part, Means(True, None))
        inner = tuple(loop.untouched() for loop in search.loops)
        choice = np.zeros(len(part.ops), bool)
        for at in rng.choice([at for at, op in enumerate(part.ops) if op.repeatable], 60):
            choice[at] ^= True
            shared = search.timeline(choice, inner).schedule
            own = schedule.build(shared.graph, set(np.flatnonzero(choice).tolist()))
            assert shared.stages == own.stages


@seeded(8)
@hypothesis.given(st.integers(0, 10**6), st.sampled_from([EngineRoute, DevicePutRoute]))
def test_any_decisions_give_the_plain_results_by_either_route(seed, route):
    """The search picks few of the possible plans. These are picked at random."""
    fun, args = random_step(seed)
    (problem, graph), rng = problem_of(fun, args), np.random.default_rng(seed)
    link = dataclasses.replace(costs.CPU.link, prefetch_in_loops=route is EngineRoute)
    search = Search(graph, Means(True, link, loosens=True))
    choice = np.array([op.repeatable and rng.random() < 0.5 for op in graph.ops])
    inner = tuple(rng.choice(loop.levels) for loop in search.loops)
    places = np.unique(rng.integers(sum(not op.phase for op in graph.ops), size=4)).tolist()
    budget = int(rng.random() * search.untouched().peak)
    plan = search.evaluate(choice, inner, budget, 1, tuple(itertools.pairwise(places)))
    assert selfcheck.engine_works(jax.devices()[0])
    assert_close(
        problem.compile(plan, route(), editions.LATEST).compiled(*args), jax.jit(fun)(*args)
    )
