"""Weights that are stored as in PyTorch, and used as `x @ w.T`."""

import jax
import pytest

import jaxmem
from benchmarks.measure import matmul_flops
from jaxmem import policies
from tests.support import assert_close, normal, scanned, temporaries, unrolled, unstacked


@pytest.mark.parametrize("model", [unrolled, scanned])
def test_a_transposed_weight_takes_no_more_memory(model):
    def lowest(view):
        step = jax.grad(model(lambda x, w: x + jax.nn.relu(x @ view(w[0])) @ view(w[1])))
        weights = tuple(
            jax.vmap(view)(normal(seed, 4, *shape) / 16)
            for seed, shape in enumerate([(128, 512), (512, 128)])
        )
        layers = weights if model is scanned else list(zip(*weights, strict=True))
        fitted, args = jaxmem.fit(step, "min", offload=False), (layers, normal(2, 8, 16, 128))
        assert_close(fitted(*args), jax.jit(step)(*args))
        return temporaries(fitted, *args)

    assert lowest(lambda w: w.T) <= 1.02 * lowest(lambda w: w)


def test_a_rule_for_dots_selects_one_that_is_transposed_there_and_back():
    step, args = jax.value_and_grad(unrolled(lambda x, w: jax.lax.sin((x @ w).T.T))), unstacked(3)
    kept, dropped = (
        matmul_flops(jaxmem.fit(step, policy=rule), *args)
        for rule in (policies.KEEP_DOTS | policies.RECOMPUTE_ALL, policies.RECOMPUTE_ALL)
    )
    assert kept == matmul_flops(jax.jit(step), *args) < dropped
