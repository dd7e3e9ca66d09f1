"""Where the state lives: on a mesh, as shapes, and after it is saved and restored."""

import copy
import pickle
import re

import chex
import jax
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxmem
from jaxmem._state import slices
from tests import support

ADAM = optax.adam(0.1)
TX = jaxmem.offload_state(ADAM)


@pytest.fixture(autouse=True)
def small_slices(monkeypatch):
    monkeypatch.setattr(slices, "SLICE_BYTES", 256)


def step(params, state, tx=TX):
    updates, state = tx.update(jax.tree.map(jax.numpy.sin, params), state, params)
    return optax.apply_updates(params, updates), state


jitted = jax.jit(step, static_argnums=2)


def weights():
    return {"rows": support.normal(0, 8, 12), "columns": support.normal(1, 8, 12)}


def places(tree):
    return jax.tree.map(lambda leaf: leaf.sharding, tree)


def by_orbax(state, folder):
    orbax = pytest.importorskip("orbax.checkpoint")
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), weights())
    with orbax.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "state", state)
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder / "state", TX.init(shapes))


ROUND_TRIPS = {
    "pickle": lambda state, _: pickle.loads(pickle.dumps(state)),
    "deepcopy": lambda state, _: copy.deepcopy(state),
    "orbax": by_orbax,
    "numpy": lambda state, _: jax.device_get(state),
}


@pytest.mark.parametrize("means", ROUND_TRIPS)
def test_a_restored_state_trains_on_to_the_same_result(means, tmp_path):
    params, state = jitted(weights(), TX.init(weights()))
    restored = ROUND_TRIPS[means](state, tmp_path)
    if means != "numpy":
        assert places(restored) == places(state)
    found, expected = jitted(*jitted(params, restored)), jitted(*jitted(params, state))
    assert places(found) == places(expected)
    chex.assert_trees_all_equal(*jax.device_get((found, expected)))


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.parametrize("wrap", [jax.jit, jaxmem.fit])
def test_the_state_is_divided_as_the_parameters_are(kind, wrap):
    mesh = jax.make_mesh((4,), ("x",), axis_types=(AxisType[kind],))
    specs = {"rows": P("x", None), "columns": P(None, "x")}
    params = jax.device_put(weights(), {k: NamedSharding(mesh, s) for k, s in specs.items()})
    chex.clear_trace_counter()
    once = wrap(chex.assert_max_traces(lambda *args: step(*args), 1), donate_argnums=(0, 1))
    with jax.set_mesh(mesh):
        state = TX.init(params)
        for _ in range(2):
            for name, moment in optax.tree.get(state, "nu").items():
                place = NamedSharding(mesh, specs[name], memory_kind="pinned_host")
                assert moment.sharding.is_equivalent_to(place, 2)
            params, state = once(params, state)
        assert "all-gather" not in once.lower(params, state).compile().as_text()
    expected = jitted(*jitted(weights(), ADAM.init(weights()), ADAM), ADAM)
    support.assert_close((params, state.inner_state), expected, 1e-5)


@pytest.fixture
def mixed():
    return jax.make_mesh((2, 2), ("x", "y"), axis_types=(AxisType.Auto, AxisType.Explicit))


MIXED_SPECS = {"rows": P("x", "y"), "columns": P(None, "y")}
MEANS = {
    "eager": lambda _: step,
    "jit": lambda args: jax.jit(step, out_shardings=places(args)),
    "fit": lambda _: jaxmem.fit(step, donate_argnums=(0, 1)),
    "planned": lambda _: jaxmem.fit(step, policy=jaxmem.policies.recompute(ops="sin")),
}


@pytest.mark.parametrize("means", MEANS)
def test_the_state_stays_on_the_host_when_a_mesh_has_both_kinds_of_axis(means, mixed):
    with jax.set_mesh(mixed):
        params = jax.device_put(weights(), MIXED_SPECS)
        args = params, TX.init(params)
        run = MEANS[means](args)
        for _ in range(2):
            args = run(*args)
            for name, moment in optax.tree.get(args[1], "nu").items():
                place = NamedSharding(mixed, MIXED_SPECS[name], memory_kind="pinned_host")
                assert moment.sharding.is_equivalent_to(place, 2)
    expected = jitted(*jitted(weights(), ADAM.init(weights()), ADAM), ADAM)
    support.assert_close((args[0], args[1].inner_state), expected, 1e-5)


def test_on_such_a_mesh_a_state_in_device_memory_gives_a_warning(mixed):
    with jax.set_mesh(mixed):
        params = jax.device_put(weights(), MIXED_SPECS)
        state = TX.init(params)
        jitted.trace(params, jax.device_get(state))  # Restored from NumPy, which is no mistake.
        state = jax.tree.map(lambda x: jax.device_put(np.asarray(x), x.sharding.spec), state)
        with pytest.warns(UserWarning, match="out_shardings"):
            jitted.trace(params, state)


def test_updates_inside_shard_map():
    mesh = jax.make_mesh((2,), ("x",))
    params = jax.device_put(support.normal(0, 16, 12), NamedSharding(mesh, P("x")))
    state = TX.init(params)
    specs = jax.tree.map(lambda place: place.spec, places((params, state)))
    found, _ = jax.jit(jax.shard_map(step, mesh=mesh, in_specs=specs, out_specs=specs))(
        params, state
    )
    whole = np.asarray(params)
    support.assert_close(found, jitted(whole, ADAM.init(whole), ADAM)[0], 1e-5)


@pytest.mark.parametrize("donated, pairs", [((0, 1), {0: 3, 2: 1, 3: 2}), (0, {0: 3})])
def test_a_donated_buffer_goes_to_a_result_in_its_own_memory(donated, pairs):
    """The arguments are weights, count, mu, nu; the results are count, mu, nu, weights."""
    params = support.normal(0, 4)
    swapped = jax.jit(lambda *args: step(*args)[::-1], donate_argnums=donated)
    header = swapped.lower(params, TX.init(params)).compile().as_text().splitlines()[0]
    found = {int(a): int(r) for r, a in re.findall(r"\{(\d+)\}: \((\d+),", header) if a != "1"}
    assert found == pairs
    expected = jitted(params, ADAM.init(params), ADAM)[0]
    support.assert_close(swapped(params, TX.init(params))[1], expected, 1e-5)
