"""One job of the engine, from its launch until it lets go of its memory.

A job is held or detached. A held job's program ends when the copy does, so XLA guards its arrays,
but the device's later work waits too. A detached job's program ends at once, and its arrays stay
here, out of the caller's reach, until the copy has ended or the device has been told to wait.
"""

import collections
import concurrent.futures
import contextlib
import itertools
import signal
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmem._transfer import native, programs
from jaxmem._transfer.blocks import Block
from jaxmem._transfer.programs import Kind, Program


class Piece(NamedTuple):
    """What is copied between one array and its block, in bytes."""

    block: Block
    block_offset: int
    array_offset: int
    nbytes: int

    @classmethod
    def whole(cls, block: Block) -> "Piece":
        return cls(block, 0, 0, block.nbytes)


class _Ticket:
    """A small array whose address names a job."""

    def __init__(self, device: Any) -> None:
        with programs.neutral_context(device):
            self.array = jax.device_put(np.int32(0))
        self.address = self.array.unsafe_buffer_pointer()


_idle_tickets: dict[Any, list[_Ticket]] = collections.defaultdict(list)
_idle_lanes: list[int] = []
_new_lanes = itertools.count()
_unsettled: set["Flight"] = set()


def unsettled() -> set["Flight"]:
    return _unsettled.copy()


def finish_all(device: Any) -> None:
    """Waits until the jobs launched so far on `device` have let go of their memory."""
    for flight in unsettled():
        if flight._device == device:
            flight.finish()


def _take_ticket(device: Any) -> _Ticket:
    try:
        while (ticket := _idle_tickets[device].pop()).array.is_deleted():
            pass  # Some people free memory by deleting all of `jax.live_arrays()`.
    except IndexError:
        return _Ticket(device)
    return ticket


class Lane:
    """One of the engine's streams on each device, and a thread that tidies up after its jobs."""

    def __init__(self) -> None:
        try:
            self.number = _idle_lanes.pop()
        except IndexError:
            self.number = next(_new_lanes)
        weakref.finalize(self, _idle_lanes.append, self.number)
        # Python waits for this thread at exit, so no copy outlives its memory.
        self.tidier = concurrent.futures.ThreadPoolExecutor(1, "jaxmem-copies")

    def finish(self) -> None:
        """Waits until the jobs launched so far have let go of their memory."""
        for flight in unsettled():
            if flight._lane == self.number:
                flight.finish()

    def store(
        self,
        pieces: Sequence[Piece],
        arrays: Sequence[Any],
        kinds: tuple[Kind, ...],
        *,
        detached: bool,
    ) -> "Flight":
        device = pieces[0].block.device
        program = programs.offload(device, kinds, detached, arrays[0].committed)
        with interrupts_deferred():
            flight = Flight(pieces, detached)
            flight.launch(self, program, arrays)
            for piece in pieces:
                piece.block.last_write = flight
        return flight

    def fetch(
        self, pieces: Sequence[Piece], program: Program, into: Sequence[Any], *, detached: bool
    ) -> tuple["Flight", list[Any]]:
        """If `detached`, the arrays must pass through the flight's `join` before they are used."""
        with interrupts_deferred():
            flight = Flight(pieces, detached)
            return flight, flight.launch(self, program, into)


