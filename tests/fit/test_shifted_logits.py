"""Logits from which the loss takes only some positions, as in `logits[:, :-1]`."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxmem
from benchmarks import measure
from jaxmem import policies
from tests.fit import losses
from tests.fit.test_logit_tiles import BATCH, LENGTH, check, inputs, model
from tests.support import assert_close, slow_but, temporaries

ROWS = BATCH * LENGTH


@pytest.fixture(autouse=True)
def small_shifts(small_tiles, monkeypatch):
    monkeypatch.setattr("jaxmem._graph.shifts._LARGE", 2**12)


def shifted(before=lambda logits: logits, rows=slice(-1), loss=losses.usual):
    return lambda logits, labels: loss(before(logits)[:, rows], labels[:, rows])


def capped(logits):
    return 3 * jnp.tanh(logits / 3)


def without_padding(logits):
    return jnp.where(jnp.arange(logits.shape[-1]) < 100, logits, -30)


LOSSES = {
    "next": losses.shifted,
    "capped": shifted(capped, slice(1, None)),
    "masked": shifted(without_padding, slice(9, -1), losses.indexed),
}


@pytest.mark.parametrize("name", slow_but(["capped"], LOSSES))
def test_one_example_is_cut_along_its_positions(name):
    check(jax.value_and_grad(model(LOSSES[name]), (0, 1)), *inputs(1, ROWS))


@pytest.mark.slow
@pytest.mark.parametrize(
    "loss",
    [
        lambda logits, labels: losses.shifted(logits, labels) + (logits**2).mean(),
        lambda logits, labels: (
            losses.shifted(logits, labels) + shifted(rows=slice(-2))(logits, labels)
        ),
        shifted(lambda logits: logits + jnp.sin(logits.mean(1, keepdims=True))),
        shifted(rows=slice(None, None, 2)),
    ],
)
def test_rows_that_count_elsewhere_are_not_dropped(loss):
    check(jax.value_and_grad(model(loss), (0, 1)), *inputs(1, ROWS), is_tiled=False)


@pytest.mark.slow
def test_a_rule_still_finds_the_logits():
    step = jax.grad(model(shifted(lambda logits: checkpoint_name(logits, "logits"))))
    check(step, *inputs(1, ROWS), is_tiled=False, policy=policies.keep(names="logits"))


@pytest.mark.slow
def test_the_head_runs_only_on_the_positions_that_are_used():
    step, args = jax.grad(model(shifted(rows=slice(-2, None)))), inputs()
    ours, plain = (measure.matmul_flops(f, *args) for f in (check(step, *args), jax.jit(step)))
    assert ours < plain / 5


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit, AxisType.Manual])
def test_with_one_example_on_each_device(kind):
    mesh = jax.make_mesh((2,), ("d",), (AxisType.Auto if kind == AxisType.Manual else kind,))
    specs, loss = (P(), P("d"), P("d")), model(LOSSES["capped"])
    if kind == AxisType.Manual:
        own = loss
        loss = jax.shard_map(
            lambda *args: lax.pmean(own(*args), "d"), mesh=mesh, in_specs=specs, out_specs=P()
        )
    placed = tuple(NamedSharding(mesh, spec) for spec in specs)
    step, args = jax.value_and_grad(loss, (0, 1)), jax.device_put(inputs(2, 600, 4, 256), placed)
    with jax.set_mesh(mesh):
        fitted = jaxmem.fit(step, "min", offload=False)
        assert temporaries(fitted, *args) < 600 * 256 * 4 / 2
        assert_close(fitted(*args), jax.jit(step)(*args))
