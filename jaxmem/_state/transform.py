"""`offload_state`."""

import reprlib
from typing import TYPE_CHECKING, Any

import jax

from jaxmem._fit import leaves
from jaxmem._state import host, mixed_meshes, placement
from jaxmem._state.placement import OffloadedState
from jaxmem._state.stream import streamed

if TYPE_CHECKING:
    import optax


def offload_state(tx: "optax.GradientTransformation") -> "optax.GradientTransformationExtraArgs":
    """An optax transformation that computes what `tx` does, with its state in host memory.

    Use it when the optimizer's state is a large part of the device's memory. Each update fetches
    the state piece by piece and stores it again, so the whole state crosses the link twice in every
    step. Scalars, such as the step count, stay on the device. On a CPU, host and device memory are
    one, and nothing is saved.

    Wrap the outermost transformation, and donate the state, or the host holds it twice.

    Args:
      tx: any optax transformation, chains included.

    Returns:
      A transformation whose state has the one field `inner_state`, the state of `tx`.
    """
    import optax  # Here, since it takes longer to import than all the rest of jaxmem.

    if not all(callable(getattr(tx, name, None)) for name in ("init", "update")):
        raise TypeError(
            "offload_state expects an optax transformation, such as optax.adamw(1e-3), "
            f"but got {reprlib.repr(tx)}."
        )
    inner = (
        optax.with_extra_args_support(tx) if isinstance(tx, optax.GradientTransformation) else tx
    )

    def traced_init(params: Any) -> OffloadedState:
        _, state = streamed(lambda *_: ((), inner.init(leaves.reveal(params))), (), ())
        return OffloadedState(state)

    def traced_update(updates: Any, state: Any, others: Any) -> tuple[Any, OffloadedState]:
        params, extra_args = leaves.reveal(others)
        host.refuse_vmap(updates)
        mixed_meshes.warn_if_on_device(state)
        updates, state = streamed(
            lambda u, s: inner.update(u, s, params, **extra_args), updates, state
        )
        return updates, OffloadedState(state)

    jitted_update = jax.jit(traced_update)

    def init(params: Any) -> OffloadedState:
        params = leaves.hide(params)
        if _is_staging():
            return traced_init(params)
        shapes = jax.eval_shape(traced_init, params)
        places = placement.shardings(shapes, params)
        if any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(params)):
            return jax.tree.map(lambda shape, place: shape.update(sharding=place), shapes, places)
        with jax.disable_jit(False):
            return jax.jit(traced_init, out_shardings=places)(params)

    def update(updates: Any, state: Any, params: Any = None, **extra_args: Any) -> tuple[Any, Any]:
        if not isinstance(state, OffloadedState):
            raise TypeError(
                "The state must come from the init of the transformation that offload_state "
                f"returned, but is a {type(state).__name__}."
            )
        arguments = updates, state.inner_state, leaves.hide((params, extra_args))
        if _is_staging():
            return traced_update(*arguments)
        with jax.disable_jit(False):
            updates, state = jitted_update(*arguments)
        return updates, jax.tree.map(mixed_meshes.relabel, state)

    return optax.GradientTransformationExtraArgs(init, update)


def _is_staging() -> bool:
    """Whether operations are being collected into a program, as under `jax.jit`, and not run."""
    return isinstance(jax.lax.stop_gradient(0.0), jax.core.Tracer)
