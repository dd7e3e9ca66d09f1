"""Where a step's values lie. It takes compiles to learn that, so a stored plan carries it."""

from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxmem._graph.program import Program, Value
from jaxmem._graph.shardings import is_hidden


def encode(program: Program, outputs: Any, mesh: Mesh) -> dict[str, Any] | None:
    """None unless every sharding is a plain one over `mesh`."""
    values = [value for part in program.walk() for value in part.values()]
    found = {"values": [value.sharding for value in values], "outputs": jax.tree.leaves(outputs)}
    shown = [value.sharding for value in values if not is_hidden(value)]
    for sharding in (*shown, *found["outputs"]):
        if sharding is not None and not _is_plain(sharding, mesh):
            return None
    return {
        key: [s and [s.memory_kind, *s.spec] for s in shardings] for key, shardings in found.items()
    }


def _is_plain(sharding: Any, mesh: Mesh) -> bool:
    return (
        isinstance(sharding, NamedSharding)
        and sharding.mesh in (mesh, mesh.abstract_mesh)
        and not (sharding.spec.unreduced or sharding.spec.reduced)
    )


def decode(data: Any, program: Program, structure: Any, mesh: Mesh) -> Any:
    """Sets the shardings that the program's types do not give, and returns the outputs'."""

    def sharding(entry: list[Any], value: Value | None = None) -> NamedSharding:
        spec = (tuple(axes) if isinstance(axes, list) else axes for axes in entry[1:])
        own = value.aval.sharding.mesh if value and is_hidden(value) else mesh
        return NamedSharding(own, PartitionSpec(*spec), memory_kind=entry[0])

    values = [value for part in program.walk() for value in part.values()]
    decoded = [e and sharding(e, value) for e, value in zip(data["values"], values, strict=True)]
    for value, found in zip(values, decoded, strict=True):
        value.sharding = value.sharding or found
    return structure.unflatten(map(sharding, data["outputs"]))
