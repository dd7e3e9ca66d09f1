"""What the benchmarks and the demo measure with."""

import math
import os
import platform
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax.extend.core import jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr

from benchmarks import hlo

_NO_WORK = {"bitcast", "constant", "get-tuple-element", "opt-barrier", "parameter", "tuple"}


def machine() -> str:
    device = jax.devices()[0]
    cores = f", {os.cpu_count()} cores" if device.platform == "cpu" else ""
    return f"{device.device_kind}{cores}; JAX {jax.__version__}; Python {platform.python_version()}"


def hand_jit(step: Callable[..., Any], *, on_cpu: bool | None = None, **options: Any) -> Any:
    """`jax.jit`, at its best for a step with checkpoints.

    JAX 0.10's CPU compiler drops their barriers too early, and saves nothing, unless told not to.
    """
    on_cpu = jax.default_backend() == "cpu" if on_cpu is None else on_cpu
    if on_cpu and jax.__version_info__ < (0, 11):
        options["compiler_options"] = {"xla_disable_hlo_passes": "cse_barrier_expander"}
    return jax.jit(step, **options)


def figures(step: Any, *args: Any, **kwargs: Any) -> Any:
    return step.lower(*args, **kwargs).compile().memory_analysis()


def temporary_bytes(step: Any, *args: Any, **kwargs: Any) -> int:
    return figures(step, *args, **kwargs).temp_size_in_bytes


def peak_bytes(step: Any, *args: Any, **kwargs: Any) -> int:
    m = figures(step, *args, **kwargs)
    fixed = m.argument_size_in_bytes + m.output_size_in_bytes - m.alias_size_in_bytes
    return fixed + m.temp_size_in_bytes


def matmul_flops(step: Any, *args: Any) -> float:
    """In the step's jaxpr, less dead code. XLA's own count takes a loop's body only once."""

    def count(jaxpr: Any) -> float:
        total = 0.0
        for eqn in jaxpr.eqns:
            size, name = sum(out.aval.size for out in eqn.outvars[:1]), eqn.primitive.name
            if name == "dot_general":
                axes = eqn.params["dimension_numbers"][0][0]
                total += 2 * size * math.prod(eqn.invars[0].aval.shape[axis] for axis in axes)
            elif name == "conv_general_dilated":
                kernel = eqn.invars[1].aval
                depth = kernel.size / kernel.shape[eqn.params["dimension_numbers"].rhs_spec[0]]
                total += 2 * size * depth / math.prod(eqn.params["lhs_dilation"])
            total += eqn.params.get("length", 1) * sum(map(count, jaxprs_in_params(eqn.params)))
        return total

    jaxpr = step.trace(*args).lojax.jaxpr.jaxpr
    return count(dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0])


def kernels(step: Any, *args: Any) -> int:
    """How many kernels and calls the compiled step starts, over all trips of its loops."""
    work = (each for each in hlo.scheduled(step, *args) if each.op not in _NO_WORK)
    return sum(each.trips for each in work if not each.op.endswith("-done"))


def interleaved(
    runs: Mapping[str, Callable[[], Any]], rounds: int
) -> dict[str, tuple[float, float]]:
    """Each run's median seconds and interquartile range. They take turns, after one to warm up."""
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds + 1):
        for name, run in runs.items():
            start = time.perf_counter()
            jax.block_until_ready(run())
            seconds[name].append(time.perf_counter() - start)
    quartiles = {name: statistics.quantiles(times[1:]) for name, times in seconds.items()}
    return {name: (median, high - low) for name, (low, median, high) in quartiles.items()}
