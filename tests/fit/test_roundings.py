"""Roundings may run twice, but the backward pass never mixes the numbers of two runs."""

import re

import jax
import jax.numpy as jnp
import pytest

import jaxmem
from benchmarks.measure import hand_jit
from jaxmem import policies
from tests.support import assert_close, normal, peak, scanned, stack, unrolled, unstacked


def straight_through(x, rounded):
    return x + jax.lax.stop_gradient(rounded - x)


def scale_of(x):
    return jnp.abs(x).max(-1, keepdims=True) / 127


def by_floats(x):
    return straight_through(x, jnp.round(x / scale_of(x)) * scale_of(x))


def by_integers(x):
    return straight_through(x, jnp.round(x / scale_of(x)).astype(jnp.int32) * scale_of(x))


def with_a_learnt_scale(x):
    scale = jnp.abs(x).mean() / 50
    return jnp.clip(straight_through(x / scale, jnp.round(x / scale)), -128, 127) * scale


def quantized(quantize):
    def block(x, w):
        wide = jnp.tile(w, 4)
        return x + 0.1 * quantize(jnp.sin(quantize(x) @ quantize(wide))) @ quantize(wide.T)

    return block


@pytest.mark.slow
@pytest.mark.parametrize(
    ("quantize", "model", "inputs"),
    [
        (by_floats, unrolled, unstacked),
        (by_integers, scanned, stack),
        (with_a_learnt_scale, unrolled, unstacked),
    ],
)
def test_quantized_layers_fit_in_a_checkpoints_peak(quantize, model, inputs):
    block, args = quantized(quantize), inputs(8)
    step, budget = (
        jax.grad(model(block)),
        peak(hand_jit(jax.grad(model(jax.checkpoint(block)))), *args),
    )
    fitted = jaxmem.fit(step, budget, offload=False)
    assert peak(fitted, *args) <= budget
    assert_close(fitted(*args), jax.jit(step)(*args), 2e-3)


def test_a_checkpoint_saves_no_quantized_operand():
    (w,), x = unstacked(1)
    _, pullback = jax.vjp(jaxmem.checkpoint(quantized(by_floats), policies.RECOMPUTE_ALL), x, w)
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(pullback)) <= x.nbytes + w.nbytes


def saved(x):
    with jax.named_scope("saved"):
        return jnp.copy(x)


def between(table, index, share):
    index = index.astype(jnp.int32).reshape(share.shape)
    return table[index] * (1 - share) + table[index + 1] * share


def interpolated(x, table, index=lambda x: x, share=lambda x: x):
    return between(table, index(jnp.floor(x)), share(x - jnp.floor(x)))


def with_a_scale(x, table, w):
    scale = 2 ** jnp.floor(x[:, :1])
    return saved(jnp.sin(x) / scale @ w) * scale


def with_a_scale_for_each_element(x, table, w):
    scale = 2 ** jnp.floor(x)
    return saved(jnp.sin(x) / scale @ jnp.diag(w[0])) * scale @ w


def by_a_branch(x, table, w):
    return saved(jax.lax.cond(x.min() >= 1, jnp.sin, jnp.cos, x @ w))


def by_rows_in_a_scan(x, table, w):
    index = (x[..., None] >= jnp.arange(1, 9)).sum(-1)
    return jax.lax.map(lambda row: between(table, *row), (index, saved(x - index))) @ w


def by_the_chosen_rows(x, table, w):
    (rows,) = jnp.nonzero(x[:, 0] >= 4, size=len(x))
    return jnp.zeros_like(x).at[rows].add(saved(x[rows] @ w) ** 2 / 99)


CASES = {
    "interpolation": lambda x, table, w: interpolated(x, table) @ w,
    "saved index": lambda x, table, w: interpolated(x, table, index=saved) @ w,
    "saved share": lambda x, table, w: interpolated(x, table, share=saved) @ w,
    "two casts": lambda x, table, w: (
        between(table, saved(x.ravel().astype(int)), x - x.astype(int)) @ w
    ),
    "an offset": lambda x, table, w: (
        between(table, jnp.floor(x + 1) - 1, x - saved(jnp.floor(x))) @ w
    ),
    "a factor": lambda x, table, w: (
        between(table, saved((2 * x).astype(int) // 2), x - jnp.floor(x)) @ w
    ),
    "bins": lambda x, table, w: (
        between(table, index := (x[..., None] >= jnp.arange(1, 9)).sum(-1), saved(x - index)) @ w
    ),
    "searchsorted": lambda x, table, w: (
        between(table, index := jnp.searchsorted(jnp.arange(1.0, 9), x, "right"), saved(x - index))
        @ w
    ),
    "nonzero": by_the_chosen_rows,
    "branch": by_a_branch,
    "index into a scan": by_rows_in_a_scan,
    "remainder": lambda x, table, w: between(table, jnp.floor(x), x % 1) @ w,
    "divmod": lambda x, table, w: between(table, saved(x // 1), x % 1) @ w,
    "scale": with_a_scale,
    "scale for each element": with_a_scale_for_each_element,
}


@pytest.mark.parametrize("case", CASES)
def test_the_backward_pass_goes_by_the_numbers_of_one_run(case, drift):
    def loss(table, w, x):
        return (jnp.sin(CASES[case](drift(saved(x)), table, w)) * x).sum()

    # The first run of `drift` leaves each element on a boundary, and the second takes it across.
    args = normal(1, 10), normal(2, 32, 32) / 6, jnp.clip(jnp.round(normal(0, 64, 32)), -3, 3) + 4
    step = jax.value_and_grad(loss, (0, 1))
    fitted = jaxmem.fit(step, policy=policies.keep(scope="saved") | policies.RECOMPUTE_ALL)
    assert_close(fitted(*args), jax.jit(step)(*args))
    if case == "interpolation":
        assert str(fitted.trace(*args).jaxpr).count("= floor ") == 2


def index_of(x):
    return jnp.floor(x).astype(int)


def leaving_a_scan(w, x):
    def row(x):
        index = index_of(x @ w)
        return index, jnp.sin(x @ w - index) @ w

    index, y = jax.lax.map(row, x)
    return y * index


def penalty(w, x):
    return jax.grad(lambda x: jnp.sin(jnp.sin(x - index_of(x)) @ w).sum())(x @ w)


ONCE = {
    "it picks a row": lambda w, x: w[index_of((x @ w)[:, 0])] @ w,
    "a sum carries it along": lambda w, x: jnp.sin(index_of(x @ w).cumsum(1) * x) @ w,
    "it leaves a scan": leaving_a_scan,
    "two passes read it": penalty,
}


@pytest.mark.parametrize("case", ONCE)
def test_a_rounding_runs_once_if_more_than_its_element_hangs_on_it(case):
    step = jax.value_and_grad(lambda w, x: jnp.sin(ONCE[case](w, x)).sum())
    fitted = jaxmem.fit(step, policy=policies.RECOMPUTE_ALL)
    assert str(fitted.trace(normal(0, 32, 32), normal(1, 64, 32)).jaxpr).count("= floor ") == 1


def test_the_plan_and_the_error_name_a_rounding_that_holds_memory():
    step = jax.grad(unrolled(lambda x, w: x + jnp.sin(by_floats(x @ w))))
    note = r"Not planned: round at tests/fit/test_roundings.py:\d+ \(by_floats\) could choose"
    assert re.search(note, str(jaxmem.fit(step, "min", offload=False).plan(*unstacked(24))))
    with pytest.raises(jaxmem.BudgetError, match=note):
        jaxmem.fit(step, 1000, offload=False).plan(*unstacked(4))
