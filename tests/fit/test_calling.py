"""A fitted step is called as a jitted one is."""

import contextlib
import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmem
from jaxmem._fit import budget as budgets
from jaxmem._units import parse_budget
from tests.support import assert_close, finish, peak, scanned, stack, start


@pytest.mark.parametrize(
    ("budget", "nbytes"),
    [
        (8_000_000_000, 8 * 10**9),
        (8e9, 8 * 10**9),
        (np.int64(5), 5),
        ("12GiB", 12 * 2**30),
        (" 12 gb ", 12 * 10**9),
        ("1.5 MiB", 3 * 2**19),
        ("1_000", 1000),
    ],
)
def test_budget_forms(budget, nbytes):
    assert parse_budget(budget) == nbytes


@pytest.mark.parametrize(
    "budget", ["12 gigs", "", "-1GB", "0%", "120%", "GiB", "1e999", 0, -5, True, float("nan"), [1]]
)
def test_a_malformed_budget_shows_the_accepted_forms(budget):
    with pytest.raises(ValueError, match=r'8e9.*"12GiB".*"80%".*"min".*None'):
        jaxmem.fit(jnp.sin, budget)


@pytest.mark.parametrize("budget", [0.5, "0.5"])
def test_a_bare_fraction_is_ambiguous(budget):
    with pytest.raises(ValueError, match=r'ambiguous.*"80%"'):
        jaxmem.fit(jnp.sin, budget)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"offload": "no"}, TypeError, "offload must be True or False"),
        ({"host_budget": "80%"}, ValueError, "host_budget='80%'"),
        ({"donate": 0}, TypeError, "donate"),
        ({"plan": 3}, TypeError, "plan must be"),
        ({"policy": jax.checkpoint_policies.dots_saveable}, TypeError, "jaxmem.policies"),
    ],
)
def test_bad_options_are_refused_at_once(options, error, message):
    with pytest.raises(error, match=message):
        jaxmem.fit(jnp.sin, "1GiB", **options)


def test_a_share_is_an_error_on_a_cpu():
    with pytest.raises(ValueError, match="no limit"):
        jaxmem.fit(jnp.sin, "80%")(1.0)


def test_none_and_shares_go_by_the_fullest_device(monkeypatch):
    first, second = jax.devices()[:2]
    x = jax.device_put(jnp.ones(100), first)
    monkeypatch.setattr(budgets.limits, "limit_bytes", {first: 10_000, second: 9000}.get)
    monkeypatch.setattr(budgets.limits, "free_bytes", {first: 5000, second: 8000}.get)
    assert budgets.resolve(None, [first, second], [x, x], None) == 5000 + x.nbytes
    assert budgets.resolve(parse_budget("80%"), [first, second], [x], None) == 7200


def test_decorator_forms_and_methods():
    class Model:
        @jaxmem.fit("1MiB", static_argnums=0)
        def double(self, x):
            """Doubles."""
            return 2 * x

    assert Model().double(2) == jaxmem.fit(budget="1MiB")(lambda x: 2 * x)(2) == 4
    assert Model.double.__doc__ == "Doubles."


def test_static_and_keyword_arguments_in_a_rewritten_step():
    def step(weights, power, *, x, scale=1.0):
        return jax.grad(lambda w: scale * scanned()(w, x) ** power)(weights)

    weights, x = stack(8)
    plain = jax.jit(step, static_argnames="power")
    budget = peak(plain, weights, 2, x=x, scale=3.0) * 2 // 3
    fitted = jaxmem.fit(step, budget, static_argnames="power")
    assert_close(fitted(weights, 1, x=x, scale=3.0), plain(weights, 1, x=x, scale=3.0))
    expected = plain(weights, 2, x=x, scale=5.0)
    assert_close(fitted(weights, power=2, scale=5.0, x=np.asarray(x)), expected)
    traced = fitted.trace(weights, 2, x=x, scale=3.0)
    assert isinstance(traced, jax.stages.Traced)
    assert_close(traced.lower().compile()(weights, x=x, scale=5.0), expected)


