"""The shape of the schedules that the search finds."""

import functools

import jax
import jax.numpy as jnp
import pytest

from benchmarks.models import GPT, ResNet, gradient
from jaxmem._graph import costs, loops
from jaxmem._graph.lower import Lowering
from jaxmem._planner.graph import Means
from jaxmem._planner.search import Search


def graph_of(step, *args):
    program = loops.build(jax.jit(step).trace(*args).jaxpr)
    lowering = Lowering(costs.CPU, lambda value: True, platform="cpu")
    return lowering.step(program, [False] * len(program.inputs))


def test_a_residual_stream_is_not_rebuilt_from_its_first_layer():
    model = GPT(layers=4)
    args = jax.eval_shape(lambda: (model.init(), model.data()))
    graph = graph_of(gradient(model), *args)
    plan = Search(graph, Means(recompute=True, link=None)).best(2**60, thorough=False)

    def adds_to_the_stream(step):
        node = graph.ops[step.op].source.nodes[-1]
        return node.name == "add" and node.outputs[0].shape[-1:] == (model.width,)

    steps = [step for stage in plan.schedule.stages for step in stage]
    stream = [step for step in steps if adds_to_the_stream(step)]
    assert sum(not step.again for step in stream) >= 2 * model.layers
    assert sum(step.again for step in stream) <= 1


@pytest.mark.parametrize("model", [GPT(layers=2), GPT(layers=2, scanned=True), ResNet()])
def test_the_least_time_is_that_of_a_search_with_no_budget(model):
    args = jax.eval_shape(lambda: (model.init(), model.data()))
    search = Search(graph_of(gradient(model), *args), Means(recompute=True, link=None))
    fastest = search.best(2**60, thorough=False)
    assert search.least_seconds() == pytest.approx(fastest.seconds, rel=0.01)


def test_a_loop_over_large_operands_takes_the_time_of_its_iterations():
    def seconds(unroll):
        def loss(xs):
            if unroll:
                return functools.reduce(lambda h, x: jnp.sin(h * x), list(xs), xs[0]).sum()
            return jax.lax.scan(lambda h, x: (jnp.sin(h * x), None), xs[0], xs)[0].sum()

        graph = graph_of(jax.grad(loss), jax.ShapeDtypeStruct((8, 2**20), jnp.float32))
        return Search(graph, Means(recompute=False, link=None)).untouched().seconds

    assert seconds(unroll=False) < 2 * seconds(unroll=True)


def test_a_folded_scatter_is_recomputed_with_the_maximum_that_it_is_compared_with():
    def largest_slope(x):
        return jax.grad(lambda x: jnp.sin(x[jnp.array([1, 1])]).sum() + jnp.sin(x).sum())(x).max()

    graph = graph_of(jax.grad(largest_slope), jax.ShapeDtypeStruct((64, 64), jnp.float32))
    names = [op.source.nodes[-1].name for op in graph.ops]
    tied = [(names[at], names[other]) for at, op in enumerate(graph.ops) for other in op.brings]
    assert tied == [("scatter-add", "reduce_max")]
