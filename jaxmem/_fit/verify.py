"""Compares a fitted step with the plain one."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmem._device import limits
from jaxmem._fit.call import Call
from jaxmem._fit.problem import Executable, Problem
from jaxmem._graph import primitives
from jaxmem._units import format_bytes

_SENSITIVITY_MARGIN = 8
_SHAKES = 4  # Each is tried in both directions.


def verify(problem: Problem, fitted: Executable, call: Call) -> None:
    plain = _plain_if_it_fits(problem)
    expected, actual = _run(plain, call), _run(fitted, call)
    eps = _coarsest_eps(problem)
    roundings = 4 if eps > 1e-5 else 128
    floors = {name: roundings * eps * _size(array) for name, array in expected.items()}
    errors = {name: _distance(actual[name], array) for name, array in expected.items()}
    allowed = dict(floors)
    wrong = [name for name in errors if errors[name] > allowed[name]]
    # Some results are mostly rounding noise, such as Adam's step on a gradient that should be zero.
    # What the dtype explains there is how far the plain step moves under one rounding. That can be
    # a jump, where a ReLU's input is within a rounding of zero, and not every try makes it.
    for seed, noise in itertools.product(range(_SHAKES), (eps, -eps)):
        if not wrong:
            break
        shaken = _run(plain, call, noise, seed)
        for name in wrong:
            moved = _distance(shaken[name], expected[name])
            if _is_float(expected[name]) and np.isfinite(moved):
                allowed[name] = max(allowed[name], floors[name] + _SENSITIVITY_MARGIN * moved)
        wrong = [name for name in wrong if errors[name] > allowed[name]]
    if wrong:
        lines = [
            f"  {name}: off by {errors[name]:.3g}, where rounding explains {allowed[name]:.3g}"
            for name in wrong[:10]
        ]
        heading = (
            f"The fitted step differs from the plain step in {len(wrong)} of {len(errors)} arrays:"
        )
        raise AssertionError("\n".join([heading, *lines]))


def _plain_if_it_fits(problem: Problem) -> Executable:
    plain = problem.plain
    known = [limits.free_bytes(d) for d in problem.devices if d in jax.local_devices()]
    free = min((nbytes for nbytes in known if nbytes is not None), default=None)
    if plain and (free is None or plain.memory.peak <= free):
        return plain
    needs = f"needs {format_bytes(plain.memory.peak)}" if plain else "is too large to compile"
    raise MemoryError(
        f"verify has to run the plain step, which {needs}; {format_bytes(free or 0)} is free. "
        "Verify with a smaller batch."
    )


def _coarsest_eps(problem: Problem) -> float:
    dtypes = {
        value.aval.dtype
        for part in problem.structure().walk()
        for node in part.nodes
        for value in node.outputs
        if primitives.is_float(value) and not value.aval.weak_type
    }
    coarsest = max((float(jnp.finfo(dtype).eps) for dtype in dtypes), default=0.0)
    return min(coarsest, float(jnp.finfo(jnp.bfloat16).eps))  # Nothing accumulates in 8 bits.


def _run(step: Executable, call: Call, noise: float = 0, seed: int = 0) -> dict[str, np.ndarray]:
    """Runs on copies, and brings the results and the Refs' contents to the host."""
    rng = np.random.default_rng(seed)

    def copy(leaf: Any) -> Any:
        if isinstance(leaf, jax.Ref):
            return jax.new_ref(copy(leaf[...]))
        if not isinstance(leaf, jax.Array):
            return leaf
        if _is_unreduced(leaf):
            return jax.jit(jnp.copy)(leaf)
        if noise and _is_float(leaf) and leaf.is_fully_addressable and not leaf.weak_type:
            factor = 1 + noise * rng.choice([-1, 1], leaf.shape)
            leaf_copy = (np.asarray(leaf) * factor).astype(leaf.dtype)
            return jax.device_put(leaf_copy, leaf.sharding if leaf.committed else None)
        return jax.device_put(leaf, leaf.sharding if leaf.committed else None, may_alias=False)

    args, kwargs = call.map(copy).dynamic()
    results = step.compiled(*args, **kwargs)
    refs = [leaf[...] for leaf in jax.tree.leaves((args, kwargs)) if isinstance(leaf, jax.Ref)]
    named = jax.tree.leaves_with_path({"results": results, "refs": refs})
    return {path[0].key + jax.tree_util.keystr(path[1:]): _on_host(leaf) for path, leaf in named}


def _on_host(array: Any) -> np.ndarray:
    if array.dtype == jax.dtypes.float0:
        return np.zeros(0)
    if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    if _is_unreduced(array):
        summed = array.sharding.update(spec=jax.P(*array.sharding.spec.partitions))
        array = jax.jit(lambda parts: jax.reshard(parts, summed))(array)
    if array.is_fully_addressable:
        return np.array(array)
    return np.stack([shard.data for shard in array.addressable_shards])


def _is_unreduced(array: Any) -> bool:
    return bool(jax.typeof(array).sharding.spec.unreduced)


def _is_float(array: Any) -> bool:
    return bool(jnp.issubdtype(array.dtype, jnp.inexact))


def _wide(array: np.ndarray) -> np.ndarray:
    return array.astype(np.complex128 if np.iscomplexobj(array) else np.float64)


def _size(array: np.ndarray) -> float:
    """The norm of the finite elements. Integers have no rounding to scale."""
    wide = _wide(array)
    return float(np.linalg.norm(wide[np.isfinite(wide)])) if _is_float(array) else 0.0


def _distance(first: np.ndarray, second: np.ndarray) -> float:
    """The norm of the difference. A NaN or an infinity is near only to its like."""
    if not _is_float(first):
        return float(np.count_nonzero(first != second))
    first, second = _wide(first), _wide(second)
    differs = (first != second) & ~(np.isnan(first) & np.isnan(second))
    distance = float(np.linalg.norm(first[differs] - second[differs]))
    return np.inf if np.isnan(distance) else distance
