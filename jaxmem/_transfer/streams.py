"""Streams of copies, and the tasks that stand for them."""

import contextlib
import dataclasses
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, TypeVar

import jax

from jaxmem._transfer.flights import Flight, Lane
from jaxmem._units import format_bytes, parse_size

T = TypeVar("T")


def is_ready(array: Any) -> bool:
    """False for an array that has been deleted, on which JAX's own method may crash."""
    if array.is_deleted():
        return False
    is_key = jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
    data: Any = jax.random.key_data(array) if is_key else array
    return data.is_ready()


class XlaCopy:
    """A copy that XLA makes, known by its results. It keeps none of them alive."""

    def __init__(self, results: Iterable[Any]) -> None:
        self._results = [weakref.ref(result) for result in results]

    def _live(self) -> list[Any]:
        results = (reference() for reference in self._results)
        return [result for result in results if result is not None and not result.is_deleted()]

    def done(self) -> bool:
        return all(map(is_ready, self._live()))

    def wait(self) -> None:
        jax.block_until_ready(self._live())

    def finish(self) -> None:
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            self.wait()


Copy = Flight | XlaCopy


class Task(Generic[T]):
    """A copy that has been queued. Dropping the task does not cancel it."""

    __module__ = "jaxmem.transfer"

    def __init__(
        self, value: Callable[[], T], copies: Sequence[Copy], earlier: Sequence[Copy]
    ) -> None:
        self._make_value: Callable[[], T] | None = value
        self._copies, self._earlier = copies, earlier
        self._lock = threading.Lock()

    @property
    def value(self) -> T:
        """The result, at once. Whatever uses it waits for the copy on the device.

        Work that is dispatched before `value` is first read overlaps with a reload, so read it as
        late as you can.
        """
        with self._lock:
            if self._make_value is not None:
                self._value, self._make_value = self._make_value(), None
            return self._value

    def wait(self) -> T:
        """Blocks until this copy and the earlier ones of its stream have ended. Returns `value`.

        Raises:
          jax.errors.JaxRuntimeError: the copy failed, or the computation of its source did.
        """
        for copy in (*self._earlier, *self._copies[1:]):  # All end before any raises.
            copy.finish()
        for copy in self._copies:
            copy.wait()
        return self.value

    def done(self) -> bool:
        """Whether `wait` would return, or raise, without waiting for a copy."""
        return all(copy.done() for copy in (*self._copies, *self._earlier))


class CopyStream:
    """A queue of copies, which finish in the order in which they were queued.

    Copies on different streams may overlap. A stream serves any device and any thread.

    Args:
      host_budget: the most that the values offloaded on this stream may hold at once, as bytes or
        a size. An `offload` that would exceed it raises `MemoryError`, and copies nothing.
    """

    __module__ = "jaxmem.transfer"

    def __init__(self, *, host_budget: int | float | str | None = None) -> None:
        budget = None if host_budget is None else parse_size(host_budget, "host_budget")
        self._queue = Queue(budget)

    def synchronize(self) -> None:
        """Blocks until the copies queued so far have ended. Their tasks report any failure."""
        self._queue.finish()


@dataclasses.dataclass(eq=False)
class Queue:
    """The inside of a stream. Its lock is held while a copy is being queued."""

    host_budget: int | None
    lane: Lane = dataclasses.field(default_factory=Lane)
    lock: threading.RLock = dataclasses.field(default_factory=threading.RLock)
    _pending: tuple[Copy, ...] = ()
    _charges: list[tuple[weakref.ref[Any], int]] = dataclasses.field(default_factory=list)

    def task(self, value: Callable[[], T], copies: Sequence[Copy]) -> Task[T]:
        earlier = [copy for copy in self._pending if not copy.done()]
        self._pending = (*earlier, *copies)
        return Task(value, copies, earlier)

    def finish(self) -> None:
        for copy in self._pending:
            copy.finish()

    def require_room(self, nbytes: int) -> None:
        if self.host_budget is None or self._held() + nbytes <= self.host_budget:
            return
        self.lane.finish()  # A value that was dropped holds its space until its copies end.
        if (held := self._held()) + nbytes > self.host_budget:
            raise MemoryError(
                f"Offloading {nbytes:_} bytes ({format_bytes(nbytes)}) would exceed the stream's "
                f"host_budget of {self.host_budget:_}, of which {held:_} are in use. Nothing was "
                "copied. Drop some offloaded values, or raise the budget."
            )

    def charge(self, holder: Any, nbytes: int) -> None:
        """Counts `nbytes` against the budget for as long as `holder` lives."""
        if self.host_budget is not None:
            self._charges.append((weakref.ref(holder), nbytes))

    def _held(self) -> int:
        self._charges = [charge for charge in self._charges if charge[0]() is not None]
        return sum(nbytes for _, nbytes in self._charges)


_defaults: dict[Any, CopyStream] = {}


def default_for(device: Any) -> CopyStream:
    return _defaults.get(device) or _defaults.setdefault(device, CopyStream())


def queue_of(stream: CopyStream | None, device: Any) -> Queue:
    if stream is None:
        return default_for(device)._queue
    if not isinstance(stream, CopyStream):
        raise TypeError(f"stream must be a jaxmem.transfer.CopyStream or None, but is {stream!r}.")
    return stream._queue
