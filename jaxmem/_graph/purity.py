"""Whether an equation does anything besides giving its results."""

import jax
from jax.extend import core

from jaxmem import _compat

_UNFAITHFUL = ("rng_uniform", "pure_callback")  # No effect, yet two runs may differ.
# Effects go by name, since JAX keeps their classes private. One that is not listed counts.
_AXIS_USE = "NamedAxisEffect"  # It only records which mesh axis a collective uses.
_ON_OWN_MEMORY = frozenset(
    {
        *("ReadEffect", "WriteEffect", "AccumEffect", "InternalMutableArrayEffect"),
        *("MemoryEffect", "_WGMMAPipelineEffect", "MXUEffect"),  # They order a kernel's work.
        _AXIS_USE,
    }
)


def has_effect(eqn: core.JaxprEqn) -> bool:
    return any(type(effect).__name__ != _AXIS_USE for effect in eqn.effects) or any(
        not isinstance(var.aval, jax.core.ShapedArray) for var in (*eqn.invars, *eqn.outvars)
    )


def is_function(eqn: core.JaxprEqn) -> bool:
    """Whether running the equation twice does nothing but give the same results twice.

    A Pallas call shows no effect, whatever its kernel does, so the kernel is read too.
    """
    return not has_effect(eqn) and all(map(_is_contained, _compat.all_equations([eqn])))


def has_own_refs(eqn: core.JaxprEqn) -> bool:
    """Of a function, whether it is a kernel or has one inside."""
    return any(map(has_effect, _compat.all_equations([eqn])))


def _is_contained(eqn: core.JaxprEqn) -> bool:
    name = eqn.primitive.name
    # What atomics give depends on which thread comes first.
    if name in _UNFAITHFUL or name.startswith("jaxmem_parcel") or "atomic" in name:
        return False
    if getattr(eqn.params.get("compiler_params"), "has_side_effects", False):
        return False
    return all(type(effect).__name__ in _ON_OWN_MEMORY for effect in eqn.effects)
