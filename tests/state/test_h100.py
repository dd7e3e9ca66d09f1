"""Compiled for an H100, where host and device memory differ. Nothing here runs on one."""

import re

import jax
import optax
import pytest

import jaxmem
from benchmarks.h100 import on_h100
from benchmarks.optimizer_state import nbytes, peak_bytes
from jaxmem._state import slices
from tests import support

pytestmark = pytest.mark.h100

ADAMW = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3))
WEIGHTS = jax.ShapeDtypeStruct((33, 256, 256), "float32")


@pytest.fixture(autouse=True)
def small_slices(monkeypatch):
    monkeypatch.setattr(slices, "SLICE_BYTES", 2**20)


def compiled(tx, budget):
    def step(weights, state, x):
        updates, state = tx.update(jax.grad(support.scanned())(weights, x), state, weights)
        return state, optax.apply_updates(weights, updates)  # Not in the arguments' order.

    step = jaxmem.fit(step, budget, target="h100", donate_argnums=(0, 1))
    x = jax.ShapeDtypeStruct((512, 256), "float32")
    return step.lower(WEIGHTS, jax.eval_shape(tx.init, WEIGHTS), x).compile()


def test_the_peak_falls_by_the_state_and_fit_lowers_it_further():
    state = nbytes(jax.eval_shape(ADAMW.init, WEIGHTS))
    plain, offloaded = compiled(ADAMW, "1TiB"), compiled(jaxmem.offload_state(ADAMW), "1TiB")
    assert peak_bytes(plain) - peak_bytes(offloaded) >= 0.8 * state
    fitted = compiled(jaxmem.offload_state(ADAMW), peak_bytes(offloaded) * 3 // 4)
    for program in (offloaded, fitted):
        figures = program.memory_analysis()
        assert figures.host_argument_size_in_bytes == 2 * nbytes(WEIGHTS)
        assert figures.host_alias_size_in_bytes == 2 * nbytes(WEIGHTS)
        assert not re.search(r"S\(5\)\} copy\(", program.as_text()), "copied from host to host"
    assert peak_bytes(fitted) <= peak_bytes(offloaded) * 3 // 4


def test_the_state_is_made_without_being_whole_on_the_device():
    init = jax.jit(jaxmem.offload_state(ADAMW).init, keep_unused=True)
    figures = init.lower(on_h100(WEIGHTS)).compile().memory_analysis()
    assert figures.host_output_size_in_bytes == 2 * nbytes(WEIGHTS)
    assert figures.temp_size_in_bytes + figures.output_size_in_bytes < nbytes(WEIGHTS) / 4
