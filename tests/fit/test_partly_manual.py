"""Steps with a `shard_map` over some of the mesh's axes, where the others stay as they were."""

import json

import jax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxmem
from tests.fit.test_stored_plans import FIXTURES, deciding, forbid_search
from tests.sharded import stored_shapes
from tests.support import assert_close, assert_saves, normal, temporaries

LAYERS, BATCH, WIDTH, HIDDEN = 16, 2048, 16, 128


def mapped(function, out_specs):
    # Without the check, no JAX adds casts of its own, and so all trace the same graph.
    return jax.shard_map(
        function,
        in_specs=(P(), P("data")),
        out_specs=out_specs,
        axis_names={"data"},
        check_vma=False,
    )


def block(w, x):
    spec = jax.typeof(x).sharding.spec if jax.typeof(x).sharding.mesh.explicit_axes else None
    return jax.lax.add(x, jax.lax.dot(jax.lax.sin(jax.lax.dot(x, w[0])), w[1], out_sharding=spec))


def loss(weights, x, block=block):
    x, _ = jax.lax.scan(lambda x, w: (block(w, x), None), x, weights)
    return jax.lax.reduce_sum(x, (0, 1))


def total(weights, x):
    return jax.lax.psum(loss(weights, x), "data")


STEPS = {  # A `shard_map` keeps the mesh of its first call, so each test makes its own.
    "inside": lambda: mapped(lambda *args: jax.lax.psum(jax.grad(loss)(*args), "data"), P()),
    "around": lambda: jax.value_and_grad(mapped(total, P())),
    "each layer": lambda: jax.grad(lambda *args: loss(*args, mapped(block, P("data")))),
}


def mesh_of(kind=AxisType.Auto):
    return jax.make_mesh((2, 2), ("data", "model"), (kind,) * 2)


def inputs(mesh):
    weights = normal(0, LAYERS, WIDTH, HIDDEN) / 4, normal(1, LAYERS, HIDDEN, WIDTH) / 64
    specs = (P(None, None, "model"), P(None, "model")), P("data")
    placed = jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)
    return jax.device_put((weights, normal(2, BATCH, WIDTH)), placed)


@pytest.mark.parametrize(
    ("where", "kind"), [*((where, AxisType.Auto) for where in STEPS), ("inside", AxisType.Explicit)]
)
def test_each_device_offloads_its_own_shard(where, kind):
    with jax.set_mesh(mesh := mesh_of(kind)):
        step, args = STEPS[where](), inputs(mesh)
        fitted = assert_saves(step, *args, recompute=False)
        ours, theirs = (each.lower(*args).compile().as_text() for each in (fitted, jax.jit(step)))
    assert max(stored_shapes(ours)) == (BATCH // 2, HIDDEN // 2)
    assert ours.count(" all-gather(") <= theirs.count(" all-gather(")


def test_planning_leaks_no_tracer():
    with jax.set_mesh(mesh := mesh_of()), jax.checking_leaks():
        assert jaxmem.fit(STEPS["inside"](), "min").plan(*inputs(mesh)).offloaded_bytes


@pytest.mark.h100
def test_four_cards_each_offload_their_own_shard():
    with jax.set_mesh(mesh := mesh_of()):
        step, args = STEPS["around"](), inputs(mesh)
        fitted = jaxmem.fit(step, "min", recompute=False, target="h100x4")
        plain = jaxmem.fit(step, target="h100x4")
        assert temporaries(fitted, *args) <= temporaries(plain, *args) / 3
        text = fitted.lower(*args).compile().as_text()
    assert max(stored_shapes(text)) == (BATCH // 2, HIDDEN // 2) and "all-gather" not in text


@pytest.mark.parametrize("is_placed", [True, False], ids=["placement stored", "probed again"])
@pytest.mark.parametrize("name", ["edition-8-mapped", "edition-9"])
def test_a_plan_makes_the_copies_that_it_was_stored_with(name, is_placed, monkeypatch):
    plan = jaxmem.Plan.load(FIXTURES / f"{name}.json")
    forbid_search(monkeypatch)
    if is_placed:
        monkeypatch.setattr("jaxmem._rewrite.probe.annotate", None)
    else:
        plan = deciding(plan, json.loads(plan._details.decisions) | {"placement": None})
    with jax.set_mesh(mesh := mesh_of()):
        step, args = STEPS["inside"](), inputs(mesh)
        fitted = jaxmem.fit(step, plan=plan)
        shapes = stored_shapes(fitted.lower(*args).compile().as_text())
        assert bool(shapes) == bool(plan.offloaded_bytes) == (name == "edition-9")
        assert temporaries(fitted, *args) < temporaries(jax.jit(step), *args) / 3
        assert_close(fitted(*args), jax.jit(step)(*args))
