"""The figures of real plans, against sizes that are worked out here."""

import dataclasses
import inspect
import json
import re
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import pytest

import jaxmem

DEPTH, BATCH, WIDTH = 6, 1024, 32
ACTIVATION, WEIGHT = BATCH * WIDTH * 4, WIDTH * WIDTH * 4
X = jax.ShapeDtypeStruct((BATCH, WIDTH), jnp.float32)
W = jax.ShapeDtypeStruct((WIDTH, WIDTH), jnp.float32)
PARAMS = {"layers": [{"w": W}] * DEPTH}
STACKED = jax.ShapeDtypeStruct((DEPTH, WIDTH, WIDTH), jnp.float32)


def layer(x, w):
    """Its backward pass needs one activation, the result, which is also the next one's input."""
    return jnp.exp(x @ w)


LAYER_LINE = f"test_figures.py:{inspect.getsourcelines(layer)[1] + 2} (layer)"


def unrolled(params, x, block=layer):
    for weights in params["layers"]:
        x = block(x, weights["w"])
    return x.sum()


def scanned(params, x):
    return jax.lax.scan(lambda x, w: (layer(x, w), None), x, params)[0].sum()


def plan_of(loss, params, budget=None, **options):
    return jaxmem.fit(jax.grad(loss), budget, **options).plan(params, X)


def row(plan, start):
    """The cells of the printed row that begins with `start`."""
    (line,) = (line for line in str(plan).splitlines() if line.strip().startswith(start))
    return re.split(r"\s{2,}", line.strip())[1:]


@pytest.fixture(scope="module")
def plain():
    return plan_of(unrolled, PARAMS)


@pytest.fixture(scope="module")
def lean_step():
    return jaxmem.fit(jax.grad(unrolled), "min", offload=False)


@pytest.fixture(scope="module")
def recomputing(lean_step):
    return lean_step.plan(PARAMS, X)


@pytest.fixture(scope="module")
def offloading():
    return plan_of(unrolled, PARAMS, "min", recompute=False)


def test_the_printed_peaks_are_xlas(lean_step, recomputing):
    for name, step in (("plain jit", jax.jit(jax.grad(unrolled))), ("fitted", lean_step)):
        xla = step.lower(PARAMS, X).compile().memory_analysis()
        sizes = [xla.argument_size_in_bytes, xla.output_size_in_bytes, xla.temp_size_in_bytes]
        printed = [cell.split() for cell in row(recomputing, name)]
        read = [float(number) * {"KiB": 2**10, "MiB": 2**20}[unit] for number, unit in printed]
        assert read == pytest.approx([*sizes, sum(sizes)], rel=0.05)


def test_layers_with_no_names_are_told_apart_by_their_weights(plain):
    expected = [(f"params['layers'][{at}]", ACTIVATION, 0, 0) for at in range(DEPTH)]
    assert list(plain._details.layers) == expected
    assert row(plain, "params['layers'][2]") == ["128.0 KiB", "-", "-"]
    assert "The step is left as it was written." in str(plain)


@pytest.mark.parametrize(("name", "column"), [("recomputing", 2), ("offloading", 3)])
def test_each_activation_has_one_fate(request, name, column):
    plan = request.getfixturevalue(name)
    moved = plan.recomputed_bytes + plan.offloaded_bytes
    *others, last = (sum(layer[1:]) for layer in plan._details.layers)
    assert others == [ACTIVATION] * (DEPTH - 1)
    # No forward op needs the last result, so a plan may keep its matmul and put off the `exp`.
    assert last == ACTIVATION or (name, last) == ("recomputing", 2 * ACTIVATION)
    assert sum(layer[column] for layer in plan._details.layers) == moved > 0
    assert plan.kept_bytes + moved == sum(others) + last


def test_the_cost_counts_the_matmuls_of_the_emitted_step(lean_step, recomputing):
    steps = jax.jit(jax.grad(unrolled)), lean_step
    before, after = (step.lower(PARAMS, X).as_text().count("dot_general") for step in steps)
    assert after > before and f"{after / before - 1:+.0%} matmul FLOPs" in str(recomputing)
    assert re.search(r"Estimated cost: \+[1-9]\d*% time", str(recomputing))


def test_the_largest_buffers_point_at_the_users_line(plain):
    nbytes, what, where = plain._details.largest[0]
    count = int(re.fullmatch(r"(\d) x float32\[1024, 32\] from exp", what)[1])
    assert nbytes == count * ACTIVATION and count >= DEPTH - 1
    assert where.endswith(LAYER_LINE) and f"{what}  {where}" in str(plain)


