"""Mends results in host memory that JAX labels as device memory.

`jax.jit` does that on a mesh with both `Auto` and `Explicit` axes, to a result that no automatic
axis divides, unless `out_shardings` places it. The next step then fails, or keeps it on the device.
"""

import warnings
from typing import Any

import jax

from jaxmem import _compat
from jaxmem._state import host, placement


def out_shardings(traced: jax.stages.Traced, compiled: jax.stages.Compiled) -> Any:
    """Those with which to compile the step again. None if its labels are right."""
    tree = _compat.output_shardings(compiled)
    given = jax.tree.leaves(tree)
    if not any(map(_is_mixed, given)):
        return None
    results = _compat.open_jaxpr(traced.lojax.jaxpr)[0].outvars
    spaces = [getattr(result.aval, "memory_space", None) for result in results]  # Tokens have none.
    mended = [
        sharding.with_memory_kind(placement.HOST) if space == jax.memory.Space.Host else sharding
        for sharding, space in zip(given, spaces, strict=True)
    ]
    return None if mended == given else jax.tree.unflatten(jax.tree.structure(tree), mended)


def relabel(array: jax.Array) -> jax.Array:
    """The same buffers, labelled with the memory that they are in."""
    if isinstance(array, jax.core.Tracer) or not _may_be_mislabelled(array):
        return array
    shards = [shard.data for shard in array.addressable_shards]
    sharding = array.sharding.with_memory_kind(shards[0].sharding.memory_kind)
    return jax.make_array_from_single_device_arrays(array.shape, sharding, shards)


def warn_if_on_device(state: Any) -> None:
    """A trace cannot give its caller's `jax.jit` the shardings, but the next one sees the harm."""
    if any(map(_may_be_mislabelled, jax.tree.leaves(state))):
        warnings.warn(
            "The state of offload_state arrived as device memory. On a mesh with both Auto and "
            "Explicit axes, jax.jit returns it so. Use jaxmem.fit, or give jax.jit the state's "
            "shardings in out_shardings.",
            stacklevel=2,
        )


def _may_be_mislabelled(leaf: Any) -> bool:
    aval = jax.typeof(leaf)
    return _is_mixed(aval.sharding) and placement.is_offloaded(aval) and not host.is_on_host(leaf)


def _is_mixed(sharding: Any) -> bool:
    mesh = getattr(sharding, "mesh", None)
    return mesh is not None and bool(mesh.auto_axes and mesh.explicit_axes)
