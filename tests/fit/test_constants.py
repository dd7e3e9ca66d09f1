"""An exponent or a divisor that follows from constants is a constant to XLA."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jaxmem
from jaxmem import policies
from jaxmem._graph import loops
from tests.support import assert_close, count_compiled, scanned, stack, unrolled, unstacked


def cubed(x, w):
    return x + 0.1 * jnp.tanh((x @ w) ** 3.0)


@pytest.mark.parametrize(("loop", "inputs"), [(unrolled, unstacked), (scanned, stack)])
def test_the_derivative_of_a_cube_is_a_product(loop, inputs):
    step, args = jax.grad(loop(cubed)), inputs(3)
    fitted = jaxmem.fit(step, "min", offload=False)
    assert (
        count_compiled("power", fitted, *args) == count_compiled("power", jax.jit(step), *args) == 0
    )
    assert_close(fitted(*args), jax.jit(step)(*args))


@pytest.mark.h100
def test_so_it_is_on_an_h100():
    fitted = jaxmem.fit(jax.grad(unrolled(cubed)), "min", offload=False, target="h100")
    assert count_compiled("power", fitted, *unstacked(3)) == 0


def test_and_under_a_checkpoint():
    block = lambda x, w: cubed(cubed(x, w), w)  # noqa: E731
    step = jax.jit(jax.grad(unrolled(jaxmem.checkpoint(block, policies.keep()))))
    assert count_compiled("power", step, *unstacked(3)) == 0
    assert_close(step(*unstacked(3)), jax.jit(jax.grad(unrolled(block)))(*unstacked(3)))


def test_and_where_it_varies_over_a_mesh():
    mesh = jax.make_mesh((4,), ("data",), axis_types=(jax.sharding.AxisType.Auto,))
    block = jax.shard_map(cubed, mesh=mesh, in_specs=(P("data"), P()), out_specs=P("data"))
    with jax.set_mesh(mesh):
        step, args = jax.grad(unrolled(block)), unstacked(2)
        fitted = jaxmem.fit(step, "min", offload=False)
        assert count_compiled("power", fitted, *args) == 0
        assert_close(fitted(*args), jax.jit(step)(*args))


def test_a_remainder_is_taken_by_a_constant():
    block = lambda x, w: x + 0.1 * jnp.square((x @ w) % 2 - 1)  # noqa: E731
    step, args = jax.grad(unrolled(block)), unstacked(3)
    fitted = jaxmem.fit(step, "min", offload=False)
    text = fitted.lower(*args).compile().as_text()
    constants = re.findall(r"(%\S+) = \S+ broadcast\(%constant", text)
    divisors = re.findall(r" remainder\(%\S+, (%[^)]+)\)", text)
    assert len(divisors) >= 3 and set(divisors) <= set(constants)
    assert_close(fitted(*args), jax.jit(step)(*args))


def test_so_is_a_whole_quotient():
    def block(x, w):
        y = x @ w
        level = (8 * y).astype(int)
        return x + 0.1 * jnp.sin(y * (level // 3 + level % 5))

    step, args = jax.grad(unrolled(block)), unstacked(1)
    fitted = jaxmem.fit(step, policy=policies.KEEP_DOTS)
    text = fitted.lower(*args).compile().as_text()
    constants = re.findall(r"(%\S+) = \S+ broadcast\(%constant", text)
    divisors = re.findall(r"= s32\S+ (?:remainder|divide)\(%\S+, (%[^)]+)\)", text)
    assert divisors and set(divisors) <= set(constants)
    assert_close(fitted(*args), jax.jit(step)(*args))


def test_an_exponent_that_a_loop_changes_is_no_constant():
    def loss(weights, x):
        def body(carry, w):
            x, exponent = carry
            return (x + 0.1 * jax.nn.sigmoid(x @ w) ** exponent, exponent - 1), None

        return jax.lax.scan(body, (x, jax.lax.sub(5.0, 1.0)), weights)[0][0].sum()

    fitted, args = jaxmem.fit(jax.grad(loss), "min", offload=False), stack(3)
    assert_close(fitted(*args), jax.jit(jax.grad(loss))(*args))


@pytest.mark.parametrize("source", ["bool", "uint8", "int32", "bfloat16", "float32"])
def test_a_number_is_what_xla_computes_or_else_unknown(source):
    types = "bool", "uint8", "int8", "int32", "float8_e4m3fn", "bfloat16", "float32", "complex64"
    with np.errstate(all="ignore"):
        given = np.array([0, 1, -1, 2.5, 1.3, 200, 1e9, np.inf, np.nan]).astype(jnp.dtype(source))

    @jax.jit  # Or JAX would convert them as it traces.
    def derive(x):
        found = [jax.lax.convert_element_type(x, dtype) for dtype in types]
        return [
            *found,
            *(jnp.where(y == 0, y.dtype.type(1), y - y.dtype.type(1)) for y in found[1:]),
        ]

    step = jax.jit(lambda: [derive(x) for x in given])
    numbers = [value.number for value in loops.build(step.trace().jaxpr).outputs]
    results = [x.item() for x in jax.tree.leaves(step())]
    known = [pair for pair in zip(numbers, results, strict=True) if pair[0] is not None]
    assert len(known) > len(numbers) / 4
    assert all(number == result for number, result in known)
