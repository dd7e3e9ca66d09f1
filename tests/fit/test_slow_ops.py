"""Ops that a CPU runs an element at a time are saved, where a `tanh` would be recomputed."""

import jax
import jax.numpy as jnp
import pytest

import jaxmem
from benchmarks.measure import hand_jit
from jaxmem._graph import loops, slow_ops
from tests.support import assert_close, count_compiled, normal, peak, scanned, unrolled

LAYERS = 4


def gradient(activation, loop, wrap=lambda block: block):
    def block(x, w):
        h = x @ w[0]
        return x + 0.1 * activation(1 + h * h) @ w[1]

    return jax.grad(loop(wrap(block)))


def inputs(loop):
    weights = normal(0, LAYERS, 32, 128) / 8, normal(1, LAYERS, 128, 32) / 8
    return (weights if loop is scanned else list(zip(*weights, strict=True))), normal(2, 2048, 32)


@pytest.mark.parametrize(("op", "activation"), [("cbrt", jnp.cbrt), ("power", lambda h: h**0.7)])
def test_at_a_checkpoints_peak_it_runs_as_often_as_in_the_plain_step(op, activation):
    step, args = gradient(activation, unrolled), inputs(unrolled)
    budget = peak(hand_jit(gradient(activation, unrolled, jax.checkpoint)), *args)
    fitted, plain = jaxmem.fit(step, budget), jax.jit(step)
    assert count_compiled(op, fitted, *args) == count_compiled(op, plain, *args) > 0
    assert_close(fitted(*args), plain(*args))


def count_slow(step, *args):
    program = loops.build(jax.jit(step).trace(*args).jaxpr)
    return sum(len(slow_ops.flops(body)) for body in program.walk())


@pytest.mark.parametrize("exponent", [-1.0, 1.0, 2.0, 3.0, 3.5])
def test_a_power_is_slow_only_if_xla_leaves_it_one(exponent):
    step, args = gradient(lambda h: h**exponent, scanned), inputs(scanned)
    assert count_slow(step, *args) == count_compiled("power", jax.jit(step), *args)


def test_nor_is_a_divisor_since_to_save_it_would_compute_it_twice():
    step, x = lambda x: (x / x**0.75, x**0.75), normal(0, 64)
    assert count_compiled("power", jax.jit(step), x) == 2
    assert count_slow(step, x) == 0


def test_an_exponent_may_be_a_tracer_from_outside():
    def run(exponent):
        program = loops.build(jax.make_jaxpr(lambda x: x**exponent)(normal(0, 64)))
        return len(slow_ops.flops(program))

    assert jax.jit(run)(jnp.float32(2)) == 1
