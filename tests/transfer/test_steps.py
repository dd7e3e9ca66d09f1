"""The engine under `fit`: many steps at once, for a long time, and when things fail."""

import concurrent.futures
import contextlib
import os
import stat
import tempfile
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import io_callback

from jaxmem import transfer
from jaxmem._transfer import spill
from tests.support import assert_close, scanned
from tests.transfer.helpers import (
    broken,
    disk_with_room_for,
    empty_pool,
    fitted_update,
    inputs,
    needs_proc,
    offloading,
    plain_update,
    process_usage,
    spill_files,
    train,
    unfinished,
    update,
)


def arena_bytes(step=None):
    return (step or fitted_update()).plan(*inputs()).offloaded_bytes


@pytest.fixture(scope="module")
def other_update():
    return offloading(lambda weights, x: update(weights, jnp.concatenate([x, -2 * x])))


def test_steps_dispatched_far_ahead_share_one_arena(spill_folder):
    step, (weights, x) = fitted_update(), inputs()
    batches = [x * (1 + at / 10) for at in range(12)]  # XLA's CPU queue holds 32 programs.
    copies = [jnp.array(weights) for _ in batches]
    step(jnp.array(weights), x)
    with unfinished(x) as batches[0]:
        results = list(map(step, copies, batches))
        assert not results[-1].is_ready()
    assert_close(results, [plain_update(weights, batch) for batch in batches])
    assert transfer.pool_stats().reserved_bytes == arena_bytes()


def test_threads_that_share_a_step_stay_inside_its_host_budget(spill_folder):
    step, scales = offloading(update, host_budget=arena_bytes()), [0.5, 1.0, 1.5, 2.0]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda scale: train(step, 20, scale), scales))
    assert_close(results, [train(plain_update, 20, scale) for scale in scales])
    assert 0 < transfer.pool_stats().reserved_bytes <= arena_bytes()


def test_two_steps_interleave_on_one_thread_and_on_two(spill_folder, other_update):
    def plain_other(weights, x):
        return plain_update(weights, jnp.concatenate([x, -2 * x]))

    def alternate(first, second):
        return train(lambda weights, x: second(first(weights, x), x), 10)

    assert_close(alternate(fitted_update(), other_update), alternate(plain_update, plain_other))
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        results = list(pool.map(train, [fitted_update(), other_update], [30, 30]))
    assert_close(results, [train(plain_update, 30), train(plain_other, 30)])


def test_a_second_threads_step_finds_out_before_donating_that_it_has_no_room(
    spill_folder, other_update
):
    step, (weights, x) = fitted_update(), inputs()
    step(jnp.array(weights), x)
    other_update(weights, x)
    with unfinished(x) as late, concurrent.futures.ThreadPoolExecutor(1) as pool:
        other_update(weights, late)
        with disk_with_room_for(0), pytest.raises(OSError, match="no argument was donated"):
            pool.submit(step, weights, x).result()
    assert not weights.is_deleted()


@needs_proc
def test_nothing_grows_over_2000_steps(spill_folder):
    def census():
        for array in jax.live_arrays():  # The mark of a step's end is ready after its results.
            with contextlib.suppress(jax.errors.JaxRuntimeError):
                array.block_until_ready()
        assert transfer.pool_stats().in_use_bytes == 0
        sizes = [os.fstat(descriptor).st_size for descriptor in spill_files(spill_folder)]
        return *process_usage(), len(jax.live_arrays()), sum(sizes)

    train(fitted_update(), 200).block_until_ready()
    resident, *counts = census()
    train(fitted_update(), 2000).block_until_ready()
    resident_after, *counts_after = census()
    assert resident_after - resident < 2 << 20
    assert all(np.less_equal(counts_after, counts))
    assert counts_after[-1] == arena_bytes()


@contextlib.contextmanager
def read_only(folder):
    folder.chmod(0o500)
    is_root = os.geteuid() == 0
    if is_root:
        os.seteuid(65534)  # Root may write anywhere.
    try:
        yield
    finally:
        if is_root:
            os.seteuid(0)
        folder.chmod(0o700)