def test_a_step_is_traced_once_for_each_set_of_types_and_settings():
    traces = []

    @jaxmem.fit
    def step(x, rate):
        traces.append(jax.config.jax_default_matmul_precision)
        return x @ x * rate

    x = jnp.ones((2, 2))
    step.plan(jax.ShapeDtypeStruct(x.shape, x.dtype), 0.5)
    for rate in (0.1, 0.2):
        x = step(x, rate)
    step(jax.device_put(x, jax.devices()[0]), 0.3)
    assert traces == [None]
    with jax.default_matmul_precision("highest"):
        step(x, 0.1)
    step(jnp.ones((3, 3)), 0.1)
    assert traces == [None, "highest", None]


def test_each_call_gets_the_plan_for_its_own_kinds_of_leaves():
    def step(x, other):
        return x + 1, other

    fitted, x = jaxmem.fit(step), jnp.ones(2)
    keys = jax.random.key(0), jax.random.split(jax.random.key(0))
    others = [np.ones(2, "f4"), np.ones(3, "f4"), 1, 1.0, *keys, x, x[:1], "text", "more text"]
    for other in others * 2:
        result = fitted(x, other)[1]
        if isinstance(other, str):
            assert result == other
        else:
            assert jax.typeof(result) == jax.typeof(jax.jit(step)(x, other)[1])


def test_a_step_runs_on_the_device_of_its_arguments():
    step, args = jaxmem.fit(jax.grad(scanned()), "min"), stack(4)
    for device in jax.devices()[1:3]:
        assert step(*jax.device_put(args, device)).devices() == {device}


def test_inside_another_transformation_it_warns_and_is_right():
    with pytest.warns(UserWarning, match="outermost"):
        chex.assert_trees_all_close(jax.grad(jaxmem.fit(jnp.sin, "1MiB"))(1.0), jnp.cos(1.0))


@pytest.mark.parametrize(
    "step", [lambda x: None, lambda x: (x, x, 1.0), lambda x: x.T, lambda x: x[:0] + 1]
)
def test_steps_with_nothing_to_plan(step):
    x, fitted = jnp.ones((4, 4)), jaxmem.fit(step, "min")
    chex.assert_trees_all_equal(fitted(x), jax.jit(step)(x))
    assert "peak" in str(fitted.plan(x))


def test_verify_notices_a_step_that_differs_and_spares_the_arguments():
    def step(x):
        factor = jax.pure_callback(lambda: np.float32(next(calls)), x[0])
        return {"scaled": x * factor}

    calls = itertools.chain([1, 2], itertools.repeat(1))  # The second run is the fitted one.
    x = jnp.arange(4.0)
    with pytest.raises(AssertionError, match=r"results\['scaled'\]"):
        jaxmem.fit(step, donate_argnums=0).verify(x)
    assert not x.is_deleted()


@pytest.mark.parametrize("side", [1, -1])
@pytest.mark.parametrize("roundings", [0, 100])
def test_verify_allows_a_jump_only_where_one_rounding_makes_it(side, roundings):
    gap = roundings * np.finfo(np.float32).eps

    def step(x):
        error = jax.pure_callback(lambda: np.float32(next(errors)), x[0])
        return jax.grad(lambda x: jax.nn.relu(side * (x - 1) - gap + error).sum())(x)

    errors = itertools.chain([0, gap + 1e-7], itertools.repeat(0))
    differs = pytest.raises(AssertionError, match="off by 1,")
    with differs if roundings else contextlib.nullcontext():
        jaxmem.fit(step).verify(jnp.ones(1))


def test_verify_refuses_at_once_if_the_plain_step_cannot_fit():
    step = jaxmem.fit(lambda x: jnp.sort(jnp.outer(x, x).ravel())[7])
    with pytest.raises(MemoryError, match="smaller batch"):
        step.verify(jnp.ones(2**20))


def test_importing_starts_no_backend_and_loads_no_native_code():
    code = """
        import jaxmem, jax
        assert "libjaxmem" not in open("/proc/self/maps").read()
        jax.config.update("jax_num_cpu_devices", 3)  # Raises once a backend has started.
        print(jax.device_count())
    """
    assert finish(start(code)).strip() == "3"
