"""A GPU's plan reshapes wide activations around its barriers. Here such plans run on a CPU."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxmem
from jaxmem._fit import problem
from jaxmem._graph.lower import Lowering
from tests.support import assert_close, normal, scanned

LAYOUTS = {  # The input, the hidden activation, and the hidden one's shape at a barrier.
    "batch": (P("d"), P("d"), "256x128"),
    "heads": (P(), P(None, None, "d"), "256x128"),
    "sequence": (P(None, "d"), P(None, "d"), "8x32x4x32"),
}


@pytest.mark.parametrize("mode", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_activation_is_merged_only_where_its_shards_stay_put(layout, mode, monkeypatch):
    as_gpu = lambda *args: dataclasses.replace(Lowering(*args), platform="gpu")  # noqa: E731
    monkeypatch.setattr(problem, "Lowering", as_gpu)
    x_spec, hidden_spec, shape = LAYOUTS[layout]

    def einsum(text, x, w, spec):
        if mode == AxisType.Explicit:
            return jnp.einsum(text, x, w, out_sharding=spec)
        return jax.lax.with_sharding_constraint(jnp.einsum(text, x, w), spec)

    def block(x, w):
        hidden = jnp.sin(einsum("btc,chd->bthd", x, w, hidden_spec))
        return x + einsum("bthd,chd->btc", hidden, w, x_spec) / 8

    step, mesh = jax.grad(scanned(block)), jax.make_mesh((4,), ("d",), (mode,))
    specs = P(None, None, "d") if layout == "heads" else P(), x_spec
    args = normal(0, 6, 16, 4, 32) / 4, normal(1, 8, 32, 16)
    args = jax.device_put(args, tuple(NamedSharding(mesh, spec) for spec in specs))
    with jax.set_mesh(mesh):
        fitted = jaxmem.fit(step, "min")
        assert_close(fitted(*args), jax.jit(step)(*args))
        lowered = fitted.lower(*args)
    assert re.search(f"optimization_barrier.*<{shape}xf32>", lowered.as_text())
    assert not re.search("all-to-all|all-gather", lowered.compile().as_text())
