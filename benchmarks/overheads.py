"""What planning and calling cost, and how memory grows with depth.

python -m benchmarks.overheads [search] [first] [estimate] [dispatch] [depth] [fifth] [tuning]
"""

import dataclasses
import functools
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import jaxmem
from benchmarks import measure
from benchmarks.compare import MODELS
from benchmarks.models import GPT, GRU, gradient
from jaxmem import autotune
from jaxmem._fit import rates
from jaxmem._graph import costs, loops
from jaxmem._graph.lower import Lowering
from jaxmem._planner.graph import Means, Tiling
from jaxmem._planner.search import Search


def shapes_of(model: GPT) -> Any:
    return jax.eval_shape(lambda: (model.init(), model.data()))


def a_fifth(plain: Any, args: Any) -> int:
    """The budget that leaves a fifth of the plain step's temporaries."""
    return measure.peak_bytes(plain, *args) - measure.temporary_bytes(plain, *args) * 4 // 5


def timed(run: Callable[[], Any]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def search() -> None:
    for layers in (13, 128, 1280):
        model = GPT(layers, width=32)
        program = loops.build(jax.jit(gradient(model)).trace(*shapes_of(model)).jaxpr)
        searches = []
        for tiling in (Tiling.NONE, Tiling.SCORES):  # `fit` may search both graphs.
            lowering = Lowering(costs.CPU, lambda value: True, platform="cpu", tiling=tiling)
            graph = lowering.step(program, [False] * len(program.inputs))
            searches.append(Search(graph, Means(True, costs.CPU.link)))
        fifth = searches[0].untouched().peak // 5
        whole, tiled = (timed(functools.partial(each.best, fifth)) for each in searches)
        print(
            f"search, {len(program.nodes):,} equations: {whole + tiled:.1f} s, "
            f"of which {tiled:.1f} s with tiles",
            flush=True,
        )


def first() -> None:
    def seconds(model: Any, budget: Any = None) -> float:
        """Of the plain compile, if there is no budget."""
        args, step = shapes_of(model), gradient(model)
        jax.clear_caches()
        if budget is None:
            return timed(lambda: jax.jit(step).lower(*args).compile())
        return timed(lambda: jaxmem.fit(step, budget).plan(*args))

    for name, (model, _) in MODELS.items():
        fifth = a_fifth(jax.jit(gradient(model)), shapes_of(model))
        rounds = [[seconds(model, budget) for budget in (None, fifth, "min")] for _ in range(3)]
        plain, at_fifth, at_min = map(statistics.median, zip(*rounds, strict=True))
        print(
            f"first fit, {name}: a plain compile {plain:.1f} s, a fifth {at_fifth / plain:.1f}x, "
            f'"min" {at_min / plain:.1f}x',
            flush=True,
        )


def estimate() -> None:
    for name, (model, _) in MODELS.items():
        step, args = gradient(model), shapes_of(model)
        for label, budget in (("a fifth", a_fifth(jax.jit(step), args)), ('"min"', "min")):
            details = jaxmem.fit(step, budget).plan(*args)._details
            error = details.estimated_temporaries - details.after.temporaries
            print(
                f"estimate, {name}, {label}: {error / details.after.peak:+.0%} of the peak, "
                f"{error / details.after.temporaries:+.0%} of the temporaries"
            )


def dispatch() -> None:
    def step(tree: list[jax.Array], weights: jax.Array, x: jax.Array) -> Any:
        loss = lambda w: jax.lax.scan(lambda x, w: (jnp.sin(x @ w), None), x, w)[0].sum()  # noqa: E731
        return [leaf + 1 for leaf in tree], jax.grad(loss)(weights)

    args = [jnp.full(4, float(at)) for at in range(200)], jnp.ones((4, 8, 8)), jnp.ones((256, 8))
    steps = {"jit": jax.jit(step), "fit": jaxmem.fit(step, "min", recompute=False)}
    assert steps["fit"].plan(*args).offloaded_bytes
    seconds: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(300):
        for name, run in steps.items():
            start = time.perf_counter()
            results = run(*args)
            seconds[name].append(time.perf_counter() - start)
            jax.block_until_ready(results)
            del results
    jit, fit = (sorted(times)[150] * 1e6 for times in seconds.values())
    print(f"dispatch on 200 arrays: jit {jit:.0f} us, fit {fit:.0f} us, {fit / jit:.2f}x")


def depth() -> None:
    for scanned in (False, True):
        few, many = (
            measure.temporary_bytes(jaxmem.fit(gradient(model), "min"), *shapes_of(model)) / 2**20
            for model in (GPT(8, scanned=scanned), GPT(64, scanned=scanned))
        )
        print(f'"min", scanned={scanned}: 8 layers {few:.1f} MiB, 64 {many:.1f}, {many / few:.2f}x')


def fifth() -> None:
    model = GPT()
    args, plain = (model.init(), model.data()), jax.jit(gradient(model))
    steps = {"plain": plain, "fitted": jaxmem.fit(gradient(model), a_fifth(plain, args))}
    times = measure.interleaved({n: functools.partial(s, *args) for n, s in steps.items()}, 15)
    print(f"a fifth of the temporaries: {times['fitted'][0] / times['plain'][0]:.2f}x the time")


def tuning() -> None:
    """A wide layer is cheaper to offload, but the cache says that copies are very slow."""
    model, error = GRU(steps=16, width=1024, batch=256), 1e-3
    args, device, steps = (model.init(), model.data()), jax.devices()[0], 16
    budget = measure.peak_bytes(measure.hand_jit(gradient(model, jax.checkpoint)), *args)
    with tempfile.TemporaryDirectory() as os.environ["JAXMEM_CACHE_DIR"]:
        true = costs.typical(device.platform)
        link = dataclasses.replace(true.link, bytes_per_second=error * true.link.bytes_per_second)
        rates.file_for(device).write_text(rates.to_json(dataclasses.replace(true, link=link)))
        misled = jaxmem.fit(gradient(model), budget)
        misled.plan(*args)
        tuned = jaxmem.fit(gradient(model), budget, tuning=autotune.Config(tuning_range=(1, steps)))
        for _ in range(steps):
            tuned(*args)
    os.environ["JAXMEM_CACHE_DIR"] = ""
    both = {"misled": misled, "tuned": tuned}
    times = measure.interleaved({n: functools.partial(s, *args) for n, s in both.items()}, 25)
    print(f"tuning's winner: {tuned.tuning_status().searches[0].winner}")
    for name, (median, spread) in times.items():
        moved = both[name].plan(*args).offloaded_bytes / 2**20
        print(f"  {name}: {median * 1000:.0f} ms (IQR {spread * 1000:.0f}), {moved:.0f} MiB away")


PARTS = {part.__name__: part for part in (search, first, estimate, dispatch, depth, fifth, tuning)}

if __name__ == "__main__":
    if not PARTS.keys() >= set(sys.argv[1:]):
        sys.exit(__doc__)
    os.environ["JAXMEM_CACHE_DIR"] = ""
    print(measure.machine())
    for name in sys.argv[1:] or PARTS:
        PARTS[name]()