class Flight:
    def __init__(self, pieces: Sequence[Piece], detached: bool) -> None:
        self._device, self._pieces, self._detached = pieces[0].block.device, pieces, detached
        self._ticket = _take_ticket(self._device)
        self._lane: int | None = None
        self._token: Any = None
        self._kept: Sequence[Any] = ()
        self._error: str | None = None
        self._arrived = self._settled = False
        self._joining, self._settling = threading.Lock(), threading.Lock()

    def launch(self, lane: Lane, program: Program, arrays: Sequence[Any]) -> list[Any]:
        blocks = [piece.block for piece in self._pieces]
        records = [(piece.block.handle, *piece[1:]) for piece in self._pieces]
        after = self._after(blocks)
        native.submit(self._device, self._ticket.address, lane.number, self._detached, records)
        try:
            self._token, *results = program(self._ticket.array, after, *arrays)
        except Exception:
            self.settle()
            raise
        self._register(lane, results if self._detached else ())
        try:
            lane.tidier.submit(self.settle)
        except RuntimeError:  # Python is exiting, and starts no more work on threads.
            self.settle()
        return results

    def _register(self, lane: Lane, kept: Sequence[Any]) -> None:
        self._lane, self._kept = lane.number, kept
        _unsettled.add(self)
        for piece in self._pieces:
            piece.block.last_copy = self

    def end_token(self) -> Any:
        """What a program waits for before it reads what this wrote. None if it need not wait."""
        return self._token

    def has_succeeded(self) -> bool:
        return self._settled and self._error is None

    def _after(self, blocks: Sequence[Block]) -> Any:
        """A token for the earlier copies of these blocks. It fails if their contents are bad."""
        writes = {block.last_write for block in blocks if block.last_write}
        reads = {block.last_copy for block in blocks if block.last_copy} - writes
        found = [*(flight.end_token() for flight in writes), *(flight._token for flight in reads)]
        tokens = [token for token in found if token is not None]
        for flight in writes:
            flight._raise_error()
        token = tokens.pop() if tokens else self._ticket.array
        for other in tokens:
            (token,) = programs.both(self._device)(token, other)
        return token

    def join(self, arrays: list[Any], kinds: tuple[Kind, ...], committed: bool) -> list[Any]:
        """Makes a detached fetch's arrays safe to use, without blocking."""
        if self._detached and not self._arrived:
            program = programs.in_place("join", self._device, kinds, committed)
            with interrupts_deferred(), self._joining:
                if not self._arrived:
                    after = self._ticket.array if self._token is None else self._token
                    self._token, *joined = program(self._ticket.array, after, *arrays)
                    arrays[:] = joined
                    self._detached, self._kept = False, ()
                    return arrays
        self._raise_error()
        return arrays

    def done(self) -> bool:
        with self._joining:
            return self._arrived or (not self._detached and self._token.is_ready())

    def wait(self) -> None:
        self.finish()
        self._raise_error()

    def finish(self) -> None:
        """Waits, whether the copy succeeds or not."""
        if (token := self._token) is not None:
            with contextlib.suppress(jax.errors.JaxRuntimeError):
                token.block_until_ready()  # The long wait, which Ctrl-C can end.
        self.settle()

    def settle(self) -> None:
        """Waits for the copy, then lets go of all that it used. After a Ctrl-C, call it again."""
        with self._settling:
            if self._settled:
                return
            if not self._arrived:
                self._wait_for_program()
                try:
                    native.wait_for(self._device, self._ticket.address)
                except OSError as error:
                    self._error = self._error or f"jaxmem's copy engine: {error}."
                with self._joining:
                    self._arrived = True
            self._wait_for_program()  # A join may have been launched meanwhile.
            self._token, self._pieces, self._kept = None, (), ()
            native.forget(self._device, self._ticket.address)
            _unsettled.discard(self)
            self._settled = True
            _idle_tickets[self._device].append(self._ticket)

    def _wait_for_program(self) -> None:
        try:
            if self._token is not None:
                self._token.block_until_ready()
        except jax.errors.JaxRuntimeError as error:
            self._error = self._error or str(error)

    def _raise_error(self) -> None:
        if self._error is not None:
            raise jax.errors.JaxRuntimeError(self._error)


@contextlib.contextmanager
def interrupts_deferred() -> Iterator[None]:
    """A Ctrl-C just after a launch would drop the arrays that the copy is writing to."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or not callable(handler := signal.getsignal(signal.SIGINT)):
        yield
        return
    caught: list[Any] = []
    signal.signal(signal.SIGINT, lambda *args: caught.append(args))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if caught:
            handler(*caught[0])
