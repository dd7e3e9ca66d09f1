import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import io_callback
from jax.experimental import pallas as pl

import jaxmem
from tests.support import (
    LAYERS,
    assert_close,
    assert_saves,
    layer,
    normal,
    scanned,
    stack,
    temporaries,
    unrolled,
    unstacked,
)


@jax.custom_vjp
def halved_gradient(x):
    return jnp.sin(x)


halved_gradient.defvjp(lambda x: (jnp.sin(x), jnp.cos(x)), lambda cos, g: (0.5 * cos * g,))


@jax.custom_jvp
def pallas_sine(x):
    def kernel(x_ref, out_ref):
        out_ref[...] = jnp.sin(x_ref[...])

    return pl.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), interpret=True)(x)


pallas_sine.defjvps(lambda t, _, x: t * jnp.cos(x))


def with_ffi_call(x, w):  # On a CPU, the factorisation and the solve are LAPACK's FFI calls.
    factor = jnp.linalg.cholesky(w @ w.T + 4 * jnp.eye(len(w)))
    return x + jnp.sin(jax.scipy.linalg.solve_triangular(factor, x.T, lower=True).T)


def with_attention(x, w):
    q = (x @ w).reshape(8, 64, 2, 16)
    return x + 0.1 * jax.nn.dot_product_attention(q, q, q, is_causal=True).reshape(x.shape)


def in_mixed_precision(x, w):
    return x + 0.3 * jnp.sin(x.astype(jnp.bfloat16) @ w.astype(jnp.bfloat16)).astype(x.dtype)


def with_odd_residuals(x, w):
    empty, scalar, index = jnp.sin(x[:0] @ w).sum(), jnp.cos(w[0, 0]), jnp.argmax(w[0])
    return jnp.where(x @ w > 0, layer(x, w), x * scalar) + empty + w[index, 0] * 0.01


@pytest.mark.parametrize(
    "block",
    [
        pytest.param(lambda x, w: x + 0.3 * halved_gradient(x @ w), id="custom_vjp"),
        pytest.param(lambda x, w: x + 0.3 * pallas_sine(x @ w), id="pallas"),
        with_ffi_call,
        with_attention,
        with_odd_residuals,
    ],
)
def test_layers_with_opaque_work(block):
    assert_saves(jax.value_and_grad(scanned(block)), *stack())


@pytest.mark.parametrize(("form", "make"), [(unrolled, unstacked), (scanned, stack)])
@pytest.mark.slow
def test_mixed_precision(form, make):
    assert_saves(jax.value_and_grad(form(in_mixed_precision)), *make(), tolerance=0.05)


def test_float0_gradients_of_integer_inputs():
    def loss(weights, x, shifts):
        def body(x, both):
            return layer(x, both[0]) + 0.01 * both[1], both[1] + 1

        return (jax.lax.scan(body, x, (weights, shifts))[0] ** 2).mean()

    step = jax.grad(loss, (0, 2), allow_int=True)
    assert_saves(step, *stack(), jnp.arange(LAYERS), offload=False)


def test_vmap_of_grad():
    weights, _ = stack()
    assert_saves(jax.vmap(jax.grad(scanned()), (None, 0)), weights, normal(2, 2, 512, 32))


@pytest.mark.slow
def test_second_derivatives():
    def penalty(weights, x):
        return (jax.grad(scanned(), 1)(weights, x) ** 2).sum()

    assert_saves(jax.grad(penalty), *stack())


def test_two_gradients_in_one_step():
    def step(weights, x):
        for _ in range(2):
            weights = weights - 0.1 * jax.grad(scanned())(weights, x)
        return weights

    assert_saves(step, *stack())


def test_a_backward_pass_written_by_hand():
    def step(weights, x):
        saved = []
        for w in weights:
            saved.append(x)
            x = jnp.tanh(x @ w)
        gradients, g = [], x
        for w, below in zip(weights[::-1], saved[::-1], strict=True):
            g = g * (1 - x**2)
            gradients.append(below.T @ g)
            x, g = below, g @ w.T
        return gradients

    assert_saves(step, *unstacked(), share=1 / 2, offload=False)


def test_dropout_has_the_same_mask_both_times_and_takes_a_python_flag():
    def step(weights, x, key, train):
        def loss(weights):
            def body(x, both):
                w, key = both
                mask = jax.random.bernoulli(key, 0.5, x.shape) if train else 1
                return x + 0.3 * mask * jnp.sin(x @ w), None

            return (jax.lax.scan(body, x, (weights, jax.random.split(key, LAYERS)))[0] ** 2).mean()

        return jax.grad(loss)(weights)

    args = *stack(), jax.random.key(0)
    fitted = jaxmem.fit(step, "min", offload=False, static_argnames="train")
    plain = jax.jit(step, static_argnames="train")
    assert temporaries(fitted, *args, train=True) <= temporaries(plain, *args, train=True) / 3
    for train in (True, False):
        assert_close(fitted(*args, train=train), plain(*args, train=train))
    fitted.verify(*args, train=True)


