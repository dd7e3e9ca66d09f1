"""On a GPU, the gradient of one element of each row is elementwise. A CPU runs such plans here."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxmem
from jaxmem import policies
from tests.support import assert_close, normal, scanned

pytestmark = pytest.mark.usefixtures("gpu_rules")
N = 6
UP, LAX = jnp.arange, jax.lax
ONE_OF_EACH_ROW = {  # Of an array with three axes of N, by an index with two.
    "last axis": lambda x, i: jnp.take_along_axis(x, i[..., None], 2),
    "middle axis": lambda x, i: jnp.take_along_axis(x, i[:, None], 1),
    "clipped": lambda x, i: jnp.take_along_axis(x, i[None], 0, mode="clip"),
    "a batch of one": lambda x, i: jnp.take_along_axis(x[:1], i[:1, :, None], 2),
    "narrow labels": lambda x, i: jnp.take_along_axis(x, i[..., None].astype("uint8"), 2),
    "mapped": jax.vmap(jax.vmap(lambda row, i: row[i])),
    "counted": lambda x, i: x.reshape(-1, N)[UP(N * N), i.ravel()],
    "counted twice": lambda x, i: x[UP(N)[:, None], UP(N), i],
    "counted last": lambda x, i: x[i, UP(N)[:, None], UP(N)],
    "optax": lambda x, i: optax.softmax_cross_entropy_with_integer_labels(x, i % N),
}
OTHERS = {
    "two of each row": lambda x, i: jnp.take_along_axis(x, jnp.stack([i, i], 2), 2),
    "whole rows": lambda x, i: x[UP(N), i[0]],
    "some rows": lambda x, i: x[0][UP(N - 1), i[0, 1:]],
    "rows reversed": lambda x, i: x[0][UP(N)[::-1], i[0]],
    "rows shifted": lambda x, i: x[0][UP(N) - 1, i[0]],
    "axes exchanged": lambda x, i: x[UP(N), UP(N)[:, None], i],
    "a diagonal": lambda x, i: x[UP(N), UP(N), i[0]],
    "two indices": lambda x, i: x[0][i[0], i[1]],
    "windows": jax.vmap(lambda row, i: LAX.dynamic_slice(row[0], i[:1], (2,))),
}


def scatters(step, *args):
    return step.lower(*args).as_text().count("stablehlo.scatter")


@pytest.mark.parametrize("name", ONE_OF_EACH_ROW | OTHERS)
def test_a_pick_has_the_plain_gradient(name):
    def loss(w, x, index):
        y = jnp.sin(x @ w)
        picked = (ONE_OF_EACH_ROW | OTHERS)[name](y, index)
        return jnp.nansum(picked * normal(0, *picked.shape)) + jnp.cos(y).sum()

    index = np.random.default_rng(0).integers(-N - 2, N + 2, (N, N))  # Some are out of range.
    step, args = jax.grad(loss, (0, 1)), (normal(1, N, N), normal(2, N, N, N), index)
    fitted = jaxmem.fit(step, policy=policies.RECOMPUTE_ALL)
    assert_close(fitted(*args), jax.jit(step)(*args))
    assert (scatters(fitted, *args) > 0) == (name in OTHERS)


def test_an_infinite_cotangent_stays_in_its_place():
    step = jax.grad(lambda x, i: jnp.sqrt(jnp.take_along_axis(jnp.sin(x), i, 1)).sum())
    args = jnp.zeros((4, 8)), np.arange(4)[:, None]
    fitted = jaxmem.fit(step, policy=policies.RECOMPUTE_ALL)
    assert scatters(fitted, *args) == 0
    np.testing.assert_array_equal(fitted(*args), np.where(np.eye(4, 8), np.inf, 0))


def test_a_scatter_that_applies_a_function_stays():
    @jax.custom_vjp
    def same(x):
        return x

    same.defvjp(lambda x: (x, None), lambda _, g: ((2 * g).at[UP(N), UP(N) // 2].apply(jnp.exp),))
    step, x = jax.grad(lambda x: jnp.sin(same(jnp.sin(x))).sum()), normal(0, N, N)
    assert_close(jaxmem.fit(step, policy=policies.RECOMPUTE_ALL)(x), jax.jit(step)(x))


def test_a_loops_sum_is_not_written_whole_in_every_iteration():
    def loss(table, index, x):
        block = lambda x, i: jnp.sin(x + jnp.take_along_axis(table, i, 1))  # noqa: E731
        return scanned(block)(index, x)

    index = np.random.default_rng(0).integers(64, size=(8, 16, 1))
    step, args = jax.grad(loss), (normal(0, 16, 64), index, normal(1, 16, 4))
    fitted = jaxmem.fit(step, policy=policies.RECOMPUTE_ALL)
    assert scatters(fitted, *args) > 0
    assert_close(fitted(*args), jax.jit(step)(*args))


@pytest.mark.parametrize(
    ("mode", "axis"), [("auto", 0), ("auto", 1), ("explicit", 0), ("manual", 0)]
)
def test_sharded_logits_stay_sharded(mode, axis):
    def loss(w, x, labels):
        return optax.softmax_cross_entropy_with_integer_labels(jnp.sin(x) @ w, labels).mean()

    mesh = jax.make_mesh(
        (4,), ("d",), (AxisType.Explicit if mode == "explicit" else AxisType.Auto,)
    )
    specs = (P(None, "d"), P(), P()) if axis else (P(), P("d"), P("d"))
    mean = lambda *args: jax.lax.pmean(loss(*args), "d")  # noqa: E731
    mapped = jax.shard_map(mean, mesh=mesh, in_specs=specs, out_specs=P())
    step = jax.grad(mapped if mode == "manual" else loss)
    args = normal(0, 8, 64), normal(1, 32, 8), np.arange(32) * 2
    args = jax.device_put(args, tuple(NamedSharding(mesh, spec) for spec in specs))
    with jax.set_mesh(mesh):
        fitted = jaxmem.fit(step, policy=policies.RECOMPUTE_ALL)
        assert_close(fitted(*args), jax.jit(step)(*args))
        assert scatters(fitted, *args) == 0
        assert "all-gather" not in fitted.lower(*args).compile().as_text()
