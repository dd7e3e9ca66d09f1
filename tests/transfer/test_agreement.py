"""A step on several CPU devices, on one of which a copy fails."""

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from tests.support import assert_close, scanned
from tests.transfer.helpers import broken, inputs, needs_proc, offloading, spill_files, update

pytestmark = needs_proc


def test_a_sharded_step_is_right_and_survives_one_devices_io_error(spill_folder):
    mesh = jax.make_mesh((4,), ("data",), axis_types=(AxisType.Auto,))
    weights, x = inputs()
    x = jax.device_put(
        jnp.concatenate([x, 2 * x, -x, x / 2]), NamedSharding(mesh, PartitionSpec("data"))
    )
    step = offloading(update)
    assert_close(step(weights, x), jax.jit(update)(weights, x))
    files = spill_files(spill_folder)
    assert len(files) == 4
    for failing in ("write", "read"):
        with broken(files[2], failing), pytest.raises(jax.errors.JaxRuntimeError, match=failing):
            step(weights, x)
        assert_close(step(weights, x), jax.jit(update)(weights, x))


@pytest.mark.parametrize("manual", [False, True], ids=["automatic", "shard_map"])
def test_no_callback_sees_the_values_of_a_sharded_step_whose_copy_failed(spill_folder, manual):
    mesh, seen = jax.make_mesh((4,), ("data",), axis_types=(AxisType.Auto,)), []

    def watched(weights, x):
        gradient = jax.grad(scanned())(weights, x)
        jax.debug.callback(lambda total: seen.append(float(total)), jnp.abs(gradient).sum())
        return gradient + (jax.lax.psum(x.sum(), "data") if manual else x.T @ x)

    if manual:
        specs = {"in_specs": (PartitionSpec(), PartitionSpec("data")), "out_specs": PartitionSpec()}
        watched = jax.shard_map(watched, mesh=mesh, **specs)
    weights, x = inputs()
    x = jax.device_put(jnp.tile(x, (4, 1)), NamedSharding(mesh, PartitionSpec("data")))
    step, expected = offloading(watched), jax.jit(watched)(weights, x)
    assert_close(step(weights, x), expected)
    for failing in ("write", "read"):
        jax.effects_barrier()
        seen.clear()
        descriptor = spill_files(spill_folder)[2]
        with broken(descriptor, failing), pytest.raises(jax.errors.JaxRuntimeError, match=failing):
            step(weights, x)
        jax.effects_barrier()
        assert not seen
        assert_close(step(weights, x), expected)
        jax.effects_barrier()
        assert seen


def watched_gradient(weights, x, watch):
    gradient = jax.grad(scanned())(weights, x)
    watch(gradient)
    return gradient


def in_a_cond_that_one_device_skips(weights, x, watch):
    takes_part = jax.lax.axis_index("data") != 0
    return jax.lax.cond(takes_part, lambda: watched_gradient(weights, x, watch), lambda: weights)


def in_a_while_of_uneven_length(weights, x, watch):
    def advance(state):
        return state[0] - 1, state[1] - watched_gradient(state[1], x, watch)

    start = jax.lax.axis_index("data"), weights
    return jax.lax.while_loop(lambda state: state[0] > 0, advance, start)[1]


def after_a_collective_in_a_cond(weights, x, watch):
    def watch_all(gradient):
        watch(jax.lax.psum(gradient, "data"))

    is_due = jax.lax.psum(x.sum(), "data") != 0
    return jax.lax.cond(is_due, lambda: watched_gradient(weights, x, watch_all), lambda: weights)


def in_a_loop_of_collectives_in_a_cond(weights, x, watch):
    def watch_rows(gradient):
        jax.lax.map(lambda row: watch(jax.lax.psum(row, "data")), gradient)

    is_due = jax.lax.psum(x.sum(), "data") != 0
    return jax.lax.cond(is_due, lambda: watched_gradient(weights, x, watch_rows), lambda: weights)


def in_the_condition_of_a_while(weights, x, watch):
    def goes_on(state):
        watch(state[1])
        return state[0] > 0

    def advance(state):
        return state[0] - 1, jax.grad(scanned())(weights, x * state[0])

    return jax.lax.while_loop(goes_on, advance, (jax.lax.axis_index("data"), weights))[1]


@pytest.mark.parametrize(
    "body",
    [
        in_a_cond_that_one_device_skips,
        in_a_while_of_uneven_length,
        after_a_collective_in_a_cond,
        in_a_loop_of_collectives_in_a_cond,
        in_the_condition_of_a_while,
    ],
)
def test_no_callback_in_a_branch_sees_a_spoilt_value(spill_folder, body):
    mesh, seen = jax.make_mesh((4,), ("data",), axis_types=(AxisType.Auto,)), []

    def watch(values):
        jax.debug.callback(lambda total: seen.append(float(total)), jnp.abs(values).sum())

    @jax.shard_map(
        mesh=mesh,
        in_specs=(PartitionSpec(), PartitionSpec("data")),
        out_specs=PartitionSpec("data"),
    )
    def watched(weights, x):
        return body(jax.lax.pcast(weights, "data", to="varying"), x, watch)

    def run(step, x):
        seen.clear()
        try:
            return step(weights, x)
        finally:
            jax.effects_barrier()

    weights, x = inputs()
    x = jnp.concatenate([x, 2 * x, -x, x / 2])
    x = jax.device_put(x, NamedSharding(mesh, PartitionSpec("data")))
    step, expected, sound = offloading(watched), run(jax.jit(watched), x), sorted(seen)
    for failing in ("write", "read"):
        assert_close(run(step, x), expected)
        assert sorted(seen) == pytest.approx(sound, rel=1e-4)
        run(step, 3 * x)  # Or else what is left in the file and the buffers would be right.
        descriptor = spill_files(spill_folder)[2]
        with broken(descriptor, failing), pytest.raises(jax.errors.JaxRuntimeError, match=failing):
            run(step, x)
        assert all(any(total == pytest.approx(t, rel=1e-4) for t in sound) for total in seen)
