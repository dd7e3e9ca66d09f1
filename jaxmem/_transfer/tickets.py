"""The route for code that the user goes on to transform. `ffi/parcels.h` describes its calls."""

import concurrent.futures
import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.interpreters import batching, mlir

from jaxmem import _compat
from jaxmem._transfer import native, selfcheck
from jaxmem._transfer.routes import DevicePutRoute, Place, Route, on_shards


def _define(name: str, result: Callable[..., Any], *, aliased: bool) -> core.Primitive:
    lowering = jax.ffi.ffi_lowering(
        f"jaxmem_parcel_{name}",
        has_side_effect=True,
        operand_output_aliases={0: 0} if aliased else {},
    )

    def lower(ctx: mlir.LoweringRuleContext, *operands: Any, **_: Any) -> Any:
        for platform in ctx.module_context.platforms:
            native.register(platform)
        return lowering(ctx, *operands, site=np.zeros(6, np.int64))

    primitive = core.Primitive(f"jaxmem_parcel_{name}")
    primitive.def_abstract_eval(result)
    mlir.register_lowering(primitive, lower)
    return primitive


def _ticket_for(x: Any) -> Any:
    # Each device has its own number, also where the type says that all hold the same.
    ticket = jax.typeof(np.uint32(0))
    sharding = x.sharding.update(spec=jax.P())
    return ticket.update(sharding=sharding, manual_axis_type=x.manual_axis_type)


_store_start_p = _define("store_start", lambda x: x, aliased=True)
_store_done_p = _define("store_done", _ticket_for, aliased=False)
_fetch_start_p = _define("fetch_start", lambda ticket, *after, aval: aval, aliased=False)
_fetch_done_p = _define("fetch_done", lambda x: x, aliased=True)


# Under `vmap` the whole batch is one parcel, with the batch first, and each example has its ticket.
def _batch_start(operands: Sequence[Any], axes: Sequence[int]) -> tuple[Any, int]:
    return _store_start_p.bind(jnp.moveaxis(operands[0], axes[0], 0)), 0


def _batch_done(operands: Sequence[Any], axes: Sequence[int]) -> tuple[Any, int]:
    return jax.lax.broadcast(_store_done_p.bind(*operands), (operands[0].shape[axes[0]],)), 0


def _batch_fetch(operands: Sequence[Any], axes: Sequence[Any], *, aval: Any) -> tuple[Any, Any]:
    ticket, *after = operands
    if axes[0] is None:
        return _fetch_start_p.bind(*operands, aval=aval), None
    whole = core.unmapped_aval(ticket.shape[axes[0]], 0, aval)
    return _fetch_start_p.bind(jnp.take(ticket, 0, axes[0]), *after, aval=whole), 0


batching.primitive_batchers[_store_start_p] = _batch_start
batching.primitive_batchers[_store_done_p] = _batch_done
batching.primitive_batchers[_fetch_start_p] = _batch_fetch
batching.primitive_batchers[_fetch_done_p] = lambda xs, axes: (_fetch_done_p.bind(*xs), axes[0])


class TicketRoute:
    """Through the copy engine, with a ticket that names the value wherever JAX carries it."""

    tickets_hold_values, stacks_bare = True, False

    def __init__(self) -> None:
        self._avals: dict[Hashable, Any] = {}
        self.after: list[Any] = []
        """Fetches wait for these scalars."""

    def store_start(self, x: Any, earlier: Any, place: Place) -> tuple[Any, Any]:
        def start(shard: Any) -> list[Any]:
            self._avals[place.key] = jax.typeof(shard)
            return [_store_start_p.bind(shard)]

        return on_shards(start, place, "x", "x")(x)[0], None

    def store_done(self, x: Any, flight: Any, place: Place) -> Any:
        return on_shards(lambda shard: [_store_done_p.bind(shard)], place, "x", "t")(x)[0]

    def fetch_start(self, ticket: Any, place: Place) -> Any:
        def start(*scalars: Any) -> list[Any]:
            return [_fetch_start_p.bind(*scalars, aval=self._avals[place.key])]

        return on_shards(start, place, "t" * (1 + len(self.after)), "x")(ticket, *self.after)[0]

    def fetch_done(self, flight: Any, place: Place) -> tuple[Any, Any]:
        return on_shards(lambda shard: [_fetch_done_p.bind(shard)], place, "x", "x")(flight)[
            0
        ], None


def route_for(avals: Sequence[Any]) -> Route:
    """The engine, unless it does not work here or the types do not show each device's shard."""
    is_auto = any(aval.sharding.mesh.auto_axes and aval.sharding.mesh.size > 1 for aval in avals)
    # The check runs programs. Only a new thread is outside the caller's traces and named axes.
    with concurrent.futures.ThreadPoolExecutor(1) as outside:
        works = not is_auto and all(outside.map(selfcheck.engine_works, jax.local_devices()[:1]))
    return TicketRoute() if works else DevicePutRoute()


@contextlib.contextmanager
def holding_back(route: Route, cotangents: Sequence[Any]) -> Iterator[None]:
    """Where barriers do not last, makes the fetches wait for a cotangent by reading it."""
    arrays = [c for c in cotangents if c.size and c.dtype != jax.dtypes.float0]
    is_whole = all(not any(jax.typeof(array).sharding.spec.partitions) for array in arrays[:1])
    if not (isinstance(route, TicketRoute) and _compat.barrier_options(jax.default_backend())):
        yield
        return
    route.after = [array[(0,) * array.ndim] for array in arrays[:1] if is_whole]
    try:
        yield
    finally:
        route.after = []  # The route outlives these tracers.
