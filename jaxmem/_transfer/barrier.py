"""The barrier that pins the order of a program."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.extend import core
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import batching, mlir

# `lax.optimization_barrier` lowers to the same operation, but inside `shard_map` some versions
# make its replicated operands varying. This one leaves every type as it is.
_barrier_p = core.Primitive("jaxmem_barrier")
_barrier_p.multiple_results = True
_barrier_p.def_abstract_eval(lambda *avals: avals)


def _lower(ctx: mlir.LoweringRuleContext, *operands: Any) -> Sequence[Any]:
    return stablehlo.OptimizationBarrierOp(operands).results


mlir.register_lowering(_barrier_p, _lower)
batching.primitive_batchers[_barrier_p] = lambda arrays, axes: (_barrier_p.bind(*arrays), axes)


def has_buffer(tree: Any) -> bool:
    """Whether a barrier would hold back any part of `tree`."""
    return any(map(_passes, jax.tree.leaves(tree)))


def _passes(leaf: Any) -> bool:
    if not isinstance(leaf, jax.core.Tracer):
        return False
    aval = jax.typeof(leaf)
    return isinstance(aval, jax.core.ShapedArray) and aval.dtype != jax.dtypes.float0


def _unspent(array: Any) -> Any:
    """JAX's check for reused keys takes all that enter or leave an unknown op for spent."""
    is_checked = jax.debug_key_reuse.value and jax.dtypes.issubdtype(
        array.dtype, jax.dtypes.prng_key
    )
    return jax.random.clone(array) if is_checked else array


def barrier(tree: Any) -> Any:
    """Returns `tree`, no array of which can be used until all of them are computed.

    Constants, Refs and tokens stay outside. An array that is there twice passes once, since XLA
    would copy it.
    """
    leaves, structure = jax.tree.flatten(tree)
    arrays = {id(leaf): leaf for leaf in leaves if _passes(leaf)}
    if not arrays:
        return tree
    # JAX's own lowering marks an unreduced result as such, and insists on that mark.
    is_summed = not any(jax.typeof(array).sharding.spec.unreduced for array in arrays.values())
    primitive = _barrier_p if is_summed else jax.lax.optimization_barrier_p
    results = primitive.bind(*map(_unspent, arrays.values()))
    passed = dict(zip(arrays, map(_unspent, results), strict=True))
    return jax.tree.unflatten(structure, [passed.get(id(leaf), leaf) for leaf in leaves])