@pytest.mark.parametrize(
    ("trouble", "reason"),
    [
        (lambda folder: disk_with_room_for(100), "cannot reserve [0-9]+ bytes"),
        (read_only, "cannot create a spill file in .*: Permission denied"),
    ],
    ids=["full", "read-only"],
)
def test_a_bad_spill_folder_is_reported_before_anything_is_donated(spill_folder, trouble, reason):
    step, (weights, x) = fitted_update(), inputs()
    expected = plain_update(weights, x)
    step(jnp.array(weights), x).block_until_ready()
    empty_pool()
    with trouble(spill_folder), pytest.raises(OSError, match=reason) as caught:
        step(weights, x)
    caught.match(f"{spill_folder}.*no argument was donated. Set JAXMEM_SPILL_DIR")
    assert_close(step(weights, x), expected)


@needs_proc
@pytest.mark.parametrize("failing", ["write", "read"])
def test_an_io_error_in_mid_step_says_that_donations_are_gone(spill_folder, failing):
    step = fitted_update()
    train(step, 1).block_until_ready()
    (descriptor,) = spill_files(spill_folder)
    message = f"cannot {failing} the spill file.*donated to it are gone"
    with broken(descriptor, failing), pytest.raises(jax.errors.JaxRuntimeError, match=message):
        np.asarray(train(step, 3))
    assert_close(train(step, 2), train(plain_update, 2))
    stats = transfer.pool_stats()
    assert (stats.in_use_bytes, stats.reserved_bytes) == (0, arena_bytes())


@pytest.mark.parametrize(("setting", "value"), [(jax.debug_nans, "nan"), (jax.debug_infs, "inf")])
def test_a_special_value_raises_as_under_jit_and_the_next_step_works(spill_folder, setting, value):
    step = offloading(lambda weights, x, scale: update(weights, x) * scale)
    with setting(True):
        with pytest.raises(FloatingPointError, match=rf"invalid value \({value}\)"):
            step(*inputs(), np.float32(value))
        assert_close(step(*inputs(), np.float32(1)), plain_update(*inputs()))
    stats = transfer.pool_stats()
    assert stats.reserved_bytes > stats.in_use_bytes == 0


def test_a_step_that_fails_for_another_reason_gives_back_its_arena(spill_folder):
    fails, held = threading.Event(), []

    def check(loss):
        held.append(transfer.pool_stats().in_use_bytes)
        if fails.is_set():
            raise ValueError("the callback failed")
        return np.ones_like(loss)

    def checked(weights, x):
        loss, pullback = jax.vjp(lambda weights: scanned()(weights, x), weights)
        return weights - 0.1 * pullback(io_callback(check, jax.typeof(loss), loss))[0]

    step, (weights, x) = offloading(checked), inputs()
    step(weights, x)
    fails.set()
    for _ in range(3):
        with pytest.raises(jax.errors.JaxRuntimeError, match="the callback failed"):
            result = step(weights, jnp.tanh(x @ x.T) @ x)
            np.asarray(result)
    with contextlib.suppress(jax.errors.JaxRuntimeError):
        jax.effects_barrier()
    fails.clear()
    assert_close(step(weights, x), plain_update(weights, x))
    stats = transfer.pool_stats()
    assert set(held) == {stats.reserved_bytes} and stats.reserved_bytes > stats.in_use_bytes == 0


@needs_proc
def test_a_spill_file_has_no_name_and_is_its_owners_alone(spill_folder):
    train(fitted_update(), 1).block_until_ready()
    (descriptor,) = spill_files(spill_folder)
    status = os.fstat(descriptor)
    assert (status.st_nlink, stat.S_IMODE(status.st_mode)) == (0, 0o600)
    assert not os.get_inheritable(descriptor)


@pytest.mark.skipif(not os.access("/dev/shm", os.W_OK), reason="needs a folder in RAM")
def test_a_spill_folder_in_ram_draws_a_warning(monkeypatch):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        monkeypatch.setenv("JAXMEM_SPILL_DIR", folder)
        with pytest.warns(UserWarning, match=f"{folder} is itself in RAM"):
            assert spill.directory() == folder