def test_every_offloaded_byte_goes_out_and_comes_back_within_the_step(offloading):
    details = offloading._details
    stores, fetches = ([c for c in details.copies if c.is_store == s] for s in (True, False))
    assert sum(c.nbytes for c in stores) >= offloading.offloaded_bytes  # Some go twice.
    for store, fetch in zip(stores, fetches, strict=True):
        assert 0 <= store.start <= store.end <= fetch.start <= fetch.end <= details.curves[1][-1][0]
    assert "Offloaded to a spill file, by the copy engine." in str(offloading)


@pytest.mark.parametrize("name", ["plain", "recomputing", "offloading"])
def test_a_real_plan_survives_a_file(request, tmp_path, name):
    plan = request.getfixturevalue(name)
    plan.save(tmp_path / "plan.json")
    assert jaxmem.Plan.load(tmp_path / "plan.json") == plan
    assert json.loads((tmp_path / "plan.json").read_text())["peak_bytes"] == plan.peak_bytes


def test_a_scans_layers_are_its_iterations():
    whole, lean = plan_of(scanned, STACKED), plan_of(scanned, STACKED, "min")
    (loop,) = (x for x in whole._details.layers if x.name.startswith("scan at"))
    assert loop.name.endswith("(scanned), iterations 0-5")
    assert loop.kept == 2 * DEPTH * ACTIVATION  # A scan stacks each input and each result.
    parts = [x for x in lean._details.layers if x.name.startswith("scan at")]
    assert sum(sum(part[1:]) for part in parts) == loop.kept > sum(part.kept for part in parts)


def test_numbered_scopes_name_the_layers():
    def loss(params, x):
        for at, weights in enumerate(params["layers"]):
            with jax.named_scope("model"), jax.named_scope(f"block_{at}"), jax.named_scope("mlp"):
                x = layer(x, weights["w"])
        return x.sum()

    names = [x.name for x in plan_of(loss, PARAMS)._details.layers]
    assert names == [f"model/block_{at}" for at in range(DEPTH)]


def test_casting_all_weights_first_does_not_blur_the_layers():
    def loss(params, x):
        return unrolled(*jax.tree.map(lambda a: a.astype(jnp.bfloat16), (params, x)))

    kept = {x.name: x.kept for x in plan_of(loss, PARAMS)._details.layers}
    assert kept["params['layers'][3]"] == (ACTIVATION + WEIGHT) // 2


def test_a_train_state_is_split_into_weights_and_the_rest():
    class State(NamedTuple):
        params: Any
        opt_state: Any

    def step(state, batch):
        grads = jax.grad(unrolled)(state.params, batch)
        return jax.tree.map(lambda p, g, m, v: p - g * m / v, state.params, grads, *state.opt_state)

    plan = jaxmem.fit(step).plan(State(PARAMS, (PARAMS, PARAMS)), X)
    assert "batch 128.0 KiB, state.opt_state 48.0 KiB, state.params 24.0 KiB." in str(plan)
    assert plan._details.layers[1].name == "state.params['layers'][1]"


def test_a_sharded_steps_figures_are_for_one_device():
    mesh = jax.sharding.Mesh(jax.devices()[:2], "data")

    def loss(params, x):
        def local(params, x):
            return jax.lax.psum(unrolled(params, x), "data")

        specs = jax.P(), jax.P("data")
        return jax.shard_map(local, mesh=mesh, in_specs=specs, out_specs=jax.P())(params, x)

    x = X.update(sharding=jax.NamedSharding(mesh, jax.P("data")))
    details = jaxmem.fit(jax.grad(loss)).plan(PARAMS, x)._details
    assert dict(details.arguments) == {"params": DEPTH * WEIGHT, "x": ACTIVATION // 2}
    kept = {x.name: x.kept for x in details.layers}
    assert kept["params['layers'][3]"] == pytest.approx(ACTIVATION // 2, abs=WEIGHT)


def test_a_step_with_its_own_checkpoints_says_that_the_estimates_ignore_them(plain):
    plan = plan_of(lambda params, x: unrolled(params, x, jax.checkpoint(layer)), PARAMS)
    assert "leave out its own checkpoints" in str(plan)
    assert "checkpoints" not in str(plain)


def test_a_step_that_does_nothing_has_a_plan_too(tmp_path):
    plan = jaxmem.fit(lambda: None).plan()
    assert "left as it was written" in str(plan)
    plan.plot(tmp_path / "plan.svg")
    assert dataclasses.astuple(plan)[3:6] == (0, 0, 0)
