"""jaxmem against a checkpoint per block on several devices, with what the collectives move.

    python -m benchmarks.sharded [LAYOUT...] [--h100]

The steps run on all of this machine's devices; JAX_NUM_CPU_DEVICES=4 divides a CPU. With --h100
they are only compiled, for eight cards. The step is the gradient of four transformer blocks.
"""

import argparse
import dataclasses
import functools
import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import P

import jaxmem
from benchmarks import hlo, measure, models
from benchmarks.h100 import h100s

_ROWS, _LAST, _LENGTH = P("all"), P(None, None, "all"), P(None, "all")
LAYOUTS = {  # The matrices into and out of a block, the stream, a norm's result, and a wide array.
    "data": (P(), P(), _ROWS, _ROWS, _ROWS),
    "fsdp": (P("all"), P(None, "all"), _ROWS, _ROWS, _ROWS),
    "tensor": (P(None, "all"), P("all"), P(), P(), _LAST),
    "sequence": (P(None, "all"), P("all"), _LENGTH, P(), _LAST),
}


@dataclasses.dataclass(frozen=True)
class Stack:
    """Blocks of attention and a gated MLP, each after a norm."""

    layout: str
    devices: Any
    scanned: bool
    layers: int = 4
    width: int = 128
    head: int = 16
    batch: int = 8
    length: int = 128
    dtype: Any = jnp.float32

    def placed(self, spec: P) -> jax.NamedSharding:
        return jax.NamedSharding(jax.sharding.Mesh(self.devices, ("all",)), spec)

    def shapes(self) -> Any:
        up, down, stream, _, _ = LAYOUTS[self.layout]
        width, stacked = self.width, (self.layers,) * self.scanned

        def matrix(spec: P, *shape: int) -> jax.ShapeDtypeStruct:
            sharding = self.placed(P(*[None] * self.scanned, *spec))
            return jax.ShapeDtypeStruct((*stacked, *shape), self.dtype, sharding=sharding)

        block = {name: matrix(up, width, width) for name in "qkv"}
        block |= {name: matrix(up, width, 3 * width) for name in ("gate", "up")}
        block |= {"out": matrix(down, width, width), "down": matrix(down, 3 * width, width)}
        shape = self.batch, self.length, width
        x = jax.ShapeDtypeStruct(shape, self.dtype, sharding=self.placed(stream))
        return block if self.scanned else [block] * self.layers, x

    def arrays(self) -> Any:
        rng = np.random.default_rng(0)

        def drawn(like: jax.ShapeDtypeStruct) -> jax.Array:
            numbers = rng.standard_normal(like.shape, np.float32) / like.shape[-2] ** 0.5
            return jax.device_put(numbers.astype(like.dtype), like.sharding)

        return jax.tree.map(drawn, self.shapes())

    def block(self, x: jax.Array, w: Any) -> jax.Array:
        stream, whole, wide = (
            functools.partial(jax.lax.with_sharding_constraint, shardings=self.placed(spec))
            for spec in LAYOUTS[self.layout][2:]
        )

        def norm(x: jax.Array) -> jax.Array:
            y = x.astype(jnp.float32)
            return whole(
                (y * jax.lax.rsqrt((y * y).mean(-1, keepdims=True) + 1e-6)).astype(x.dtype)
            )

        h = norm(x)
        q, k, v = (wide(h @ w[name]).reshape(*x.shape[:2], -1, self.head) for name in "qkv")
        scores = jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", q, k) * self.head**-0.5)
        x = stream(x + wide(jnp.einsum("bhqk,bkhd->bqhd", scores, v).reshape(x.shape)) @ w["out"])
        h = norm(x)
        return stream(x + wide(jax.nn.silu(h @ w["gate"]) * (h @ w["up"])) @ w["down"])

    def gradient(self, wrap: models.Wrap = models.unwrapped) -> Any:
        def loss(weights: Any, x: jax.Array) -> jax.Array:
            return (models.through(self.block, x, weights, wrap).astype(jnp.float32) ** 2).mean()

        placed = jax.tree.map(lambda w: w.sharding, self.shapes()[0])
        return lambda *args: jax.lax.with_sharding_constraint(jax.grad(loss)(*args), placed)


def report(model: Stack, is_compiled: bool) -> None:
    args = model.shapes() if is_compiled else model.arrays()
    theirs = measure.hand_jit(model.gradient(jax.checkpoint), on_cpu=False if is_compiled else None)
    steps = {"plain jit": jax.jit(model.gradient()), "checkpoint per block": theirs}
    target = f"h100x{len(model.devices)}" if is_compiled else None
    for name, budget in ("jaxmem", measure.peak_bytes(theirs, *args)), ('jaxmem, "min"', "min"):
        step = jaxmem.fit(model.gradient(), budget, offload=False, target=target)
        try:
            step.plan(*args)
            steps[name] = step
        except jaxmem.BudgetError as error:
            print(f"jaxmem misses {budget:_} bytes; it needs {error.lowest_bytes:_}")
    runs = {name: functools.partial(step, *args) for name, step in steps.items()}
    times = {} if is_compiled else measure.interleaved(runs, 9)

    title = f"{model.layout}, {'scanned' if model.scanned else 'unrolled'}"
    last = f"{'exposed':>9}" if is_compiled else f"{'median ms':>11}{'IQR':>6}"
    print(f"\n{title:24}{'peak MiB':>9}{'FLOPs':>7}{'moved MiB':>11}{last}")
    plain_flops = measure.matmul_flops(steps["plain jit"], *args)
    for name, step in steps.items():
        peak, traffic = measure.peak_bytes(step, *args), hlo.traffic(step, *args)
        extra = measure.matmul_flops(step, *args) / plain_flops - 1
        line = f"  {name:22}{peak / 2**20:9.1f}{extra:+7.0%}{traffic.by_kind.total() / 2**20:11.0f}"
        if is_compiled:
            print(f"{line}{traffic.exposed / 2**20:9.0f}", flush=True)
        else:
            print(f"{line}{times[name][0] * 1000:11.1f}{times[name][1] * 1000:6.1f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("layouts", nargs="*", metavar="LAYOUT", help=", ".join(LAYOUTS))
    parser.add_argument("--h100", action="store_true")
    options = parser.parse_args()
    if unknown := set(options.layouts) - LAYOUTS.keys():
        parser.error(f"{min(unknown)} is no layout; choose from {', '.join(LAYOUTS)}")
    os.environ["JAXMEM_CACHE_DIR"] = ""
    devices = h100s(8) if options.h100 else np.array(jax.devices())
    if len(devices) not in (2, 4, 8):
        parser.error("this needs 2, 4 or 8 devices; on a CPU, set JAX_NUM_CPU_DEVICES=4")
    where = f"compiled for H100s by JAX {jax.__version__}" if options.h100 else measure.machine()
    print(f"{len(devices)} devices: {where}")
    for layout in options.layouts or LAYOUTS:
        for scanned in (False, True):
            model = Stack(layout, devices, scanned)
            if options.h100 or jax.default_backend() != "cpu":
                batch = 8 * len(devices) if layout in ("data", "fsdp") else 16
                model = Stack(layout, devices, scanned, 4, 2048, 64, batch, 512, jnp.bfloat16)
            report(model, options.h100)


if __name__ == "__main__":
    main()
