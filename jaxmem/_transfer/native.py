"""Loads the library that is built from `ffi/`, and calls it."""

import contextlib
import ctypes
import functools
import importlib.metadata
import itertools
import operator
import os
import struct
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jaxlib.version
import numpy as np

from jaxmem import _compat
from jaxmem._transfer import spill

_IN_STEP = ("store_start", "store_done", "fetch_start", "fetch_done")
CALLS = (*_IN_STEP, *(f"parcel_{call}" for call in _IN_STEP), "offload", "reload", "join")
_CPU_CALLS = ("has_failed", "note_failures", "blank")
_FILE = "libjaxmem_engine.so"
_BACKENDS = {"cpu": 0, "cuda": 1}  # As in ffi/registry.h.
_XLA_PLATFORMS = {"cpu": "cpu", "cuda": "CUDA"}

_INTERFACE_VERSION = 4  # As in ffi/control.cc, like the signatures below.
_SIZE, _POINTER = ctypes.c_size_t, ctypes.c_void_p
_AFTER_DEVICE: dict[str, tuple[Any, ...]] = {
    "reserve": (_SIZE, _SIZE),
    "abandon": (ctypes.c_int64,),
    "begin_postponing": (ctypes.c_int64,),
    "end_postponing": (ctypes.c_int64,),
    "trim": (),
    "pool_stats": (_POINTER,),
    "allocate": (_SIZE, _POINTER),
    "read": (_POINTER, _POINTER, _SIZE),
    "submit": (_POINTER, _SIZE, ctypes.c_bool, _POINTER, _SIZE),
    "start": (ctypes.c_char_p,),
    "is_running": (_POINTER, _POINTER),
    "await": (_POINTER,),
    "forget": (_POINTER,),
}

Piece = tuple[int, int, int, int]
"""A block, the offsets in it and in the device's buffer, and the length, all in bytes."""


class EngineUnavailable(RuntimeError):
    """The engine cannot be used on this machine or device."""


class PoolStats(ctypes.Structure):
    _fields_ = (("reserved_bytes", _SIZE), ("in_use_bytes", _SIZE), ("peak_bytes", _SIZE))


def platform_of(device: Any) -> str:
    """`device.platform`, except that it tells CUDA from ROCm, which both say "gpu"."""
    if device.platform != "gpu":
        return device.platform
    return "rocm" if "rocm" in device.client.platform_version.lower() else "cuda"


def _find() -> Path:
    places = [Path(__file__).with_name(_FILE)]
    # Python started in a checkout imports the checkout, while the library is where pip put it.
    for installed in importlib.metadata.distributions(name="jaxmem"):
        places.append(Path(str(installed.locate_file(f"jaxmem/_transfer/{_FILE}"))))
    for place in places:
        if place.exists():
            return place
    raise EngineUnavailable(f"{_FILE} was not built; install jaxmem with pip")


@functools.cache
def _library() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(str(_find()))
    except OSError as error:
        raise EngineUnavailable(f"{_FILE} does not load: {error}") from error
    if getattr(library, "jaxmem_interface_version", lambda: None)() != _INTERFACE_VERSION:
        raise EngineUnavailable("it was built for another version of jaxmem; install jaxmem again")
    library.jaxmem_built_for_jaxlib.restype = ctypes.c_char_p
    # Registering handlers that were built on newer headers would stop the backend from starting.
    built_for, running = library.jaxmem_built_for_jaxlib().decode(), jaxlib.version.__version__
    if _compat.version_tuple(built_for) > _compat.version_tuple(running):
        raise EngineUnavailable(
            f"it was built for jaxlib {built_for}, and this is {running}; install jaxmem again"
        )
    for name, arguments in _AFTER_DEVICE.items():
        function = getattr(library, f"jaxmem_{name}")
        function.argtypes = (ctypes.c_int, ctypes.c_int, *arguments)
        function.restype = ctypes.c_char_p
    library.jaxmem_free.argtypes, library.jaxmem_free.restype = (_POINTER,), None
    return library


