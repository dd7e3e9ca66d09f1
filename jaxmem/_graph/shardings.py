"""Finds how each value is spread over the devices, since a budget is for one device."""

from typing import Any

from jax.sharding import NamedSharding

from jaxmem._graph.program import Program, Value

Split = list[tuple[str, ...]]
"""For each axis of an array, the mesh axes that split it."""


def from_types(program: Program) -> None:
    """Explicit sharding is part of a value's type."""
    for part in program.walk():
        for value in part.values():
            if value.is_array:
                mesh = value.aval.sharding.mesh
                if mesh.explicit_axes and not mesh.auto_axes:
                    value.sharding = value.aval.sharding


def split_of(value: Value) -> Split:
    given = value.sharding.spec.partitions if isinstance(value.sharding, NamedSharding) else ()
    entries = [*given, *[None] * value.aval.ndim][: value.aval.ndim]
    return [(entry,) if isinstance(entry, str) else entry or () for entry in entries]


def is_hidden(value: Value) -> bool:
    """Whether it is in a `shard_map` that leaves some axes automatic."""
    mesh = value.aval.sharding.mesh if value.is_array else None
    return bool(mesh and mesh.manual_axes and mesh.auto_axes)


def hides_any(program: Program) -> bool:
    return any(is_hidden(value) for part in program.walk() for value in part.values())


def is_placed(value: Value) -> bool:
    """Whether a copy can address one device's part of the value, in a step on several."""
    mesh = value.aval.sharding.mesh
    is_local = not mesh.empty and len(mesh.manual_axes) == len(mesh.axis_names)
    return is_local or isinstance(value.sharding, NamedSharding)


def mesh_of(program: Program) -> Any:
    """The mesh of a step that has placed values."""
    for part in program.walk():
        meshes = [node.eqn.params["mesh"] for node in part.nodes if node.name == "shard_map"]
        meshes += [v.sharding.mesh for v in part.values() if isinstance(v.sharding, NamedSharding)]
        if meshes:
            return meshes[0]
    raise AssertionError("no value of the step has a mesh")
