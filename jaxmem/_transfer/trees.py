"""`offload` and `reload`."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.experimental.layout import Format, Layout

from jaxmem._transfer import direct, programs, selfcheck, streams
from jaxmem._transfer.blocks import Block
from jaxmem._transfer.flights import Flight, Lane, Piece
from jaxmem._transfer.forms import Batch, Form, device_of, form_of
from jaxmem._transfer.host_array import HostArray, contents
from jaxmem._transfer.programs import Kind
from jaxmem._transfer.streams import Copy, CopyStream, Task, XlaCopy

_Members = tuple[list[Piece], list[Any], list[Kind]]


def require_concrete(leaf: Any, name: str) -> None:
    if isinstance(leaf, jax.core.Tracer):
        raise TypeError(
            f"{name} is being traced, and jaxmem.transfer copies only real arrays. Inside a step, "
            "offload with jaxmem.fit or jaxmem.checkpoint."
        )
    if isinstance(leaf, HostArray):
        contents(leaf)
    elif isinstance(leaf, jax.Array) and leaf.is_deleted():
        raise ValueError(f"{name} has been deleted or donated.")


def _flatten(
    tree: Any, stream: CopyStream | None
) -> tuple[list[Any], Any, dict[int, Form], streams.Queue]:
    """The leaves, their structure, the forms of the arrays by position, and the queue to use."""
    leaves, structure = jax.tree_util.tree_flatten(tree)
    forms, device = {}, None
    for at, leaf in enumerate(leaves):
        is_offloaded = isinstance(leaf, HostArray)
        if not (is_offloaded or isinstance(leaf, jax.Array)):
            continue
        if isinstance(leaf, jax.core.Tracer) or leaf.is_deleted():
            path, _ = jax.tree.leaves_with_path(tree)[at]
            require_concrete(leaf, f"tree{jax.tree_util.keystr(path)}")
        form = forms[at] = contents(leaf)[0] if is_offloaded else form_of(leaf)
        device = device or form.first_device
    return leaves, structure, forms, streams.queue_of(stream, device)


def _enlist(
    batches: dict[Batch, _Members], batch: Batch, block: Block, item: Any, kind: Kind
) -> None:
    if batch not in batches:
        batches[batch] = [], [], []
    pieces, items, kinds = batches[batch]
    pieces.append(Piece.whole(block))
    items.append(item)
    kinds.append(kind)


def _has_room_for_a_second(device: Any, nbytes: int) -> bool:
    """Whether to offload from a second copy on the device, which frees it to compute meanwhile.

    The caller may donate the original at any time, so the device cannot go on while that is read.
    """
    stats = device.memory_stats() or {}
    return 4 * nbytes < stats.get("bytes_limit", 0) - stats.get("bytes_in_use", 0)


def offload(tree: Any, *, stream: CopyStream | None = None) -> Task[Any]:
    """Copies the arrays of a pytree off their devices, without waiting for them.

    The source stays valid. It may be dropped, deleted or donated at once.

    Args:
      tree: any pytree. Leaves that are not JAX arrays on a device are passed through.
      stream: by default, that of the first array's first device.

    Returns:
      A task whose value is the same tree, with an offloaded array for each array. Read one with
      `np.asarray`, or `reload` it to compute on it.

    Raises:
      MemoryError: the stream's `host_budget` would be exceeded. Nothing was copied.
      OSError: there is no room in the spill folder or in pinned memory. Nothing was copied.
    """
    leaves, structure, forms, queue = _flatten(tree, stream)
    by_engine: list[int] = []
    by_xla: list[int] = []
    nbytes = 0
    for at, form in forms.items():
        if not (form.in_host_memory or isinstance(leaves[at], HostArray)):
            (by_engine if all(map(selfcheck.engine_works, form.devices)) else by_xla).append(at)
            nbytes += form.part_bytes * len(form.devices)

    with queue.lock:
        queue.require_room(nbytes)
        batches: dict[Batch, _Members] = {}
        for at in by_engine:
            form, blocks = forms[at], []
            for part, batch in zip(form.split(leaves[at]), form.batches, strict=True):
                blocks.append(Block(batch.device, form.part_bytes))
                _enlist(batches, batch, blocks[-1], part, form.part)
            leaves[at] = HostArray(form, blocks)
        copies: list[Copy] = []
        for batch, members in batches.items():
            copies.append(_store(queue.lane, batch, members))
            for piece in members[0]:
                queue.charge(piece.block, piece.nbytes)
        copies += _put(leaves, by_xla, "pinned_host")
        for at in by_xla:
            queue.charge(leaves[at], forms[at].part_bytes * len(forms[at].devices))
        return queue.task(functools.partial(structure.unflatten, leaves), copies)


def _store(lane: Lane, batch: Batch, members: _Members) -> Flight:
    pieces, arrays, kinds = members
    if batch.can_detach and (flight := direct.store(lane, pieces, arrays)):
        return flight
    nbytes = sum(piece.nbytes for piece in pieces)
    detached = batch.can_detach and _has_room_for_a_second(batch.device, nbytes)
    return lane.store(pieces, list(map(_row_major, arrays)), tuple(kinds), detached=detached)


def _row_major(array: Any) -> Any:
    """A block is in that order, and a program takes no other."""
    order = tuple(range(array.ndim))
    if array.ndim < 2 or array.format.layout.major_to_minor == order:
        return array
    with programs.neutral_context(device_of(array)):
        return jax.device_put(array, Format(Layout(order), array.sharding))


def reload(tree: Any, *, stream: CopyStream | None = None) -> Task[Any]:
    """Copies the offloaded arrays of a pytree back to their devices, without waiting for them.

    The offloaded arrays stay valid, and their own copies need not have ended.

    Args:
      tree: any pytree. Offloaded arrays, and JAX arrays in host memory, are copied. Other leaves
        are passed through.
      stream: by default, that of the first array's first device.

    Returns:
      A task whose value is the same tree, each array with the type and sharding that it had.
    """
    leaves, structure, forms, queue = _flatten(tree, stream)
    batches: dict[Batch, _Members] = {}
    by_engine, by_xla = [], []
    for at, form in forms.items():
        if isinstance(leaves[at], HostArray):
            for block, batch in zip(contents(leaves[at])[1], form.batches, strict=True):
                _enlist(batches, batch, block, at, form.part)
            leaves[at] = None
            by_engine.append(at)
        elif form.in_host_memory:
            by_xla.append(at)
    fetches: list[tuple[Any, ...]] = []

    def value() -> Any:
        parts: dict[int, list[Any]] = {at: [] for at in by_engine}
        for flight, arrays, positions, kinds, committed in fetches:
            for at, array in zip(positions, flight.join(arrays, kinds, committed), strict=True):
                parts[at].append(array)
        for at, found in parts.items():
            leaves[at] = forms[at].assemble(found)
        return structure.unflatten(leaves)

    with queue.lock:
        copies: list[Copy] = []
        for batch, (pieces, positions, kinds) in batches.items():
            flight, arrays = _fetch(queue.lane, batch, pieces, tuple(kinds))
            fetches.append((flight, arrays, positions, tuple(kinds), batch.committed))
            copies.append(flight)
        return queue.task(value, copies + _put(leaves, by_xla, "device"))


def _fetch(
    lane: Lane, batch: Batch, pieces: list[Piece], kinds: tuple[Kind, ...]
) -> tuple[Flight, list[Any]]:
    if batch.can_detach and (started := direct.fetch(lane, pieces, kinds, batch.committed)):
        return started
    program = programs.reload(batch.device, kinds, batch.can_detach, batch.committed)
    return lane.fetch(pieces, program, (), detached=batch.can_detach)


def _put(leaves: list[Any], positions: Sequence[int], memory_kind: str) -> list[Copy]:
    """Replaces some of `leaves` by XLA's copies of them."""
    if not positions:
        return []
    arrays = [leaves[at] for at in positions]
    shardings = [array.sharding.with_memory_kind(memory_kind) for array in arrays]
    results = jax.device_put(arrays, shardings, may_alias=False)
    for at, result in zip(positions, results, strict=True):
        leaves[at] = result
    return [XlaCopy(results)]
