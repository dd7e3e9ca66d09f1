"""Copies that Python starts itself. On a CPU, that saves a dispatch and waking XLA's threads.

Such a copy needs its array and its block to be ready, and `Kind.can_detach`. XLA learns of it only
if something has to wait for it on the device.
"""

import concurrent.futures
import time
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxmem._transfer import flights, native, programs
from jaxmem._transfer.flights import Flight, Lane, Piece
from jaxmem._transfer.programs import Kind

_MOST_HELD_BYTES = 64 << 20
"""A program that is given a held array to donate writes to a copy of it, which takes memory."""

_SWEEP_SECONDS = 0.005

_Buffers = Sequence[tuple[int, int]]  # The address and the length of each.


def is_offered(device: Any) -> bool:
    return device.platform == "cpu"


def store(lane: Lane, pieces: Sequence[Piece], arrays: Sequence[Any]) -> Flight | None:
    """None if the copy has to go through a program."""
    if not _suits(pieces):
        return None
    views, buffers, total = [], [], 0
    for array in arrays:
        if (view := _hold(array)) is None:
            return None
        views.append(view)
        buffers.append((array.unsafe_buffer_pointer(), view.nbytes))
        total += view.nbytes
    if total > _MOST_HELD_BYTES:
        return None
    return _start(lane, pieces, False, views, buffers)


def fetch(
    lane: Lane, pieces: Sequence[Piece], kinds: tuple[Kind, ...], committed: bool
) -> tuple[Flight, list[Any]] | None:
    """Of whole blocks into new arrays, which must pass through the flight's `join`. Or None."""
    if not _suits(pieces):
        return None
    arrays = programs.blank(pieces[0].block.device, kinds, committed)()
    buffers = []
    for at, array in enumerate(arrays):
        if not array.is_ready():
            return None
        buffers.append((array.unsafe_buffer_pointer(), pieces[at].nbytes))
    return _start(lane, pieces, True, arrays, buffers), arrays


def _start(
    lane: Lane, pieces: Sequence[Piece], is_fetch: bool, kept: Sequence[Any], buffers: _Buffers
) -> Flight:
    try:
        return _DirectFlight(pieces, True).start(lane, is_fetch, kept, buffers)
    finally:
        _Sweeper.has_news = True
        if not _Sweeper.is_awake:
            _Sweeper.wake()


def _suits(pieces: Sequence[Piece]) -> bool:
    if not is_offered(pieces[0].block.device):
        return False
    for block, _, _, _ in pieces:
        write, copy = block.last_write, block.last_copy
        if write is not None and not write.has_succeeded():
            return False
        # The engine orders a block's copies once they have started, which a program may not have.
        if not (copy is None or isinstance(copy, _DirectFlight) or copy.has_succeeded()):
            return False
    return True


def _hold(array: Any) -> memoryview | np.ndarray | None:
    """A view that keeps the array's bytes as they are, even if it is deleted or donated."""
    try:
        if not array.is_ready():
            return None
        view = memoryview(array)
        return view if view.c_contiguous else None
    except BufferError:  # The buffer protocol knows few dtypes. And the array may have failed.
        pass
    try:
        values = np.asarray(array)
    except jax.errors.JaxRuntimeError:
        return None
    is_view = values.ctypes.data == array.unsafe_buffer_pointer()
    return values if is_view and values.flags.c_contiguous else None


class _DirectFlight(Flight):
    def start(self, lane: Lane, is_fetch: bool, kept: Sequence[Any], buffers: _Buffers) -> Flight:
        """Its memory is held before the copy starts, so a Ctrl-C may come anywhere."""
        fields: list[int] = []
        with self._settling:
            self._register(lane, kept)
            for at, piece in enumerate(self._pieces):
                fields += (piece.block.handle, *piece[1:], *buffers[at])
                if not is_fetch:
                    piece.block.last_write = self
            native.start(self._device, self._ticket.address, lane.number, is_fetch, fields)
        return self

    def end_token(self) -> Any:
        with flights.interrupts_deferred(), self._joining:
            if self._token is None and not self._arrived:
                program = programs.in_place("join", self._device, (), False)
                (self._token,) = program(self._ticket.array, self._ticket.array)
            return self._token

    def done(self) -> bool:
        """If so, it lets go of its memory too."""
        if self._settled:
            return True
        with self._joining:  # The ticket is this flight's until it has arrived.
            if not self._arrived and native.is_running(self._device, self._ticket.address):
                return False
            if (token := self._token) is not None and not token.is_ready():
                return False
        self.settle()
        return True


def _unsettled() -> list[Flight]:
    return [flight for flight in flights.unsettled() if isinstance(flight, _DirectFlight)]


class _Sweeper:
    """Settles the copies that no one waits for. Waking it for each would cost more than many do."""

    is_awake = False
    has_news = False
    """Whether a copy has started since the last sweep, even one that is settled by now."""
    # Python waits for this thread at exit, so no copy outlives its memory.
    _thread = concurrent.futures.ThreadPoolExecutor(1, "jaxmem-sweeper")

    @classmethod
    def wake(cls) -> None:
        try:
            with flights.interrupts_deferred():
                cls._thread.submit(cls._sweep)
        except RuntimeError:  # Python is exiting, and starts no more work on threads.
            for flight in _unsettled():
                flight.finish()

    @classmethod
    def _sweep(cls) -> None:
        cls.is_awake = True
        try:
            while cls.has_news or _unsettled():
                cls.has_news = False
                time.sleep(_SWEEP_SECONDS)
                for flight in _unsettled():
                    flight.done()
        finally:
            cls.is_awake = False
        if _unsettled():  # It started just now, and counted on this sweep.
            cls.wake()
