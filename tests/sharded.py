"""A scanned model of 32 layers on four devices, in each layout and each kind of sharding."""

import re

import jax
import jax.numpy as jnp
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from tests.support import LAYERS, normal, scanned

MODES = ("auto", "explicit", "shard_map")
LAYOUTS = {  # The up and the down matrices, and the input.
    "data": (P(), P(), P("d")),
    "fsdp": (P(None, "d"), P(None, "d"), P("d")),
    "tensor": (P(None, None, "d"), P(None, "d"), P()),
}
BATCH, WIDTH, HIDDEN = 1024, 16, 64


def case(layout, mode):
    """The step, its arguments and their mesh."""
    mesh = jax.make_mesh(
        (4,), ("d",), (AxisType.Explicit if mode == "explicit" else AxisType.Auto,)
    )
    up_spec, down_spec, x_spec = LAYOUTS[layout]

    def block(x, w):
        up, down = w
        if mode == "shard_map" and layout == "fsdp":
            up, down = (jax.lax.all_gather(part, "d", tiled=True) for part in w)
        if mode == "explicit":
            hidden_spec = P(None, "d") if layout == "tensor" else x_spec
            hidden = jnp.sin(jnp.dot(x, up, out_sharding=hidden_spec))
            return x + 0.3 * jnp.dot(hidden, down, out_sharding=x_spec)
        change = jnp.sin(x @ up) @ down
        return x + 0.3 * (
            jax.lax.psum(change, "d") if (mode, layout) == ("shard_map", "tensor") else change
        )

    step = jax.grad(scanned(block))
    if mode == "shard_map":
        loss = scanned(block)
        step = jax.shard_map(
            jax.grad(loss if layout == "tensor" else lambda *a: jax.lax.pmean(loss(*a), "d")),
            in_specs=((up_spec, down_spec), x_spec),
            out_specs=(up_spec, down_spec),
        )
    weights = normal(0, LAYERS, WIDTH, HIDDEN) / 4, normal(1, LAYERS, HIDDEN, WIDTH) / 8
    specs = (up_spec, down_spec), x_spec
    placed = jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)
    return step, jax.device_put((weights, normal(2, BATCH, WIDTH)), placed), mesh


def data_parallel(loss, how):
    """A mesh that is "auto", "explicit" or "manual", and `loss(weights, x)` to run on it."""
    mesh = jax.make_mesh((4,), ("d",), (AxisType.Explicit if how == "explicit" else AxisType.Auto,))
    if how != "manual":
        return mesh, loss
    mean = lambda *args: jax.lax.pmean(loss(*args), "d")  # noqa: E731
    return mesh, jax.shard_map(mean, mesh=mesh, in_specs=(P(), P("d")), out_specs=P())


def stored_shapes(hlo):
    found = re.findall(r'= f32\[(\d+),(\d+)\]\S* custom-call.*"jaxmem_store_start"', hlo)
    return {(int(rows), int(columns)) for rows, columns in found}


def assert_moves_only_shards(fitted, plain, args):
    ours, theirs = (step.lower(*args).compile().as_text() for step in (fitted, plain))
    gathers = re.compile(r" all-gather(?:-start)?\(([^)]*)\)")  # One may gather several arrays.
    ranges = fitted.plan(*args)._details.decisions.count('"chunk"')  # Each has its own code.
    assert str(gathers.findall(ours)).count("%") <= ranges * str(gathers.findall(theirs)).count("%")
    assert max(rows * columns for rows, columns in stored_shapes(ours)) == BATCH * HIDDEN // 4
