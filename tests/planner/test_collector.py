"""The search pauses Python's garbage collector, and leaves it as it was."""

import contextlib
import gc

import jax
import jax.numpy as jnp
import pytest

import jaxmem
from jaxmem._planner.descent import Descent


@pytest.mark.parametrize("was_enabled", [True, False])
@pytest.mark.parametrize("is_interrupted", [False, True])
def test_the_collector_is_left_as_it_was(monkeypatch, was_enabled, is_interrupted):
    during = []

    def improve(self):
        during.append(gc.isenabled())
        if is_interrupted:
            raise KeyboardInterrupt

    def loss(weights, x):
        return jax.lax.scan(lambda x, w: (jnp.sin(x @ w), None), x, weights)[0].sum()

    monkeypatch.setattr(Descent, "improve", improve)
    step = jaxmem.fit(jax.grad(loss), "min", offload=False)
    (gc.enable if was_enabled else gc.disable)()
    try:
        with pytest.raises(KeyboardInterrupt) if is_interrupted else contextlib.nullcontext():
            step.plan(jnp.ones((8, 8, 8)), jnp.ones((1024, 8)))
        assert gc.isenabled() == was_enabled
    finally:
        gc.enable()
    assert set(during) == {False}
