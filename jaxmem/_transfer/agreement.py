"""Lets the CPU devices of a step learn that a copy has failed on one of them.

A device that stopped in mid-step would leave the others waiting in a collective, so all run on to
the end, with bad values. Before an effect or another process can see those, they ask each other.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.sharding import PartitionSpec

from jaxmem._transfer import calls
from jaxmem._transfer.barrier import has_buffer


def is_needed(devices: Sequence[Any]) -> bool:
    return len(devices) > 1 and devices[0].platform == "cpu"


@dataclasses.dataclass(frozen=True)
class Agreement:
    """Who asks whom, at one place in a step."""

    arena: calls.Arena
    mesh: Any
    apart: frozenset[Any] = frozenset()
    """The mesh axes along which not all devices need come this way, so that none can wait for
    another. Along these, a device learns only of the failures in its own process."""

    def branching(self) -> "Agreement":
        """Inside a `cond` or a `while`. Under `shard_map`, each device may take its own way."""
        manual = frozenset(jax.sharding.get_abstract_mesh().manual_axes)
        return dataclasses.replace(self, apart=manual)

    def can_skip(self, eqn: core.JaxprEqn) -> bool:
        """Whether all the devices that meet in `eqn` get the same answer."""
        return self.apart.isdisjoint(getattr(effect, "name", None) for effect in eqn.effects)

    def is_sound(self, arrays: Sequence[Any]) -> jax.Array:
        """Whether no copy had failed on any device when `arrays` were computed.

        If one had, the step will raise in every process.
        """
        site = self.arena.site("agreement", jax.typeof(calls.new_ticket()), 0, 0)
        ambient = jax.sharding.get_abstract_mesh()
        mesh = self.mesh if ambient.empty else ambient
        together = tuple(axis for axis in mesh.axis_names if axis not in self.apart)

        def ask(*digests: Any) -> Any:
            (failed,) = calls.has_failed_p.bind(calls.new_ticket(), *digests, site=site)
            return calls.note_failures_p.bind(jax.lax.psum(failed, together), site=site)[0]

        if axes := frozenset(mesh.axis_names) - frozenset(mesh.manual_axes):
            spec = PartitionSpec()
            ask = jax.shard_map(
                ask, mesh=mesh, in_specs=spec, out_specs=spec, axis_names=axes, check_vma=False
            )
        # The CPU's runtime orders work by the buffers that it reads, and not by barriers.
        return ask(*(_digest(array) for array in arrays if has_buffer(array))) == 0


def _digest(array: Any) -> jax.Array:
    if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    return jnp.any(array != 0)
