"""On a CPU, a plan reorders the axes of a loop's convolutions. The plain step is the reference."""

import re

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxmem
from jaxmem import policies
from tests.fit.test_small_bodies import scans
from tests.sharded import data_parallel
from tests.support import assert_close, normal, scanned


def orders(step, *args):
    """Those of the compiled convolutions, without their spatial axes' numbers."""
    found = re.findall(r"dim_labels=([\w>-]+)", step.lower(*args).compile().as_text())
    return {re.sub(r"\d+", ".", order) for order in found}


FAST = {"b.f_.io->b.f"}


def convolve(x, w):
    return jax.lax.sin(jax.lax.conv(x, w, (1, 1), "SAME"))


@pytest.mark.parametrize("seed", range(6))
def test_any_order_of_axes(seed):
    rng = np.random.default_rng(seed)
    axes, groups = "DHW"[seed % 3 :], 1 + seed // 4
    image, kernel, result = ("".join(rng.permutation([*n, *axes])) for n in ("NC", "OI", "NC"))
    sides = (
        {"N": 4, "C": 8, "D": 5, "H": 6, "W": 7},
        {"O": 12, "I": 8 // groups, "D": 2, "H": 3, "W": 1},
    )
    x, w = (
        normal(seed, 2, *map(side.get, order))
        for side, order in zip(sides, (image, kernel), strict=True)
    )
    strides, dilations = rng.integers(1, 3, (2, len(axes))).tolist()
    padding = rng.integers(3, size=(len(axes), 2)).tolist()

    def body(both):
        layout = image, kernel, result
        y = jax.lax.conv_general_dilated(*both, strides, padding, None, dilations, layout, groups)
        return jax.lax.sin(y / 8).sum()

    step = jax.value_and_grad(lambda both: jax.lax.map(body, both).sum())
    fitted, plain = jaxmem.fit(step, policy=policies.keep()), jax.jit(step)
    assert_close(fitted((x, w)), plain((x, w)))
    lowered = re.findall(r"dim_numbers = (.*?), window", fitted.lower((x, w)).as_text())
    assert [re.sub(r"[\W\d]", "", order) for order in lowered] == ["bfxiobf"] * 3


def test_the_first_run_of_a_nested_loop_is_reordered_too():
    step, args = (
        jax.grad(scanned(convolve)),
        (normal(0, 25, 4, 4, 3, 3) / 6, normal(1, 4, 4, 16, 16)),
    )
    fitted = jaxmem.fit(step, "min", offload=False)
    assert max(params["length"] for params in scans(fitted.trace(*args).jaxpr)) < 25
    assert_close(fitted(*args), jax.jit(step)(*args))
    assert orders(fitted, *args) == FAST != orders(jax.jit(step), *args)


def test_a_stencil_is_left_as_it_is():
    step, args = jax.grad(scanned(convolve)), (normal(0, 4, 1, 1, 3, 3) / 3, normal(1, 2, 1, 8, 8))
    assert FAST.isdisjoint(orders(jaxmem.fit(step, policy=policies.keep()), *args))


@pytest.mark.parametrize("how", ["auto", "explicit", "manual"])
def test_sharded_images(how):
    mesh, loss = data_parallel(scanned(convolve), how)
    with jax.set_mesh(mesh):
        x = jax.device_put(normal(1, 16, 4, 6, 6), NamedSharding(mesh, P("d")))
        step, args = jax.grad(loss), (normal(0, 3, 4, 4, 3, 3) / 6, x)
        fitted = jaxmem.fit(step, policy=policies.keep())
        assert_close(fitted(*args), jax.jit(step)(*args))
        assert orders(fitted, *args) == FAST
