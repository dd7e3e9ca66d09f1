"""Losses on all pairs of one batch, whose matmul has the same array on both sides."""

import jax
import jax.numpy as jnp
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxmem
from benchmarks.h100 import on_h100
from tests.fit.test_query_tiles import check, has_a_square, tiles_of
from tests.support import normal, slow_but, temporaries

pytestmark = pytest.mark.usefixtures("small_tiles")


def contrastive(z, labels):
    logits = jnp.where(jnp.eye(len(z), dtype=bool), -1e9, jnp.einsum("id,jd->ij", z, z))
    return optax.softmax_cross_entropy_with_integer_labels(logits, jnp.arange(len(z)) ^ 1).mean()


def hardest_triplets(z, labels):
    squares, is_same = (z * z).sum(1), labels[:, None] == labels
    apart = squares[:, None] + squares - 2 * z @ z.T
    farthest, nearest = jnp.where(is_same, apart, 0).max(1), jnp.where(is_same, 1e9, apart).min(1)
    return jax.nn.relu(farthest - nearest + 1).mean()


def links(z, labels):
    return optax.sigmoid_binary_cross_entropy(z @ z.T, 1.0 * (labels[:, None] == labels)).mean()


def two_grams(z, labels):
    other = jnp.sin(z)
    return jnp.mean((z @ z.T - other @ other.T) ** 2)


def step_with(loss):
    return jax.value_and_grad(lambda w, x, labels: loss(jnp.tanh(x @ w), labels))


def inputs(batch=128, width=4):
    return normal(0, width, width), normal(1, batch, width), jnp.arange(batch) % 8


@pytest.mark.parametrize(
    "loss", slow_but([hardest_triplets], [contrastive, hardest_triplets, links, two_grams])
)
def test_no_array_has_all_pairs(loss):
    args = inputs()
    assert not has_a_square(check(step_with(loss), *args), *args)


@pytest.mark.slow
def test_optaxs_loss_has_tiles():
    args = inputs()
    assert tiles_of(check(step_with(optax.ntxent), *args), *args)


@pytest.mark.slow
def test_with_the_batch_on_several_devices():
    mesh = jax.make_mesh((2,), ("d",), (AxisType.Auto,))
    specs = tuple(NamedSharding(mesh, spec) for spec in (P(), P("d"), P("d")))
    args = jax.device_put(inputs(256), specs)
    assert not has_a_square(check(step_with(hardest_triplets), *args), *args, length=256)


@pytest.mark.h100
def test_on_a_gpu():
    shapes = on_h100(jax.eval_shape(lambda: inputs(32768, 128)))
    fitted = jaxmem.fit(step_with(optax.ntxent), "min", offload=False, target="h100")
    assert temporaries(fitted, *shapes) < 32768**2  # One byte for each pair.