@functools.cache
def register(platform: str) -> None:
    """Makes the engine's calls known to XLA."""
    for call in CALLS + (_CPU_CALLS if platform == "cpu" else ()):
        handler = getattr(_library(), f"jaxmem_{platform}_{call}", None)
        if handler is None:
            raise EngineUnavailable(
                f"it was built without {platform.upper()}, or from older sources"
            )
        jax.ffi.register_ffi_target(
            f"jaxmem_{call}", jax.ffi.pycapsule(handler), platform=_XLA_PLATFORMS[platform]
        )


@functools.cache
def _place(device: Any) -> tuple[int, int]:
    # The number that XLA gives a handler. On a CPU it counts the devices of all processes.
    ordinal = device.id if device.platform == "cpu" else device.local_hardware_id
    return _BACKENDS[platform_of(device)], ordinal


def _call(name: str, device: Any, *args: Any) -> None:
    if reason := getattr(_library(), f"jaxmem_{name}")(*_place(device), *args):
        raise OSError(reason.decode(errors="replace"))


@functools.lru_cache(1)
def _set_spill_directory(path: str) -> None:
    _library().jaxmem_set_spill_directory(os.fsencode(path))


def _choose_spill_directory(device: Any) -> None:
    if device.platform == "cpu":
        _set_spill_directory(spill.directory())


def reserve(device: Any, nbytes: int, count: int = 1) -> None:
    """Makes sure that `count` steps at once, each holding `nbytes` off `device`, find the space."""
    _choose_spill_directory(device)
    _call("reserve", device, nbytes, count)


def abandon(device: Any, program: int) -> None:
    """Ends a failed program's copies and takes back its space, if the device still answers."""
    with contextlib.suppress(OSError):
        _call("abandon", device, program)


def begin_postponing(device: Any, program: int) -> None:
    """Lets the program run on after a failed copy. See `ffi/engine.h`."""
    _call("begin_postponing", device, program)


def end_postponing(device: Any, program: int) -> str | None:
    """The error of the first copy that failed meanwhile."""
    try:
        _call("end_postponing", device, program)
    except OSError as error:
        return str(error)
    return None


def trim(device: Any) -> None:
    """Gives the idle space back to the system."""
    _call("trim", device)


def pool_stats(device: Any) -> PoolStats:
    stats = PoolStats()
    _call("pool_stats", device, ctypes.byref(stats))
    return stats


class Owner:
    """Holds a block of the pool, and gives it back when it is dropped."""

    _free: Callable[[], Any] = int  # Does nothing.
    # This runs no Python code, in which a Ctrl-C would be lost, and the block with it.
    __del__ = property(operator.attrgetter("_free"))

    def _allocate(self, device: Any, nbytes: int) -> int:
        _choose_spill_directory(device)
        block = ctypes.c_void_p()
        self._free = functools.partial(_library().jaxmem_free, block)
        _call("allocate", device, nbytes, ctypes.byref(block))
        return block.value or 0


def read(device: Any, block: int, target: np.ndarray) -> None:
    _call("read", device, block, target.ctypes.data, target.nbytes)


def submit(device: Any, ticket: int, lane: int, detached: bool, pieces: Sequence[Piece]) -> None:
    """Files a job under the address `ticket`. See `ffi/copies.h`."""
    fields = (_SIZE * (4 * len(pieces)))(*itertools.chain.from_iterable(pieces))
    _call("submit", device, ticket, lane, detached, fields, len(pieces))


def start(device: Any, ticket: int, lane: int, is_fetch: bool, fields: Sequence[int]) -> None:
    """On a CPU, files and starts a job. `fields` has each piece, its buffer and that one's size."""
    head = ticket, lane, is_fetch, len(fields) // 6
    _call("start", device, struct.pack(f"{4 + len(fields)}N", *head, *fields))


def is_running(device: Any, ticket: int) -> bool:
    """On a CPU. False for a job that was never filed."""
    answer = ctypes.c_bool()
    with contextlib.suppress(OSError):
        _call("is_running", device, ticket, ctypes.byref(answer))
    return answer.value


def wait_for(device: Any, ticket: int) -> None:
    _call("await", device, ticket)


def forget(device: Any, ticket: int) -> None:
    _call("forget", device, ticket)
