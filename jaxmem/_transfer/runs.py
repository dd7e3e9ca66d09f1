"""Keeps track of the offloading steps that are running, so that each finds its space waiting.

XLA runs one thread's steps one after another, so they share an arena. It tells no one when a step
fails, and the failed step's arena would stay lent for ever.
"""

import collections
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax

from jaxmem._transfer import agreement, calls, native, selfcheck, streams

_lock = threading.Lock()
_busy: dict["Runs", Hashable] = {}  # With the queue of XLA's in which their runs are.


def _jaxmem_step_ended(result: Any) -> bool:
    return True


_end_of = jax.jit(_jaxmem_step_ended, keep_unused=True)
"""Gives an array that is ready, or failed, when its operand is, and that no one else can donate."""


def _failed_copy(reason: str) -> Exception:
    return jax.errors.JaxRuntimeError(
        f"jaxmem's copy engine: {reason}. The step has failed, and any arguments that were donated "
        "to it are gone: restore them before the next step."
    )


class Runs:
    """The runs of one compiled step, which holds `nbytes` off each of `devices`."""

    def __init__(self, jaxpr: Any, devices: Sequence[Any], nbytes: int) -> None:
        program = calls.program_of(jaxpr)
        assert program is not None
        self._program, self._nbytes = program, nbytes
        self._devices = [d for d in devices if d.process_index == jax.process_index()]
        # The results are held back until the step is known to be sound.
        self._postpones = agreement.is_needed(devices)
        self._lock = threading.Lock()
        self._ends: collections.deque[Any] = collections.deque()
        self._last_result: Callable[[], Any] | None = lambda: None
        self._failed = False

    def launch(self, run: Callable[[], Any]) -> Any:
        """Reserves the space, then calls `run`. An `OSError` comes before `run` is called."""
        # On a CPU, programs for several devices have a queue of their own.
        queue = threading.get_native_id(), len(self._devices) > 1
        collect()
        with self._lock:
            # Two threads' runs would overlap, and hold twice what the budgets allow.
            is_overlapping = _busy.get(self, queue) != queue
            if is_overlapping or self._failed or self._postpones or self._has_ended():
                self._collect(wait=True)
            self._reserve(queue)
            for device in self._devices if self._postpones else ():
                native.begin_postponing(device, self._program)
            try:
                results = run()
            except Exception as failure:
                self._failed = True
                if error := self._collect(wait=True):
                    raise _failed_copy(error) from failure
                raise
            arrays = (leaf for leaf in jax.tree.leaves(results) if isinstance(leaf, jax.Array))
            if (first := next(arrays, None)) is not None:
                self._ends.append(_end_of(first))
                try:
                    self._last_result = weakref.ref(first)
                except TypeError:  # An unreduced array takes none, so the next call always waits.
                    self._last_result = None
            # On a GPU a failed step's copies may be writing to memory that XLA has freed.
            if error := self._collect(wait=self._postpones):
                raise _failed_copy(error)
            return results

    def finish(self) -> None:
        """Waits for the runs, and takes back the space of those that failed."""
        with self._lock:
            self._collect(wait=True)

    def _has_ended(self) -> bool:
        """The caller can see a run fail a moment before its end is ready."""
        if self._last_result is None:
            return True
        result = self._last_result()
        return bool(self._ends) and result is not None and streams.is_ready(result)

    def _reserve(self, queue: Hashable) -> None:
        with _lock:
            _busy[self] = queue
            for device in self._devices:
                sharing = [runs for runs in _busy if device in runs._devices]
                nbytes = max(runs._nbytes for runs in sharing)
                selfcheck.reserve(device, nbytes, len({_busy[runs] for runs in sharing}))

    def _collect(self, *, wait: bool) -> str | None:
        """Forgets the runs that have ended. Returns the error that was postponed, if any."""
        while self._ends and (wait or self._ends[0].is_deleted() or self._ends[0].is_ready()):
            try:
                if not self._ends[0].is_deleted():
                    self._ends[0].block_until_ready()
            except jax.errors.JaxRuntimeError:
                self._failed = True
            self._ends.popleft()
        if self._ends:
            return None
        for device in self._devices if self._failed else ():
            native.abandon(device, self._program)
        self._failed = False
        with _lock:
            _busy.pop(self, None)
        errors = [native.end_postponing(d, self._program) for d in self._devices if self._postpones]
        # The devices that only heard of a failure all say the same, which is not the cause.
        return min(filter(None, errors), key=lambda error: "another device" in error, default=None)


def collect() -> None:
    """Takes back the space of the steps that have failed. It waits for none that is running."""
    with _lock:
        busy = list(_busy)
    for runs in busy:
        if runs._lock.acquire(blocking=False):
            try:
                runs._collect(wait=False)
            finally:
                runs._lock.release()
