"""One device's part of an offloaded array, in the engine's pool."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxmem._transfer import native

if TYPE_CHECKING:
    from jaxmem._transfer.flights import Flight

_ALIGNMENT = 64


def aligned_empty(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """A large `np.empty` starts 16 bytes into a page.

    Some AMD CPUs copy from the page cache to there at a third of their speed, or less.
    """
    memory = np.empty(math.prod(shape) * np.dtype(dtype).itemsize + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % _ALIGNMENT)


class Block(native.Owner):
    def __init__(self, device: Any, nbytes: int) -> None:
        self.device, self.nbytes = device, nbytes
        self.last_write: Flight | None = None
        self.last_copy: Flight | None = None
        try:
            self.handle = self._allocate(device, nbytes)
        except OSError as error:
            remedy = "Set JAXMEM_SPILL_DIR to a folder with room, or drop"
            raise OSError(
                f"jaxmem {error}. Nothing was copied. "
                f"{remedy if device.platform == 'cpu' else 'Drop'} some offloaded values."
            ) from None

    def read(self, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        if self.last_write is not None:
            self.last_write.wait()
        array = aligned_empty(shape, dtype)
        native.read(self.device, self.handle, array)
        return array
