"""Checks that the tests share. They go by XLA's figures and the plain step, not by the plan."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmem
from benchmarks import measure

ROOT = Path(__file__).parent.parent
LAYERS, BATCH, WIDTH = 32, 512, 32
peak, temporaries = measure.peak_bytes, measure.temporary_bytes


def import_nnx():
    """Or skips. NNX uses JAX's private names, so a new JAX can break it until Flax follows."""
    return pytest.importorskip("flax.nnx", exc_type=ImportError)


def slow_but(quick, these):
    """A test's parameters, of which only the `quick` ones are in `make test`."""
    return [
        pytest.param(
            *(each if isinstance(each, tuple) else [each]),
            marks=[] if each in quick else pytest.mark.slow,
        )
        for each in these
    ]


def assert_close(actual, expected, tolerance=2e-4):
    """Each array, relative to its largest element."""
    chex.assert_trees_all_equal_structs(actual, expected)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        if b.size and b.dtype != jax.dtypes.float0:
            a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
            assert np.isfinite(b).all()
            chex.assert_trees_all_close(a, b, rtol=0, atol=tolerance * np.abs(b).max())


def assert_saves(step, *args, share=1 / 3, tolerance=2e-4, **options):
    """At "min", the step has the plain results and at most `share` of the plain temporaries."""
    fitted = jaxmem.fit(step, "min", **options)
    plain = jax.jit(step)
    assert temporaries(fitted, *args) <= share * temporaries(plain, *args)
    assert_close(fitted(*args), plain(*args), tolerance)
    fitted.verify(*args)
    return fitted


def count_compiled(op, step, *args):
    return step.lower(*args).compile().as_text().count(f" {op}(")


def normal(seed, *shape, dtype=jnp.float32):
    return jnp.asarray(np.random.default_rng(seed).standard_normal(shape), dtype)


def stack(layers=LAYERS, batch=BATCH, width=WIDTH):
    """Weights that all differ, as one array, and an input."""
    return normal(0, layers, width, width) / width**0.5, normal(1, batch, width)


def unstacked(layers=LAYERS, batch=BATCH, width=WIDTH):
    weights, x = stack(layers, batch, width)
    return [jnp.asarray(w) for w in np.asarray(weights)], x


def layer(x, w):
    return x + 0.3 * jnp.sin(x @ w)


def unrolled(block=layer):
    def loss(weights, x):
        for w in weights:
            x = block(x, w)
        return jnp.mean(x.astype(jnp.float32) ** 2)

    return loss


def scanned(block=layer, **options):
    def loss(weights, x):
        x, _ = jax.lax.scan(lambda x, w: (block(x, w), None), x, weights, **options)
        return jnp.mean(x.astype(jnp.float32) ** 2)

    return loss


def start(code, *argv, **environment):
    """Starts a fresh Python on `code`."""
    return subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(code), *map(str, argv)],
        cwd=ROOT,
        env={**os.environ, "JAX_NUM_CPU_DEVICES": "1", **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process):
    try:
        output, errors = process.communicate(timeout=500)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return output
