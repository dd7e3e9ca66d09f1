"""A CPU runs plans that were made by a GPU's rules, against the plain step."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxmem
from jaxmem import policies
from jaxmem._graph import loops, rows
from tests.fit.test_sections import barriers
from tests.fit.test_stored_plans import FIXTURES
from tests.support import assert_close, normal, scanned, unrolled

pytestmark = pytest.mark.usefixtures("large_gpu_rules")


def block(x, w):  # In `lax` alone, so that every JAX traces the same graph.
    sums = lax.reduce_sum(lax.exp(x), (1,))
    y = lax.exp(lax.sub(x, lax.broadcast_in_dim(lax.log(sums), x.shape, (0,))))
    hidden = lax.mul(lax.sin(lax.dot(y, w[0])), lax.dot(y, w[1]))
    return lax.add(x, lax.dot(hidden, w[2]))


def gated(weights, x):
    def loss(weights, x):
        for w in weights:
            x = block(x, w)
        return lax.reduce_sum(x, (0, 1))

    return jax.grad(loss)(weights, x)


def inputs(layers=4):
    shapes = (16, 64), (16, 64), (64, 16)
    weights = [tuple(normal(3 * at + i, *s) for i, s in enumerate(shapes)) for at in range(layers)]
    return weights, normal(0, 1024, 16)


@pytest.mark.parametrize(
    ("function", "found"),
    [
        (lambda x: x - x.sum(-1, keepdims=True), {"reduce_sum"}),
        (lambda x: x * lax.rsqrt(x.max(-1))[:, None], {"reduce_max", "rsqrt"}),
        (lambda x: x - x.sum(0), set()),
        (lambda x: jnp.sin(x.sum(-1)), set()),
        (lambda x: x.sum(-1)[:, None] * jnp.ones(3), set()),
        (lambda x: x * x.argmax(-1)[:, None], set()),
    ],
    ids=["centred", "derived", "columns", "not spread", "other rows", "a choice"],
)
def test_which_values_are_statistics_of_rows(function, found):
    program = loops.build(jax.jit(function).trace(jnp.ones((4, 8))).jaxpr)
    statistics = rows.statistics(program.nodes)
    assert {value.node.name for value in statistics} - {"broadcast_in_dim"} == found
    assert set(statistics.values()) <= {4 * 8 * 4}


@pytest.mark.parametrize("model", [unrolled, scanned])
def test_kept_matmuls_of_one_operand_give_the_plain_gradient(model):
    weights, x = inputs()
    stacked = jax.tree.map(lambda *w: jnp.stack(w), *weights)
    step, args = jax.grad(model(block)), (weights if model is unrolled else stacked, x)
    assert_close(jaxmem.fit(step, policy=policies.KEEP_DOTS)(*args), jax.jit(step)(*args))


@pytest.mark.parametrize(
    ("name", "pins", "sums"), [("edition-7-gated", 10, 7), ("edition-8", 12, 10)]
)
def test_a_plan_has_the_barriers_and_the_reruns_that_it_was_stored_with(name, pins, sums):
    plan, args = jaxmem.Plan.load(FIXTURES / f"{name}.json"), inputs()
    fitted = jaxmem.fit(gated, plan=plan)
    assert barriers(fitted, *args) == pins
    assert fitted.lower(*args).as_text().count("stablehlo.reduce(") == sums
    assert_close(fitted(*args), jax.jit(gated)(*args))


def test_the_leanest_plan_opens_as_the_same_program(tmp_path):
    args = inputs()
    fitted = jaxmem.fit(gated, "min", offload=False)
    fitted.plan(*args).save(tmp_path / "plan.json")
    again = jaxmem.fit(gated, plan=jaxmem.Plan.load(tmp_path / "plan.json"))
    assert again.lower(*args).as_text() == fitted.lower(*args).as_text()
    assert_close(again(*args), jax.jit(gated)(*args))
