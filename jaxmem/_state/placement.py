"""The state of a wrapped optimizer, and where each of its arrays lives."""

import copy
import math
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

HOST = "pinned_host"


class OffloadedState(NamedTuple):
    """Pickles name this class and `_unpickle`, so neither may move."""

    inner_state: Any

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickled `jax.Array` comes back on the device, where the state may not even fit.
        leaves, moved = [], []
        for leaf in jax.tree.leaves(self.inner_state):
            moved.append(isinstance(leaf, jax.Array) and is_offloaded(leaf))
            leaves.append(np.asarray(leaf) if moved[-1] else leaf)
        return _unpickle, (jax.tree.unflatten(jax.tree.structure(self.inner_state), leaves), moved)

    def __copy__(self) -> "OffloadedState":
        return OffloadedState(self.inner_state)

    def __deepcopy__(self, memo: Any) -> "OffloadedState":
        return OffloadedState(copy.deepcopy(self.inner_state, memo))


def _unpickle(inner_state: Any, moved: list[bool]) -> OffloadedState:
    leaves, structure = jax.tree.flatten(inner_state)
    place = _default_sharding().with_memory_kind(HOST)
    pairs = zip(leaves, moved, strict=True)
    return OffloadedState(
        jax.tree.unflatten(structure, [jax.device_put(x, place) if m else x for x, m in pairs])
    )


def _default_sharding() -> Any:
    return jax.numpy.zeros(()).sharding  # Which heeds `jax.default_device`.


def is_offloaded(leaf: Any) -> bool:
    """Counters, hyperparameters and random keys stay on the device."""
    is_key = jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.extended)
    return math.prod(leaf.shape) > 1 and not is_key


def shardings(state: Any, params: Any) -> Any:
    """Where each array of a new state goes: as its parameter is divided, or else whole.

    XLA would not find this by itself, since zeros do not depend on the parameters.
    """
    placed = {
        path: leaf
        for path, leaf in jax.tree.leaves_with_path(params)
        if getattr(leaf, "sharding", None) is not None
    }
    given = [leaf.sharding for leaf in placed.values()]
    meshes = [sharding.mesh for sharding in given if isinstance(sharding, NamedSharding)]
    whole = NamedSharding(meshes[0], PartitionSpec()) if meshes else None
    whole = whole or (given[0] if given else _default_sharding())

    def sharding(path: tuple[Any, ...], leaf: Any) -> Any:
        owners = (placed.get(path[start:]) for start in range(len(path) + 1))
        found = next((p.sharding for p in owners if p is not None and p.shape == leaf.shape), whole)
        typed = leaf.sharding
        if meshes and isinstance(typed, NamedSharding) and any(typed.spec):  # Explicit axes.
            found = found if found is not whole else NamedSharding(meshes[0], typed.spec)
        elif meshes and not isinstance(found, NamedSharding):
            found = whole
        return found.with_memory_kind(HOST if is_offloaded(leaf) else "device")

    return jax.tree.map_with_path(sharding, state)


def with_host_shardings(tree: Any) -> Any:
    """Places those shapes in `tree` that stand for offloaded state."""

    def place(leaf: Any) -> Any:
        if not isinstance(leaf, jax.ShapeDtypeStruct) or not is_offloaded(leaf):
            return leaf
        return leaf.update(sharding=(leaf.sharding or _default_sharding()).with_memory_kind(HOST))

    def is_state(node: Any) -> bool:
        return isinstance(node, OffloadedState)

    return jax.tree.map(
        lambda x: jax.tree.map(place, x) if is_state(x) else x, tree, is_leaf=is_state
    )
