"""The engine's calls as JAX primitives. `ffi/handlers.cc` describes them."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jax.interpreters import mlir

from jaxmem import _compat

_program_ids = itertools.count()


@dataclasses.dataclass(frozen=True, eq=False)
class Site:
    """A stack of slots that one place in a program stores to. See `ffi/engine.h`."""

    arena: "Arena"
    aval: Any  # Of one device's part of the value.
    offset: int
    slot_bytes: int
    slots: int
    blank_after: int


class Arena:
    """The layout of one program's space off the device. It grows as the program is traced."""

    def __init__(self) -> None:
        self.id = next(_program_ids)
        self.nbytes = 0
        self._sites: dict[Hashable, Site] = {}

    def site(self, key: Hashable, aval: Any, slots: int, blank_after: int) -> Site:
        """The site called `key`. JAX may trace a loop's body twice, which takes no more space."""
        if key not in self._sites:
            slot_bytes = math.prod(aval.shape) * aval.dtype.itemsize
            self._sites[key] = Site(self, aval, self.nbytes, slot_bytes, slots, blank_after)
            self.nbytes += slots * slot_bytes
        return self._sites[key]

    def __getitem__(self, key: Hashable) -> Site:
        return self._sites[key]


def program_of(jaxpr: Any) -> int | None:
    """The id under which the engine knows a traced step's runs. None if it makes no copy."""
    for eqn in _compat.all_equations(_compat.open_jaxpr(jaxpr)[0].eqns):
        if eqn.primitive is store_start_p:
            return eqn.params["site"].arena.id
    return None


def new_ticket() -> jax.Array:
    return jax.lax.full((), 0, np.int32)


def _ticket_aval() -> Any:
    return jax.typeof(np.int32(0))


def _define(name: str, results: Callable[..., Sequence[Any]], *, aliased: bool) -> core.Primitive:
    # XLA must know that the call has a side effect, but JAX must not: a JAX effect takes `jit`
    # off its fast path, which makes a call of the step ten times as slow to dispatch.
    lowering = jax.ffi.ffi_lowering(
        f"jaxmem_{name}", has_side_effect=True, operand_output_aliases={0: 0} if aliased else {}
    )

    def lower(ctx: mlir.LoweringRuleContext, *operands: Any, site: Site) -> Any:
        arena = site.arena
        fields = arena.id, arena.nbytes, site.offset, site.slot_bytes, site.slots, site.blank_after
        return lowering(ctx, *operands, site=np.array(fields, np.int64))

    primitive = core.Primitive(f"jaxmem_{name}")
    primitive.multiple_results = True
    primitive.def_abstract_eval(results)
    mlir.register_lowering(primitive, lower, cacheable=False)
    return primitive


store_start_p = _define("store_start", lambda x, *ticket, site: [x], aliased=True)
store_done_p = _define("store_done", lambda x, *, site: [_ticket_aval()], aliased=False)
fetch_start_p = _define("fetch_start", lambda ticket, *, site: [site.aval], aliased=False)
fetch_done_p = _define("fetch_done", lambda x, *, site: [x, _ticket_aval()], aliased=True)
has_failed_p = _define("has_failed", lambda *waited_for, site: [_ticket_aval()], aliased=False)
note_failures_p = _define("note_failures", lambda count, *, site: [_ticket_aval()], aliased=False)


def _lower_copy(
    ctx: mlir.LoweringRuleContext, *operands: Any, call: str, results: Any, aliased: bool
) -> Any:
    aliases = {at: at for at in range(1, len(operands))} if aliased else {}
    lowering = jax.ffi.ffi_lowering(
        f"jaxmem_{call}", has_side_effect=True, operand_output_aliases=aliases
    )
    return lowering(ctx, *operands, site=np.zeros(6, np.int64))


copy_p = core.Primitive("jaxmem_copy")
"""`offload`, `reload` or `join`. `results` are the types of those after the token."""
copy_p.multiple_results = True
copy_p.def_abstract_eval(lambda ticket, *arrays, call, results, aliased: [ticket, *results])
mlir.register_lowering(copy_p, _lower_copy)

blank_p = core.Primitive("jaxmem_blank")
blank_p.multiple_results = True
blank_p.def_abstract_eval(lambda *, results: results)
mlir.register_lowering(blank_p, lambda ctx, *, results: jax.ffi.ffi_lowering("jaxmem_blank")(ctx))
