"""jaxmem against hand-written checkpoint policies, at the peak of each.

    python -m benchmarks.compare gpt [--h100] [--means both recompute offload] [--plot FILE]

On this machine's first device, CPU or GPU, the steps run. With --h100 they are only compiled, for a
larger model. The step is the loss and its gradient.
"""

import argparse
import dataclasses
import functools
import itertools
import os
from typing import Any

import jax
import jax.numpy as jnp

import jaxmem
from benchmarks import measure, models
from benchmarks.h100 import on_h100
from jaxmem import device

LARGE = {"width": 1024, "heads": 16, "length": 512, "batch": 16, "dtype": jnp.bfloat16}
LONG = {"length": 8192, "batch": 1}
MODELS = {  # For a CPU, and for a GPU.
    "gpt": (models.GPT(), models.GPT(6, **LARGE)),
    "gpt-scanned": (models.GPT(scanned=True), models.GPT(6, **LARGE, scanned=True)),
    "gpt-vocabulary": (models.GPT(vocabulary=8192), models.GPT(6, **LARGE, vocabulary=50304)),
    "gpt-long": (models.GPT(4, batch=1, length=2048), models.GPT(6, **LARGE | LONG)),
    "gpt-dropout": (
        models.DropoutGPT(4, batch=1, length=1024, vocabulary=8192),
        models.DropoutGPT(4, **LARGE | LONG, vocabulary=50304),
    ),
    "resnet": (models.ResNet(), models.ResNet(channels=64, batch=128, side=56)),
    "encoder-decoder": (models.EncoderDecoder(), models.EncoderDecoder(3, **LARGE)),
    "deep-mlp": (models.DeepMLP(), models.DeepMLP(width=1024, batch=32768, dtype=jnp.bfloat16)),
    "long-scan": (models.GRU(), models.GRU(width=1024, batch=256)),
}
_policies = jax.checkpoint_policies
HAND = {
    "checkpoint, dots saved": functools.partial(
        jax.checkpoint, policy=_policies.dots_with_no_batch_dims_saveable
    ),
    "checkpoint, dots offloaded": functools.partial(
        jax.checkpoint, policy=_policies.offload_dot_with_no_batch_dims("device", "pinned_host")
    ),
    "checkpoint per block": jax.checkpoint,
    "checkpoint, nested": models.nested,
}
REWRITTEN = {  # What one would write for that model alone.
    "gpt-vocabulary": {"per block, chunked loss": models.chunked},
    "gpt-long": {"per block, chunked queries": models.chunked_queries},
}
MEANS = {"both": {}, "recompute": {"offload": False}, "offload": {"recompute": False}}


@dataclasses.dataclass
class Row:
    name: str
    series: str
    step: Any
    peak: int = 0
    seconds: tuple[float, float] | None = None


def candidates(model: Any, args: Any, options: argparse.Namespace) -> list[Row]:
    jit = functools.partial(measure.hand_jit, on_cpu=False if options.h100 else None)
    target = "h100" if options.h100 else None
    rows = [Row("plain jit", "plain jit", jax.jit(models.gradient(model)))]

    def add_fitted(label: str, budget: Any) -> None:
        for means in options.means:
            step = jaxmem.fit(models.gradient(model), budget, target=target, **MEANS[means])
            try:
                step.plan(*args)
                rows.append(Row(f"  jaxmem ({means}){label}", f"jaxmem ({means})", step))
            except jaxmem.BudgetError as error:
                print(f"jaxmem ({means}) misses {budget:_} bytes; it needs {error.lowest_bytes:_}")

    seen = set()
    for name, wrap in (HAND | REWRITTEN.get(options.model, {})).items():
        rows.append(Row(name, name, jit(models.gradient(model, wrap))))
        budget = measure.peak_bytes(rows[-1].step, *args)
        if budget not in seen:
            add_fitted("", budget)
        seen.add(budget)
    add_fitted(', "min"', "min")
    return rows


def plot(rows: list[Row], title: str, path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    markers = itertools.cycle("sD^vP")
    for series in dict.fromkeys(row.series for row in rows):
        own = sorted((row for row in rows if row.series == series), key=lambda row: row.peak)
        x = [row.peak / 2**20 for row in own]
        y, spread = zip(*([1000 * s for s in row.seconds or ()] for row in own), strict=True)
        style = "o-" if series.startswith("jaxmem") else f"k{next(markers)}"
        axes.errorbar(x, y, [s / 2 for s in spread], fmt=style, label=series)
    axes.set(xlabel="peak (MiB)", ylabel="step time (ms)", title=title, ylim=0, xlim=0)
    axes.legend(fontsize=8, loc="lower right")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--h100", action="store_true")
    parser.add_argument("--means", nargs="+", choices=MEANS, default=list(MEANS))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--plot", help="draws time against memory")
    options = parser.parse_args()
    if options.h100 and options.plot:
        parser.error("--plot needs times, and --h100 runs nothing")
    os.environ["JAXMEM_CACHE_DIR"] = ""

    model = MODELS[options.model][options.h100 or jax.default_backend() != "cpu"]
    make = lambda: (model.init(), model.data())  # noqa: E731
    args = on_h100(jax.eval_shape(make)) if options.h100 else make()
    where = f"compiled for an H100 by JAX {jax.__version__}" if options.h100 else measure.machine()
    print(f"{model}\n{where}", flush=True)
    rows = candidates(model, args, options)
    runs = {str(at): functools.partial(row.step, *args) for at, row in enumerate(rows)}
    times = {} if options.h100 else measure.interleaved(runs, options.rounds)

    heading = f"{'':32}{'peak MiB':>9}{'temp MiB':>9}{'FLOPs':>8}"
    timings = f"{'median ms':>11}{'IQR':>6}{'added MiB':>11}"
    print(heading + (f"{'kernels':>9}" if options.h100 else timings))
    plain_flops = measure.matmul_flops(rows[0].step, *args)
    for at, row in enumerate(rows):
        row.peak, row.seconds = measure.peak_bytes(row.step, *args), times.get(str(at))
        temporaries = measure.temporary_bytes(row.step, *args)
        extra = measure.matmul_flops(row.step, *args) / plain_flops - 1
        line = f"{row.name:32}{row.peak / 2**20:9.1f}{temporaries / 2**20:9.1f}{extra:+8.1%}"
        if options.h100:
            line += f"{measure.kernels(row.step, *args):9}"
        if row.seconds:
            with device.track() as before:
                pass
            with device.track() as during:
                jax.block_until_ready(row.step(*args))
            added = (during.peak_bytes - before.peak_bytes) / 2**20
            line += f"{row.seconds[0] * 1000:11.1f}{row.seconds[1] * 1000:6.1f}{added:11.0f}"
        print(line)
    if times and jax.default_backend() == "cpu":
        print(
            "'added' is resident memory. With RAM to spare, the page cache serves the spill file."
        )
    if options.plot:
        plot(rows, f"{options.model} on {where}", options.plot)


if __name__ == "__main__":
    main()
