"""Lets plain `jax.jit` compile for an H100 that is not in the machine."""

from typing import Any

import jax

import jaxmem


def h100s(count: int) -> Any:
    """An array of so many cards, for a mesh."""
    split = jax.NamedSharding(jax.sharding.AbstractMesh((count,), ("all",)), jax.P("all"))
    shape = jax.ShapeDtypeStruct((count,), "int32", sharding=split)
    return _placed(shape, f"h100x{count}").mesh.devices


def on_h100(shapes: Any) -> Any:
    """The same shapes, placed on the card."""
    sharding = _placed(jax.ShapeDtypeStruct((), "int32"), "h100")
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), shapes)


def _placed(shape: jax.ShapeDtypeStruct, target: str) -> Any:
    """The sharding that the target gives such an argument."""
    probe = jaxmem.fit(lambda x: x + 1, target=target).lower(shape)
    (sharding,), _ = probe.compile().input_shardings
    return sharding
