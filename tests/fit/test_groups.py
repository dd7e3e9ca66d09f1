"""On a CPU, a plan regroups the gradient of a grouped kernel. The plain step is the reference."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxmem
from benchmarks.measure import matmul_flops
from jaxmem import policies
from tests.sharded import data_parallel
from tests.support import assert_close, normal, scanned, temporaries, unrolled


def is_regrouped(fitted, *args):
    counts = re.findall(r"batch_group_count = (\d+)", fitted.lower(*args).as_text())
    return set(counts) == {"1"}


def kept(step):
    return jaxmem.fit(step, policy=policies.keep())


def convolve(x, w):
    groups = x.shape[1] // w.shape[1]
    y = jax.lax.conv_general_dilated(x, w, (1, 1), "SAME", feature_group_count=groups)
    return jax.lax.sin(y)


@pytest.mark.parametrize("seed", range(9))
def test_any_geometry(seed):
    rng = np.random.default_rng(seed)
    axes = "DHW"[seed % 3 :]
    groups, inputs, outputs = [(3, 2, 4), (4, 1, 2), (65, 1, 1)][seed // 3]
    layout = tuple("".join(rng.permutation([*n, *axes])) for n in ("NC", "OI", "NC"))
    sides = (
        {"N": 5, "C": groups * inputs, "D": 5, "H": 8, "W": 7},
        {"O": groups * outputs, "I": inputs, "D": 2, "H": 3, "W": 1},
    )
    x, w = (normal(seed, *map(sides[at].get, layout[at])) for at in range(2))
    geometry = rng.integers(1, 3, (3, len(axes))).tolist()
    padding = rng.integers(-1, 3, size=(len(axes), 2)).tolist()

    @jax.grad
    def step(w, x):
        y = jax.lax.conv_general_dilated(x, w, geometry[0], padding, *geometry[1:], layout, groups)
        return jax.lax.sin(y / 8).sum()

    fitted, plain = kept(step), jax.jit(step)
    assert is_regrouped(fitted, w, x)
    assert_close(fitted(w, x), plain(w, x))
    assert matmul_flops(fitted, w, x) == matmul_flops(plain, w, x)


@pytest.mark.slow
@pytest.mark.parametrize("form", [unrolled, scanned])
def test_wide_depthwise_layers_need_no_array_of_all_pairs_of_channels(form):
    weights, x = normal(0, 6, 256, 1, 5, 5) / 5, normal(1, 2, 256, 6, 6)
    step, args = jax.grad(form(convolve)), (list(weights) if form is unrolled else weights, x)
    fitted, pairs = jaxmem.fit(step, "min", offload=False), 256 * weights[0].nbytes
    assert 5 * temporaries(fitted, *args) < pairs < temporaries(jax.jit(step), *args)
    assert_close(fitted(*args), jax.jit(step)(*args))


@pytest.mark.parametrize(
    ("kernel", "dtype", "expected"),
    [((8, 4), jnp.bfloat16, True), ((8, 4), jnp.float64, False), ((8, 1), jnp.float32, False)],
    ids=["half", "double", "few channels"],
)
def test_only_what_gains_is_regrouped(kernel, dtype, expected):
    with jax.enable_x64(dtype == jnp.float64):
        args = normal(0, *kernel, 3, 3, dtype=dtype) / 6, normal(1, 2, 8, 6, 6, dtype=dtype)
        step = jax.grad(lambda w, x: convolve(x, w).sum())
        fitted = kept(step)
        assert is_regrouped(fitted, *args) == expected
        assert_close(fitted(*args), jax.jit(step)(*args), 2e-2 if expected else 2e-4)


def test_an_ensemble_under_vmap():
    args = normal(0, 3, 4, 4, 3, 3) / 6, normal(1, 3, 2, 4, 6, 6)
    step = jax.grad(lambda w, x: jax.vmap(convolve)(x, w).sum())
    fitted = kept(step)
    assert is_regrouped(fitted, *args)
    assert_close(fitted(*args), jax.jit(step)(*args))


@pytest.mark.parametrize("spec", [P("d"), P()], ids=["sharded", "replicated"])
@pytest.mark.parametrize("how", ["auto", "explicit", "manual"])
def test_only_whole_images_are_regrouped(how, spec):
    mesh, loss = data_parallel(scanned(convolve), how)
    with jax.set_mesh(mesh):
        x = jax.device_put(normal(1, 16, 4, 6, 6), NamedSharding(mesh, spec))
        step, args = jax.grad(loss), (normal(0, 3, 4, 2, 3, 3) / 4, x)
        fitted = kept(step)
        assert is_regrouped(fitted, *args) == (how == "manual" or spec == P())
        assert_close(fitted(*args), jax.jit(step)(*args))
