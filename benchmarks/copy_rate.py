"""The rate of `jaxmem.transfer` against the bare calls that it is built on.

    python -m benchmarks.copy_rate [--sizes 1MiB 1GiB] [--rounds 9]

On a CPU those are `pwrite` and `pread` on a file in the spill folder. On a GPU they are
`cudaMemcpyAsync` with pinned memory (as the driver's `cuMemcpyAsync`) and `jax.device_put`.

The bare calls' buffers are aligned as XLA's are, since NumPy's own can slow them severalfold.
Every contender makes one copy at a time and waits for it. They take turns within a round, and a
ratio is the median of the rounds' ratios, so that other load on the machine touches all alike.
"""

import argparse
import contextlib
import ctypes
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jaxmem import transfer
from jaxmem._transfer import selfcheck, spill
from jaxmem._transfer.blocks import aligned_empty
from jaxmem._units import format_bytes, parse_size

Contenders = dict[str, dict[str, Callable[[], Any]]]  # By direction, then by name.


@contextlib.contextmanager
def bare_file(x: jax.Array) -> Iterator[Contenders]:
    source, target = memoryview(np.asarray(x)), aligned_empty(x.shape, x.dtype)
    with tempfile.TemporaryFile(dir=spill.directory()) as file:
        descriptor = file.fileno()
        os.posix_fallocate(descriptor, 0, x.nbytes)

        def write() -> None:
            done = 0
            while done < x.nbytes:
                done += os.pwrite(descriptor, source[done:], done)

        def read(into: np.ndarray) -> None:
            done = 0
            while done < x.nbytes:
                done += os.preadv(descriptor, [into[done:]], done)

        write()
        yield {
            "offload": {"pwrite": write},
            "reload": {
                "pread, new buffer": lambda: read(aligned_empty(x.shape, x.dtype)),
                "pread, same buffer": lambda: read(target),
            },
        }


@contextlib.contextmanager
def bare_cuda(x: jax.Array) -> Iterator[Contenders]:
    driver = ctypes.CDLL("libcuda.so.1")

    def call(name: str, *args: Any) -> None:
        if code := getattr(driver, name)(*args):
            raise RuntimeError(f"{name} returned {code}")

    card, nbytes = ctypes.c_int(), ctypes.c_size_t(x.nbytes)
    context, stream, on_host, on_card = (ctypes.c_void_p() for _ in range(4))
    call("cuDeviceGet", ctypes.byref(card), jax.local_devices()[0].local_hardware_id)
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), card)
    call("cuCtxPushCurrent_v2", context)
    call("cuStreamCreate", ctypes.byref(stream), 1)
    call("cuMemHostAlloc", ctypes.byref(on_host), nbytes, 0)
    call("cuMemAlloc_v2", ctypes.byref(on_card), nbytes)

    def copy(target: Any, source: Any) -> None:
        call("cuMemcpyAsync", target, source, nbytes, stream)
        call("cuStreamSynchronize", stream)

    def put(array: jax.Array, kind: str) -> jax.Array:
        return jax.device_put(array, x.sharding.with_memory_kind(kind)).block_until_ready()

    pinned = put(x, "pinned_host")
    yield {
        "offload": {
            "cudaMemcpyAsync": lambda: copy(on_host, on_card),
            "jax.device_put": lambda: put(x, "pinned_host"),
        },
        "reload": {
            "cudaMemcpyAsync": lambda: copy(on_card, on_host),
            "jax.device_put": lambda: put(pinned, "device"),
        },
    }
    call("cuMemFree_v2", on_card)
    call("cuMemFreeHost", on_host)
    call("cuStreamDestroy_v2", stream)
    call("cuCtxPopCurrent_v2", ctypes.byref(context))


def seconds(copy: Callable[[], Any], repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        copy()
    return (time.perf_counter() - start) / repeats


def compare(nbytes: int, rounds: int) -> None:
    values = np.frombuffer(np.random.default_rng(0).bytes(nbytes), np.uint8)
    x = jax.device_put(values).block_until_ready()
    saved = transfer.offload(x).wait()
    if not np.array_equal(transfer.reload(saved).wait(), values):
        raise AssertionError("the round trip changed the values")
    ours = {
        "offload": lambda: transfer.offload(x).wait(),
        "reload": lambda: transfer.reload(saved).wait(),
    }
    repeats = max(1, (32 << 20) // nbytes)
    with (bare_file if jax.default_backend() == "cpu" else bare_cuda)(x) as theirs:
        for direction, others in theirs.items():
            copies = [ours[direction], *others.values()]
            times = [[seconds(copy, repeats) for copy in copies] for _ in range(1 + rounds)]
            mine, *rest = zip(*times[1:], strict=True)  # The first round fills the pools.
            for name, other in zip(others, rest, strict=True):
                rates = (f"{nbytes / statistics.median(t) / 1e9:.2f}" for t in (mine, other))
                ratio = statistics.median(b / a for a, b in zip(mine, other, strict=True))
                cells = format_bytes(nbytes), direction, name, *rates, f"{ratio:.2f}"
                print("|", " | ".join(cells), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sizes", nargs="+", default=["1MiB", "4MiB", "16MiB", "128MiB", "1GiB"])
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    device = jax.local_devices()[0]
    if fault := selfcheck.fault(device, True):
        raise SystemExit(f"The engine does not work on {device}: {fault}")
    print(f"JAX {jax.__version__}, {device.device_kind}, {os.cpu_count()} cores\n")
    print("| size | direction | against | jaxmem, GB/s | it, GB/s | ratio |\n" + "|---" * 6 + "|")
    for size in options.sizes:
        compare(parse_size(size, "--sizes"), options.rounds)


if __name__ == "__main__":
    main()
