"""Activations that are reshaped to matrices: at a GPU's barriers, and in a CPU's matmuls.

Both kinds of plan run on a CPU here.
"""

import re

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxmem
from tests.support import assert_close, normal, scanned, temporaries

LAYOUTS = {  # The input, the hidden activation, and the hidden one's shape at a barrier.
    "batch": (P("d"), P("d"), "256x128"),
    "heads": (P(), P(None, None, "d"), "256x128"),
    "sequence": (P(None, "d"), P(None, "d"), "8x32x4x32"),
}


@pytest.mark.parametrize("mode", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_activation_is_merged_only_where_its_shards_stay_put(layout, mode, gpu_rules):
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
    is_flat = "(tensor<256x128xf32>, tensor<256x16xf32>)" in lowered.as_text()
    assert is_flat == (layout != "sequence")
    assert not re.search("all-to-all|all-gather", lowered.compile().as_text())


@pytest.mark.parametrize("spec", [None, P("d")])
def test_a_weights_gradient_makes_no_copy_of_a_wide_cotangent(spec):
    def step(w, x, g):
        return jax.vjp(lambda w, x: jnp.sin(x) @ w, w, x)[1](jnp.sin(g))

    args = normal(0, 8, 256), normal(1, 4, 64, 8), normal(2, 4, 64, 256)
    wide = args[2].nbytes // (4 if spec else 1)
    if spec:
        mesh = jax.make_mesh((4,), ("d",), (AxisType.Explicit,))
        args = jax.device_put(args, tuple(NamedSharding(mesh, s) for s in (P(), spec, spec)))
    fitted = jaxmem.fit(step, policy=jaxmem.policies.keep())
    assert temporaries(fitted, *args) < 1.5 * wide < temporaries(jax.jit(step), *args)
    assert_close(fitted(*args), jax.jit(step)(*args))
