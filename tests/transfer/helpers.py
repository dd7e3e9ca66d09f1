"""A small step that offloads, and ways to hold up a computation or break a spill file."""

import contextlib
import functools
import gc
import os
import resource
from pathlib import Path

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import jaxmem
from jaxmem._transfer import calls, native, runs, selfcheck, stats
from jaxmem._transfer.blocks import aligned_empty
from tests.support import scanned, stack

needs_proc = pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="reads Linux's /proc")


DTYPES = [
    *(np.bool_, np.int8, np.uint32, np.float16, np.float32, np.complex64, ml_dtypes.bfloat16),
    *(ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, ml_dtypes.float4_e2m1fn),
    *(ml_dtypes.int4, ml_dtypes.uint4, ml_dtypes.int2),
]


def random_bits(dtype, shape):
    """Any bit pattern, NaNs with payloads included."""
    width = np.dtype(dtype).itemsize
    bits = 1 if dtype is np.bool_ else min(8, jax.dtypes.itemsize_bits(dtype))
    raw = np.random.default_rng(0).integers(2**bits, size=(*shape, width), dtype=np.uint8)
    return raw.view(dtype).reshape(shape)


def update(weights, x):
    return weights - 0.1 * jax.grad(scanned())(weights, x)


plain_update = jax.jit(update)


def inputs():
    return stack(6, 64, 16)


def train(step, count, scale=1.0):
    weights, x = inputs()
    x = x * scale
    for _ in range(count):
        weights = step(weights, x)
    return weights


def offloading(step, **options):
    return jaxmem.fit(step, "min", recompute=False, **options)


@functools.cache
def fitted_update():
    step = offloading(update, donate_argnums=0)
    assert step.plan(*inputs()).offloaded_bytes > 0
    return step


def empty_pool():
    for step in list(runs._busy):  # One that starts late would fill the pool again.
        step.finish()
    for device in jax.local_devices():
        stats.settle(device)
    if stats.of(jax.local_devices()).in_use_bytes:  # Late in a run, collecting takes a second.
        gc.collect()
    for device in jax.local_devices():
        stats.settle(device)
        native.trim(device)


def process_usage():
    """Resident bytes, threads and descriptors."""
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    counts = [len(os.listdir(f"/proc/self/{name}")) for name in ("task", "fd")]
    return pages * os.sysconf("SC_PAGESIZE"), *counts


def spill_files(folder):
    """The descriptors of this process's files in `folder`."""
    found = []
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if os.readlink(link).startswith(f"{folder}/"):
                found.append(int(link.name))
    return found


@contextlib.contextmanager
def broken(descriptor, failing):
    """Makes every "read" or every "write" of a file fail."""
    saved = os.dup(descriptor)
    mode = os.O_WRONLY if failing == "read" else os.O_RDONLY
    crippled = os.open(f"/proc/self/fd/{descriptor}", mode)
    os.dup2(crippled, descriptor, inheritable=False)
    try:
        yield
    finally:
        os.dup2(saved, descriptor, inheritable=False)
        os.close(saved)
        os.close(crippled)


@contextlib.contextmanager
def disk_with_room_for(nbytes):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@functools.partial(jax.jit, static_argnames="fails")
def _gated(x, gate, *, fails):
    def is_shut(state):
        return (gate[state[0] % gate.size] == 0) & (state[0] < 200_000)

    def idle(state):
        return state[0] + 1, jnp.tanh(state[1] @ state[1])

    turns, noise = jax.lax.while_loop(is_shut, idle, (0, jnp.eye(96)))
    x = jnp.where(noise.sum() >= 0, x, 0)
    if not fails:
        return x
    site = calls.Arena().site("never stored", jax.typeof(x), 1, 0)
    return x + calls.fetch_start_p.bind(turns, site=site)[0]


@contextlib.contextmanager
def unfinished(x, *, fails=False):
    """`x`, as the result of a program that does not end before the block does.

    The program polls memory that it shares with NumPy. One with a callback would block its caller.
    """
    selfcheck.engine_works(jax.devices()[0])  # Its first call waits for the device.
    memory = aligned_empty((64,), np.uint8)
    memory[:] = 0
    gate = jax.device_put(memory)
    assert gate.unsafe_buffer_pointer() == memory.ctypes.data
    try:
        yield _gated(x, gate, fails=fails)
    finally:
        memory[:] = 1
