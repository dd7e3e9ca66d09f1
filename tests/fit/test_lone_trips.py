"""A scan's range of one iteration that offloads, which runs with no loop."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxmem
from benchmarks.h100 import on_h100
from jaxmem._planner.loops import PairSearch
from jaxmem._planner.plans import Range
from tests import sharded
from tests.fit.test_stored_plans import FIXTURES
from tests.support import assert_close, count_compiled, normal, scanned, stack, temporaries

LAYERS, ROWS, WIDTH, HIDDEN = 6, 1024, 64, 256


def gated(weights, x):  # In `lax` alone, so that every JAX traces the same graph.
    def loss(weights):
        def body(x, w):
            hidden = lax.mul(lax.sin(lax.dot(x, w[0])), lax.dot(x, w[1]))
            return lax.add(x, lax.dot(hidden, w[2])), None

        return lax.reduce_sum(lax.scan(body, x, weights)[0], (0, 1))

    return jax.grad(loss)(weights)


def inputs():
    shapes = (WIDTH, HIDDEN), (WIDTH, HIDDEN), (HIDDEN, WIDTH)
    weights = tuple(normal(at, LAYERS, *shape) / 20 for at, shape in enumerate(shapes))
    return weights, normal(3, ROWS, WIDTH)


def test_the_last_layer_holds_no_stacks_unless_it_was_stored_so():
    args, found = inputs(), {}
    for edition in (19, 20):
        fitted = jaxmem.fit(gated, plan=FIXTURES / f"edition-{edition}-lone.json")
        assert_close(fitted(*args), jax.jit(gated)(*args))
        found[edition] = count_compiled("while", fitted, *args), temporaries(fitted, *args)
    assert (found[19][0], found[20][0]) == (4, 2)
    assert found[20][1] < 0.95 * found[19][1]


@pytest.fixture
def lone_ends(monkeypatch):
    """Each scan's first and last iteration are ranges of their own."""

    def split(self, budget, *, thorough):
        body = self._body.untouched(self.trips)
        return self._plan(Range(1, body), Range(self.trips - 2, body), Range(1, body))

    monkeypatch.setattr(PairSearch, "_best", split)


def layers(reverse):
    def loss(weights, x):
        def body(x, w):
            x = x + 0.3 * jnp.sin(x @ w)
            return x, x[0]

        x, rows = lax.scan(body, x, weights, reverse=reverse)
        return (x**2).mean() + (rows * jnp.arange(len(rows))[:, None]).mean()

    return loss


@pytest.mark.parametrize("reverse", [False, True])
def test_each_microbatch_fetches_its_own_values(lone_ends, reverse):
    def step(weights, batches):
        return lax.map(lambda x: jax.grad(layers(reverse), (0, 1))(weights, x), batches)

    args = stack(5)[0], normal(1, 3, 2048, 32)
    fitted = jaxmem.fit(step, policy=jaxmem.policies.OFFLOAD_DOTS)
    assert count_compiled("while", fitted, *args) == 3
    text = fitted.lower(*args).as_text()  # It fetches ahead, and last for no iteration.
    assert text.count("@jaxmem_fetch_start") == 2 * text.count("@jaxmem_store_start")
    for _ in range(2):
        assert_close(fitted(*args), jax.jit(step)(*args))


@pytest.mark.parametrize("how", ["auto", "explicit", "manual"])
def test_on_several_devices(lone_ends, how):
    mesh, loss = sharded.data_parallel(scanned(), how)
    weights, x = stack(5, 8192)
    with jax.set_mesh(mesh):
        args = jax.device_put((weights, x), (jax.P(), jax.P("d")))
        fitted = jaxmem.fit(jax.grad(loss), policy=jaxmem.policies.OFFLOAD_DOTS)
        assert count_compiled("while", fitted, *args) == 2
        assert_close(fitted(*args), jax.jit(jax.grad(loss))(*args))


@pytest.mark.h100
def test_a_gpu_has_no_loop_there_either(lone_ends):
    fitted = jaxmem.fit(jax.grad(layers(False)), policy=jaxmem.policies.OFFLOAD_DOTS, target="h100")
    assert count_compiled("while", fitted, *on_h100(stack(5, 8192))) == 2
