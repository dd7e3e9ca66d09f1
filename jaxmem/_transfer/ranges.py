"""`copy_range`."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxmem._transfer import direct, programs, streams
from jaxmem._transfer.flights import Lane, Piece
from jaxmem._transfer.forms import device_of, in_host_memory
from jaxmem._transfer.host_array import HostArray, consume, contents
from jaxmem._transfer.programs import Kind
from jaxmem._transfer.streams import Copy, CopyStream, Task, XlaCopy
from jaxmem._transfer.trees import require_concrete


def copy_range(
    src: Any,
    dst: Any,
    *,
    src_offset: int,
    dst_offset: int,
    size: int,
    stream: CopyStream | None = None,
) -> Task[Any]:
    """Does `dst[dst_offset:][:size] = src[src_offset:][:size]` in place, without waiting for it.

    `dst` is consumed: go on with the task's value, which is in the same memory. So filling an array
    in pieces costs only the pieces.

    Args:
      src: a flat array of one device: on it, or offloaded. Or a flat NumPy array.
      dst: a flat array of one device, on it or offloaded, with the dtype of `src`.
      src_offset, dst_offset, size: counts of elements.
      stream: by default, that of the device of `dst`.

    Raises:
      ValueError: a range or a rank is wrong. Nothing was written, and `dst` is still valid.
      TypeError: a type or a dtype is wrong. Likewise.
    """
    _check_arrays(src, dst)
    size = _count(size, "size")
    src_offset = _offset(src_offset, size, src, "src")
    dst_offset = _offset(dst_offset, size, dst, "dst")
    queue = streams.queue_of(stream, device_of(dst))
    with queue.lock:
        copies: list[Copy] = []
        write = _to_pool if isinstance(dst, HostArray) else _to_array
        result = write(src, dst, src_offset, dst_offset, size, queue.lane, copies)
        # On a CPU, XLA writes to a copy of an array whose memory NumPy is also looking at.
        if not dst.is_deleted():
            dst.delete()
        return queue.task(lambda: result, copies)


def _check_arrays(src: Any, dst: Any) -> None:
    if not isinstance(src, jax.Array | HostArray | np.ndarray):
        raise TypeError(f"src must be a JAX, NumPy or offloaded array, not {type(src).__name__}.")
    if not isinstance(dst, jax.Array | HostArray):
        raise TypeError(
            f"dst must be a JAX array or an offloaded one, not {type(dst).__name__}. "
            "offload(x).value makes one in host memory."
        )
    for name, array in (("src", src), ("dst", dst)):
        require_concrete(array, name)
        if array.ndim != 1:
            raise ValueError(f"{name} must be flat, but has rank {array.ndim}: {array.shape}.")
        if jax.dtypes.issubdtype(array.dtype, jax.dtypes.extended):
            raise TypeError(f"{name} has dtype {array.dtype}. Copy its jax.random.key_data.")
        if not isinstance(array, np.ndarray) and array.sharding.num_devices != 1:
            count = array.sharding.num_devices
            raise ValueError(f"{name} must belong to one device, but is spread over {count}.")
    if src.dtype != dst.dtype:
        raise TypeError(f"src has dtype {src.dtype} and dst {dst.dtype}, but they must agree.")


def _count(value: Any, name: str) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be a whole number of elements, but is {value!r}.")
    if (count := operator.index(value)) < 0:
        raise ValueError(f"{name} must not be negative, but is {count}.")
    return count


def _offset(value: Any, size: int, array: Any, name: str) -> int:
    if (offset := _count(value, f"{name}_offset")) + size > array.size:
        raise ValueError(
            f"{name}_offset={offset} and size={size} end at {offset + size}, but {name} has "
            f"{array.size} elements. Nothing was written."
        )
    return offset


def _kind(array: Any) -> Kind:
    return Kind(array.shape, array.dtype, array.weak_type)


def _is_plain(array: Any, device: Any) -> bool:
    """Whether the engine can address the elements of `array` from `device`."""
    if not isinstance(array, jax.Array) or in_host_memory(array):
        return False
    return device_of(array) == device and _kind(array).can_detach


def _piece(array: HostArray, offset: int, other_offset: int, size: int) -> list[Piece]:
    (block,), width = contents(array)[1], array.dtype.itemsize
    return [Piece(block, offset * width, other_offset * width, size * width)]


def _to_pool(
    src: Any, dst: HostArray, start: int, at: int, size: int, lane: Lane, copies: list[Copy]
) -> HostArray:
    if not _is_plain(src, device_of(dst)):
        src, start = _cut(src, start, size, device_of(dst), lane, copies), 0
    pieces, kind = _piece(dst, at, start, size), _kind(src)
    flight = direct.store(lane, pieces, [src]) if kind.can_detach else None
    copies.append(flight or lane.store(pieces, [src], (kind,), detached=False))
    return consume(dst)


def _to_array(
    src: Any, dst: Any, start: int, at: int, size: int, lane: Lane, copies: list[Copy]
) -> Any:
    device, sharding = device_of(dst), dst.sharding
    if isinstance(src, HostArray) and device_of(src) == device and _is_plain(dst, device):
        program = programs.in_place("reload", device, (_kind(dst),), dst.committed)
        flight, (result,) = lane.fetch(_piece(src, start, at, size), program, [dst], detached=False)
        copies.append(flight)
        if result.sharding == sharding:
            return result
        return jax.make_array_from_single_device_arrays(result.shape, sharding, [result])
    piece = _cut(src, start, size, device, lane, copies)
    with programs.neutral_context(device), jax.enable_x64(True):
        result = _paste(sharding if dst.committed else None)(dst, piece, np.int64(at))
    copies.append(XlaCopy([result]))
    return result


def _cut(src: Any, start: int, size: int, device: Any, lane: Lane, copies: list[Copy]) -> Any:
    """The range as an array of its own on `device`."""
    with programs.neutral_context(device), jax.enable_x64(True):
        if isinstance(src, np.ndarray):
            # A private copy, since the caller may write to `src` before XLA has read it.
            return jax.device_put(src[start : start + size].copy())
        if isinstance(src, HostArray):
            program = programs.reload(device_of(src), (Kind((size,), src.dtype),), False, False)
            flight, (piece,) = lane.fetch(_piece(src, start, 0, size), program, (), detached=False)
            copies.append(flight)
        else:
            with jax.default_device(device_of(src)):
                piece = _slice(src, np.int64(start), size)
        return piece if device_of(piece) == device else jax.device_put(piece, device)


@functools.partial(jax.jit, static_argnums=2)
def _slice(array: Any, start: Any, size: int) -> Any:
    piece = jax.lax.dynamic_slice(array, (start,), (size,), allow_negative_indices=False)
    return _in_space(piece, jax.memory.Space.Device)


def _in_space(array: Any, space: Any) -> Any:
    # A needless `device_put` gives a 4-bit result a layout that no other array has.
    return array if jax.typeof(array).memory_space == space else jax.device_put(array, space)


@functools.cache
def _paste(sharding: jax.sharding.Sharding | None) -> Callable[..., Any]:
    def paste(array: Any, piece: Any, at: Any) -> Any:
        piece = _in_space(piece, jax.typeof(array).memory_space)
        return jax.lax.dynamic_update_slice(array, piece, (at,), allow_negative_indices=False)

    return jax.jit(paste, donate_argnums=0, out_shardings=sharding)
