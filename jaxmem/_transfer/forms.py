"""All of an array but its bytes."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from jaxmem._transfer.programs import Kind

_HOST_KINDS = ("pinned_host", "unpinned_host")
_CACHED = 1024


def in_host_memory(array: Any) -> bool:
    return array.sharding.memory_kind in _HOST_KINDS


def device_of(array: Any) -> Any:
    (device,) = array.sharding.device_set
    return device


class Batch(NamedTuple):
    """What the parts that share one program have in common."""

    device: Any
    committed: bool
    can_detach: bool


class Keys(NamedTuple):
    impl: Any
    data: "Form"


@dataclasses.dataclass(frozen=True, eq=False)
class Form:
    shape: tuple[int, ...]
    dtype: Any
    sharding: jax.sharding.Sharding
    committed: bool
    in_host_memory: bool
    devices: tuple[Any, ...]
    """This process's, in the order of the parts."""
    part: Kind
    keys: Keys | None

    def split(self, array: Any) -> list[Any]:
        """The parts of an array of this form that lie on `devices`."""
        if self.keys is not None:
            return self.keys.data.split(jax.random.key_data(array))
        if self._is_whole:
            return [array]
        parts = {shard.device: shard.data for shard in array.addressable_shards}
        return [parts[device] for device in self.devices]

    def assemble(self, parts: Sequence[Any]) -> Any:
        if self.keys is not None:
            return jax.random.wrap_key_data(self.keys.data.assemble(parts), impl=self.keys.impl)
        if len(parts) == 1 and (not self.committed or parts[0].sharding == self.sharding):
            return parts[0]
        array = jax.make_array_from_single_device_arrays(
            self.shape, self.sharding, list(parts), dtype=self.dtype
        )
        if not self.part.weak_type:
            return array
        return jax.lax.convert_element_type_p.bind(
            array, new_dtype=self.dtype, weak_type=True, sharding=None
        )

    @functools.cached_property
    def _is_whole(self) -> bool:
        return self.sharding.num_devices == len(self.devices) == 1

    @functools.cached_property
    def part_bytes(self) -> int:
        return math.prod(self.part.shape) * self.part.dtype.itemsize

    @functools.cached_property
    def batches(self) -> tuple[Batch, ...]:
        """Of each part."""
        return tuple(Batch(device, self.committed, self.part.can_detach) for device in self.devices)

    @functools.cached_property
    def first_device(self) -> Any:
        return min(self.devices, key=lambda device: device.id, default=None)


_forms: dict[Any, Form] = {}


def form_of(array: Any) -> Form:
    key = array.aval, array.sharding, array.committed
    if (form := _forms.get(key)) is None:
        if len(_forms) >= _CACHED:
            _forms.clear()
        form = _forms[key] = _describe(array)
    return form


def _describe(array: Any) -> Form:
    common = array.shape, array.dtype, array.sharding, array.committed, in_host_memory(array)
    if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        data = form_of(jax.random.key_data(array))
        return Form(*common, data.devices, data.part, Keys(jax.random.key_impl(array), data))
    devices = tuple(array.sharding.addressable_devices_indices_map(array.shape))
    part = Kind(array.sharding.shard_shape(array.shape), array.dtype, array.weak_type)
    return Form(*common, devices, part, None)
