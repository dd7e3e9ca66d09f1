"""The shape of the schedules that the search finds."""

import jax

from benchmarks.models import GPT, gradient
from jaxmem._graph import costs, loops
from jaxmem._graph.lower import Lowering
from jaxmem._planner.graph import Means
from jaxmem._planner.search import Search


def test_a_residual_stream_is_not_rebuilt_from_its_first_layer():
    model = GPT(layers=4)
    args = jax.eval_shape(lambda: (model.init(), model.data()))
    program = loops.build(jax.jit(gradient(model)).trace(*args).jaxpr)
    lowering = Lowering(costs.CPU, lambda value: True, platform="cpu")
    graph = lowering.step(program, [False] * len(program.inputs))
    plan = Search(graph, Means(recompute=True, link=None)).best(2**60, thorough=False)

    def adds_to_the_stream(step):
        node = graph.ops[step.op].source.nodes[-1]
        return node.name == "add" and node.outputs[0].shape[-1:] == (model.width,)

    steps = [step for stage in plan.schedule.stages for step in stage]
    stream = [step for step in steps if adds_to_the_stream(step)]
    assert sum(not step.again for step in stream) >= 2 * model.layers
    assert sum(step.again for step in stream) <= 1
