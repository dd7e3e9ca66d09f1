"""Lets plain `jax.jit` compile for an H100 that is not in the machine."""

from typing import Any

import jax

import jaxmem


def h100s(count: int) -> Any:
    """An array of so many cards, for a mesh."""
    split = jax.NamedSharding(jax.sharding.AbstractMesh((count,), ("all",)), jax.P("all"))
    shape = jax.ShapeDtypeStruct((count,), "int32", sharding=split)
    probe = jaxmem.fit(lambda x: x + 1, target=f"h100x{count}").lower(shape)
    (sharding,), _ = probe.compile().input_shardings
    return sharding.mesh.devices


def on_h100(shapes: Any) -> Any:
    """The same shapes, placed on the card."""
    probe = jaxmem.fit(lambda x: x + 1, target="h100").lower(jax.ShapeDtypeStruct((), "int32"))
    (sharding,), _ = probe.compile().input_shardings
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), shapes)
