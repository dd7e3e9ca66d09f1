"""Wrapped optimizers against the same ones unwrapped."""

import functools

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxmem
from jaxmem._state import slices
from tests import support

SHAPES = {"stack": (7, 4, 8), "bias": (4,), "gain": ()}


@pytest.fixture(autouse=True)
def small_slices(monkeypatch):
    """Adam takes "stack" two rows at a time, with one left over, and the rest whole."""
    monkeypatch.setattr(slices, "SLICE_BYTES", 512)


def tree(seed, dtype=jnp.float32):
    rng = np.random.default_rng(seed)
    return {name: jnp.asarray(rng.standard_normal(shape), dtype) for name, shape in SHAPES.items()}


def train(tx, gradients, params, jit=jax.jit, **extra):
    @jit
    def step(params, state, gradient):
        updates, state = tx.update(gradient, state, params, **extra)
        return optax.apply_updates(params, updates), state

    state = jit(tx.init)(params)
    for gradient in gradients:
        params, state = step(params, state, gradient)
    return params, state


def assert_same_training(tx, gradients, params, **options):
    found, state = train(jaxmem.offload_state(tx), gradients, params, **options)
    expected = train(tx, gradients, params, **options)
    chex.assert_trees_all_equal_shapes_and_dtypes((found, state.inner_state), expected)
    found, expected = jax.device_get(((found, state.inner_state), expected))
    chex.assert_trees_all_close(found, expected, rtol=1e-5, atol=1e-6)
    for leaf in jax.tree.leaves(state):
        assert leaf.sharding.memory_kind == ("pinned_host" if leaf.size > 1 else "device")


CLIP = optax.clip_by_global_norm(0.5)
OPTIMIZERS = {
    "clip between states": optax.chain(optax.scale_by_adam(), CLIP, optax.trace(0.9)),
    "only scalars": optax.inject_hyperparams(optax.sgd)(optax.linear_schedule(0.1, 0.01, 3)),
    "update is the state": optax.trace(0.9),
    "norm of the update": optax.lamb(0.1),
    "factored": optax.adafactor(0.1, min_dim_size_to_factor=4, momentum=0.9),
    "state is the parameters": optax.contrib.schedule_free_adamw(0.1),
    "accumulating": optax.MultiSteps(optax.sgd(0.1, 0.9), 2),
    "partitioned": optax.partition(
        {"a": optax.adam(0.1), "b": optax.sgd(0.1, 0.9)}, dict(zip(SHAPES, "aba", strict=True))
    ),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_matches_the_unwrapped_optimizer(name):
    assert_same_training(OPTIMIZERS[name], [tree(seed) for seed in range(1, 5)], tree(0))


def test_a_skipped_step_leaves_no_nan_behind():
    bad = tree(2) | {"bias": jnp.full(4, jnp.nan)}
    tx = optax.apply_if_finite(optax.adam(0.1), 5)
    assert_same_training(tx, [tree(1), bad, tree(3)], tree(0))


def test_an_optimizer_that_cannot_be_divided_warns_and_is_still_right():
    with pytest.warns(UserWarning, match="needed at once"):
        assert_same_training(optax.scale_by_lbfgs(2), [tree(1), tree(2)], tree(0))


def test_works_without_jit_and_passes_extra_arguments_on():
    tx = optax.chain(optax.adam(0.1), optax.contrib.reduce_on_plateau(patience=1))
    assert_same_training(tx, [tree(1)] * 3, tree(0), jit=lambda f: f, value=1.0, unused=print)


def test_a_state_whose_dtype_changes_is_not_overwritten_in_place():
    assert_same_training(optax.adam(0.1), [tree(1)] * 2, tree(0, jnp.bfloat16))


@pytest.mark.parametrize("wrap", ["jit", "fit"])
def test_20_steps_of_adamw_with_donation_match_optax_and_trace_once(wrap):
    def step(tx, weights, state, x):
        updates, state = tx.update(jax.grad(support.scanned())(weights, x), state, weights)
        return optax.apply_updates(weights, updates), state

    plain = optax.chain(CLIP, optax.adamw(1e-2))
    tx, reference = jaxmem.offload_state(plain), jax.jit(functools.partial(step, plain))
    chex.clear_trace_counter()
    wrapped = chex.assert_max_traces(lambda *args: step(tx, *args), 1)
    options = {"budget": "min"} if wrap == "fit" else {}
    wrapped = (jaxmem.fit if options else jax.jit)(wrapped, donate_argnums=(0, 1), **options)
    weights, x = support.stack(layers=8, batch=128, width=8)
    state, expected = tx.init(weights), (weights.copy(), plain.init(weights))
    for _ in range(20):
        before = optax.tree.get(state, "mu")
        assert before.sharding.memory_kind == "pinned_host"
        weights, state = wrapped(weights, state, x)
        expected = reference(*expected, x)
        assert before.is_deleted()
    support.assert_close((weights, state.inner_state), expected, 1e-5)
    if options:
        plan = wrapped.plan(weights, state, x)
        assert plan.peak_bytes < plan.baseline_peak_bytes


def test_flax_nnx_optimizer():
    nnx = support.import_nnx()

    def trained(tx):
        model = nnx.Linear(4, 3, rngs=nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)

        @nnx.jit
        def step(model, optimizer):
            optimizer.update(model, nnx.grad(lambda m: (m(jnp.ones(4)) ** 2).sum())(model))

        step(model, optimizer), step(model, optimizer)
        return model.kernel[...]

    tx = optax.adam(0.1)
    chex.assert_trees_all_close(trained(jaxmem.offload_state(tx)), trained(tx), atol=1e-6)


def test_equinox_model_with_functions_as_leaves():
    def trained(tx):
        @eqx.filter_jit
        def step(model, state):
            gradient = eqx.filter_grad(lambda m: m(jnp.ones(4)).sum())(model)
            updates, state = tx.update(gradient, state, model)
            return eqx.apply_updates(model, updates), state

        model = eqx.nn.MLP(4, 2, 4, 1, key=jax.random.key(0))
        return eqx.filter(step(model, tx.init(eqx.filter(model, eqx.is_array)))[0], eqx.is_array)

    tx = optax.adam(0.1)
    chex.assert_trees_all_close(trained(jaxmem.offload_state(tx)), trained(tx), atol=1e-6)


def test_what_is_no_transformation_or_not_its_state_is_refused():
    with pytest.raises(TypeError, match=r"such as optax\.adamw\(1e-3\)"):
        jaxmem.offload_state(optax.adamw)
    tx = optax.adam(0.1)
    with pytest.raises(TypeError, match="must come from the init"):
        jaxmem.offload_state(tx).update(tree(1), tx.init(tree(0)))


def test_vmap_is_refused():
    tx = jaxmem.offload_state(optax.adam(0.1))
    with pytest.raises(NotImplementedError, match="cannot run under vmap"):
        jax.vmap(tx.update, (0, None))(jnp.ones((2, 3)), tx.init(jnp.ones(3)))
