"""An array that lives in the engine's pool."""

import math
from typing import Any, NoReturn

import numpy as np

from jaxmem._transfer.blocks import Block
from jaxmem._transfer.forms import Form


class HostArray:
    """An offloaded array. Read it with `np.asarray`, or `reload` it to compute on it.

    Its space returns to the pool when the last reference to it is dropped.

    Attributes:
      shape, dtype, sharding: those of the array that `reload` gives.
    """

    def __init__(self, form: Form, blocks: list[Block]) -> None:
        self.shape, self.dtype, self.sharding = form.shape, form.dtype, form.sharding
        self._form = form
        self._blocks: list[Block] | None = blocks

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def is_deleted(self) -> bool:
        """Whether `copy_range` has consumed it."""
        return self._blocks is None

    def __repr__(self) -> str:
        return f"HostArray({self.dtype}{list(self.shape)}{', consumed' * self.is_deleted()})"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        form, blocks = contents(self)
        if form.keys is not None:
            raise TypeError("NumPy has no type for keys. Reload them, then use random.key_data.")
        if copy is False:
            raise ValueError("An offloaded array cannot be read without a copy.")
        if blocks and form.part.shape == form.shape:
            return np.asarray(blocks[0].read(form.shape, self.dtype), dtype)
        indices = form.sharding.devices_indices_map(form.shape)
        parts = {str(indices[block.device]): block for block in blocks}
        if len(parts) * math.prod(form.part.shape) < self.size:
            raise RuntimeError(f"{self!r} cannot be read here: other processes hold parts of it.")
        whole = np.empty(form.shape, self.dtype)
        for block in parts.values():
            whole[indices[block.device]] = block.read(form.part.shape, self.dtype)
        return np.asarray(whole, dtype)

    def __reduce__(self) -> NoReturn:
        raise TypeError("An offloaded array cannot be pickled or copied. Use np.asarray on it.")


def contents(array: HostArray) -> tuple[Form, list[Block]]:
    if array._blocks is None:
        raise ValueError(f"{array!r} was given to copy_range as dst. Use that task's value.")
    return array._form, array._blocks


def consume(array: HostArray) -> HostArray:
    """A new array in the same memory."""
    successor = HostArray(*contents(array))
    array._blocks = None
    return successor
