"""Cards that XLA can compile for when they are not in the machine."""

import contextlib
import dataclasses
import functools
import importlib.metadata
import re
from typing import Any

import jax
import jaxlib.version
import numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxmem._compat import version_tuple

_JAX_SHARE = 0.75  # Of a card's memory, JAX's allocator takes this much by default.
_MOST_DEVICES = 4096


@dataclasses.dataclass(frozen=True)
class _Card:
    name: str
    capability: int
    cores: int
    fpus_per_core: int
    ghz: float
    shared_kib: int
    gb_per_second: float
    l2_mib: float
    memory: int


# The SXM cards, as xla/backends/gpu/target_config/specs describes them.
_CARDS = {
    "a100": _Card("NVIDIA A100-SXM4-80GB", 8, 108, 64, 1.41, 164, 2039.04, 40, 85100068864),
    "a100-40gb": _Card("NVIDIA A100-SXM4-40GB", 8, 108, 64, 1.41, 164, 1555.2, 40, 42298834944),
    "h100": _Card("NVIDIA H100 80GB HBM3", 9, 132, 128, 1.98, 228, 3352.32, 50, 84942979072),
    "h200": _Card("NVIDIA H200 141GB HBM3e", 9, 132, 128, 1.98, 228, 4800, 50, 151397597184),
    "b200": _Card("NVIDIA B200", 10, 148, 128, 1.965, 228, 7672.32, 126.5, 191502876672),
}
_TARGET = re.compile(r"([\w-]+?)(?:\s*x\s*(\d{1,9}))?", re.ASCII)


@dataclasses.dataclass(frozen=True)
class Target:
    card: str
    count: int

    @classmethod
    def parse(cls, text: object) -> "Target":
        match = _TARGET.fullmatch(text.strip().lower()) if isinstance(text, str) else None
        if not match or match[1] not in _CARDS or not 1 <= int(match[2] or 1) <= _MOST_DEVICES:
            raise ValueError(
                f"target={text!r} is not valid. Give one of {', '.join(map(repr, _CARDS))}, "
                f"or add a number of cards up to {_MOST_DEVICES}, as in 'h100x4'."
            )
        return cls(match[1], int(match[2] or 1))

    @property
    def limit_bytes(self) -> int:
        return int(_CARDS[self.card].memory * _JAX_SHARE)

    @property
    def devices(self) -> list[Any]:
        return _devices(self)

    def mesh(self, like: Any) -> Mesh:
        """A mesh of these cards with the axes of `like`."""
        if like.size != self.count:
            raise ValueError(
                f"The step is sharded over {like.size} devices, but the target has {self.count}. "
                f"Give target='{self.card}x{like.size}'."
            )
        devices = np.array(self.devices).reshape(like.axis_sizes)
        return Mesh(devices, like.axis_names, axis_types=like.axis_types)

    def sharding(self, like: Any, mesh: Mesh | None) -> Any:
        """`like` on these cards. With no mesh of its own, an array is whole on each of `mesh`."""
        spec = PartitionSpec()
        if isinstance(like, NamedSharding):
            mesh, spec = self.mesh(like.mesh), like.spec
        if getattr(like, "memory_kind", None) == "pinned_host":
            # A sharding on cards that are not there drops its memory kind, unless it is abstract.
            mesh = mesh or Mesh(np.array(self.devices), ("card",))
            return NamedSharding(mesh.abstract_mesh, spec, memory_kind="pinned_host")
        if mesh is not None:
            return NamedSharding(mesh, spec)
        return jax.sharding.make_single_device_sharding(self.devices[0])


def plugin_versions() -> dict[str, str]:
    """Of the CUDA plugins that are installed, by name."""
    found = {}
    for name in ("jax-cuda12-plugin", "jax-cuda13-plugin"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found


def _why_not() -> str | None:
    """What stands in the way of compiling for a card, with the command that mends it."""
    wanted, found = jaxlib.version.__version__, plugin_versions()
    if version_tuple(wanted) in map(version_tuple, found.values()):
        return None
    state = " and ".join(f"{name} is {version}" for name, version in found.items())
    return (
        f"that needs JAX's CUDA plugin {wanted} (but no GPU), and {state or 'there is none'}. "
        'In jaxmem\'s folder, run: pip install ".[target]"'
    )


@functools.cache
def _devices(target: Target) -> list[Any]:
    if reason := _why_not():
        raise ImportError(f"Cannot plan for target={target.card!r}: {reason}")
    card = _CARDS[target.card]
    features = "feature_extension: ACCELERATED_FEATURES" if card.capability >= 9 else ""
    description = f"""
        gpu_device_info {{
          cuda_compute_capability {{ major: {card.capability} {features} }}
          core_count: {card.cores} fpus_per_core: {card.fpus_per_core} clock_rate_ghz: {card.ghz}
          device_memory_size: {card.memory} memory_bandwidth: {round(card.gb_per_second * 1e9)}
          l2_cache_size: {int(card.l2_mib * 2**20)}
          shared_memory_per_core: {card.shared_kib * 1024} shared_memory_per_block: 49152
          shared_memory_per_block_optin: {(card.shared_kib - 1) * 1024}
          threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
          registers_per_block_limit: 65536 registers_per_core_limit: 65536
          block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
          driver_version: "13.0.0" runtime_version: "13.0.0" dnn_version: "9.12.0"
        }}
        platform_name: "CUDA" device_description_str: "{card.name}"
        dnn_version_info {{ major: 9 minor: 12 }}
    """
    try:
        topology = topologies.get_topology_desc(
            platform="cuda", target_config=description, topology=f"1x1x{target.count}"
        )
    except RuntimeError as error:
        raise RuntimeError(
            f"JAX's CUDA plugin did not start ({error}). On a machine with no GPU, set "
            "JAX_PLATFORMS=cpu, and check that the plugin's version is JAX's."
        ) from error
    return list(topology.devices)
