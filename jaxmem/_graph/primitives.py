"""What is known of JAX's primitives: how they fuse, and whether they may run twice."""

import jax.numpy as jnp

from jaxmem import _compat
from jaxmem._graph import purity
from jaxmem._graph.program import Node, Value
from jaxmem._planner.graph import Kind


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


VIEWS = names(
    "broadcast_in_dim reshape squeeze expand_dims transpose iota stop_gradient pvary pcast "
    "random_wrap random_unwrap own_view"
)
"""They take neither time nor memory, so each reader makes its own."""

_CHEAP = names(
    "abs add add_any and bitcast_convert_type ceil clamp clz complex concatenate conj "
    "convert_element_type copy dynamic_slice dynamic_update_slice eq eq_to floor fma fmuladd ge gt "
    "imag integer_pow is_finite le le_to lt lt_to max min mul ne neg nextafter not "
    "one_minus_square or pad population_count real reduce_precision rev round select_n shift_left "
    "shift_right_arithmetic shift_right_logical sign slice split square stack sub tile unstack xor "
    "sharding_constraint reshard mesh_cast axis_index outer_product put_in_rows"
)
_DEAR = names(
    "acos acosh acospi asin asinh asinpi atan atan2 atan2pi atanh atanpi bessel_i0e bessel_i1e "
    "cbrt cos cosh cospi digamma div erf erf_inv erfc exp exp2 exp2m1 expm1 gather lgamma log "
    "log1p log2 log2p1 logistic polynomial pow rem rsqrt sin sinh sinpi sqrt tan tanh tanpi "
    "random_seed random_split random_fold_in random_clone threefry_bits"
)
_REDUCE = names(
    "argmax argmin reduce reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum "
    "reduce_xor"
)
MATMULS = names("dot_general ragged_dot_general conv_general_dilated")
POOLS = names("reduce_window_max reduce_window_min reduce_window_sum")
CONTROL_FLOW = names("scan while cond shard_map")
_DECISIONS = names("approx_top_k argmax argmin geqp3 geqrf hessenberg lu qr sort top_k tridiagonal")
_SIGNED = names("eig eigh schur svd")
"""One rounding of their operand can flip a vector's sign, though nothing is near a tie."""


def kind(node: Node) -> Kind:
    if node.name in _CHEAP or node.name in VIEWS:
        return Kind.CHEAP
    if node.name in _DEAR:
        return Kind.DEAR
    return Kind.REDUCE if node.name in _REDUCE else Kind.HEAVY


def base(value: Value) -> Value:
    """What `value` is a view of, or else itself."""
    while value.node and value.node.name in VIEWS and value.node.inputs:
        value = value.node.inputs[0]
    return value


def is_scatter(node: Node) -> bool:
    return node.name.startswith("scatter")


def is_threefry(node: Node) -> bool:
    return node.name == "random_bits" and "fry" in str(node.inputs[0].aval.dtype)


def is_in_flight(value: Value) -> bool:
    """Whether `jaxmem.checkpoint` is copying the value, so that it has to stay where it is."""
    node = value.node
    return (
        node is not None and node.name.startswith("jaxmem_parcel") and node.name.endswith("start")
    )


def makes_activations(node: Node) -> bool:
    is_ours = node.name.startswith("jaxmem_")
    return node.level == 0 and node.name not in VIEWS and not (node.joint or is_ours)


def is_float(value: Value) -> bool:
    return value.is_array and jnp.issubdtype(value.aval.dtype, jnp.inexact)


def is_rounding(node: Node) -> bool:
    """To whole numbers."""
    is_cast = node.name == "convert_element_type" and not is_float(node.outputs[0])
    return (is_cast or node.name in ("ceil", "floor", "round")) and is_float(node.inputs[0])


def is_repeatable(node: Node) -> bool:
    """Whether a second run may stand in for the first.

    XLA may round a recomputed float differently. That is harmless, unless a discrete choice hangs
    on it: a router whose second `top_k` picks another expert would get a wrong gradient. A kernel
    that turns floats into integers may be making such a choice.
    """
    inside = _compat.all_equations([node.eqn])
    if not node.is_function or any(eqn.primitive.name in _SIGNED for eqn in inside):
        return False
    if node.name not in CONTROL_FLOW and purity.has_own_refs(node.eqn):
        return all(map(is_float, node.outputs)) or not any(map(is_float, node.inputs))
    return not (is_rounding(node) or (node.name in _DECISIONS and is_float(node.inputs[0])))