@pytest.mark.parametrize(
    ("kind", "form", "make"),
    [("debug", unrolled, unstacked), *((kind, scanned, stack) for kind in ("debug", "io", "pure"))],
)
def test_a_callback_in_each_layer_happens_once_and_in_order(kind, form, make):
    seen = []

    def note(value):
        seen.append(float(value))
        return np.float32(1)

    one = jax.ShapeDtypeStruct((), np.float32)
    call = {
        "debug": lambda v: jax.debug.callback(note, v, ordered=True) or 1.0,
        "io": functools.partial(io_callback, note, one, ordered=True),
        "pure": functools.partial(jax.pure_callback, note, one),
    }[kind]
    step = jax.grad(form(lambda x, w: layer(x * call(jax.lax.stop_gradient(w[0, 0])), w)))
    args = make()
    fitted = assert_saves(step, *args, offload=form is scanned)
    jax.effects_barrier()
    seen.clear()
    jax.block_until_ready(fitted(*args))
    jax.effects_barrier()
    in_order = sorted if kind == "pure" else list
    assert in_order(seen) == in_order(float(w[0, 0]) for w in args[0])


@pytest.mark.slow
@pytest.mark.parametrize(("form", "make"), [(unrolled, unstacked), (scanned, stack)])
def test_a_ref_is_added_to_once(form, make):
    def step(weights, x, count):
        def block(x, w):
            count[...] += 1
            return layer(x, w)

        return jax.grad(form(block))(weights, x)

    args, count = make(), jax.new_ref(jnp.int32(0))
    fitted = jaxmem.fit(step, "min")
    assert_close(fitted(*args, count), jax.jit(jax.grad(form()))(*args))
    assert count[...] == LAYERS
    assert temporaries(fitted, *args, count) <= temporaries(jax.jit(step), *args, count) / 3
    fitted.verify(*args, count)
    assert count[...] == LAYERS


def test_an_unrepeatable_random_op_gives_a_gradient_of_its_own_draw():
    def loss(scale, x):
        total = 0.0
        for _ in range(8):
            total += (scale * jnp.exp(jax.lax.rng_uniform(0.0, 1.0, x.shape) + x)).sum()
        return total

    scale, x = normal(0, 256, 32), normal(1, 256, 32)
    value, gradient = jaxmem.fit(jax.value_and_grad(loss), "min", offload=False)(scale, x)
    np.testing.assert_allclose((gradient * scale).sum(), value, rtol=1e-3)  # The loss is linear.


@pytest.mark.parametrize(
    ("choose", "primitive"),
    [
        (lambda h: jax.lax.top_k(h, 2)[0].sum(), "top_k"),
        (lambda h: h[jnp.argmax(h)], "argmax"),
        (lambda h: jnp.linalg.eigh(h[:4].reshape(2, 2) + jnp.diag(h[:2] + 9))[0][0] / 9, "eigh"),
        (lambda h: jnp.linalg.svd(h.reshape(16, 2), full_matrices=False)[1][0] / 9, "svd"),
        (lambda h: jnp.linalg.qr(h.reshape(16, 2))[1][0, 0] ** 2 / 99, "qr"),
        (lambda h: jnp.linalg.solve(h[:16].reshape(4, 4) + 9 * jnp.eye(4), h[-4:])[0], "lu"),
    ],
)
def test_a_discrete_choice_is_never_made_twice(choose, primitive):
    step = jax.grad(scanned(lambda x, w: x + 0.1 * jax.vmap(choose)(x @ w)[:, None]))
    fitted = jaxmem.fit(step, policy=jaxmem.policies.RECOMPUTE_ALL)
    assert len(re.findall(rf"= {primitive}\b", str(fitted.trace(*stack(4)).jaxpr))) == 1
    assert_close(fitted(*stack(4)), jax.jit(step)(*stack(4)))


def test_a_maximum_is_recomputed_with_the_values_that_it_is_compared_with():
    step = jax.grad(scanned(lambda x, w: x + 0.1 * (x @ w).max(-1, keepdims=True)))
    policy = jaxmem.policies.recompute(ops=["dots", "eq", "convert_element_type"])
    fitted = jaxmem.fit(step, policy=policy)
    assert str(fitted.trace(*stack(4)).jaxpr).count("= reduce_max[") == 2
    assert_close(fitted(*stack(4)), jax.jit(step)(*stack(4)))


def test_the_plan_names_what_it_could_not_plan():
    def block(x, w):
        draw = jax.pure_callback(np.cos, x, jax.lax.stop_gradient(x))
        return x + 0.1 * (x @ w) * draw

    plan = jaxmem.fit(jax.grad(scanned(block)), "min", offload=False).plan(*stack())
    assert "Not planned: pure_callback at tests/fit/test_opaque_work.py" in str(plan)


def dropped(x, w, key):
    return x + jnp.where(jax.random.bernoulli(key, 0.5, x.shape), jnp.sin(x @ w), 0)


@pytest.mark.parametrize("way", ["fit", "checkpoint"])
def test_the_check_for_reused_keys_passes_a_rerun_and_still_finds_a_reuse(way):
    policy, args = jaxmem.policies.RECOMPUTE_ALL, unstacked(2)

    def gradient(block, keys_of):
        def loss(weights, x, key):
            for w, own in zip(weights, keys_of(key), strict=True):
                x = block(x, w, own)
            return x.sum()

        return jax.grad(loss)

    def run(keys_of):
        if way == "fit":
            return jaxmem.fit(gradient(dropped, keys_of), policy=policy)(*args, jax.random.key(0))
        step = gradient(jaxmem.checkpoint(dropped, policy), keys_of)
        return jax.jit(step)(*args, jax.random.key(0))

    expected = jax.jit(gradient(dropped, jax.random.split))(*args, jax.random.key(0))
    with jax.debug_key_reuse(True):
        assert_close(run(jax.random.split), expected)
        with pytest.raises(jax.errors.KeyReuseError):
            run(lambda key: [key, key])
