"""Plans that are given, cached, or chosen by tuning."""

import dataclasses
import json
import re

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxmem
from benchmarks.measure import matmul_flops
from jaxmem import autotune, policies
from jaxmem._fit import rates
from tests.fit.test_small_bodies import scans
from tests.support import (
    ROOT,
    assert_close,
    count_compiled,
    finish,
    normal,
    peak,
    scanned,
    stack,
    start,
    unstacked,
)

STEP, BUDGET = jax.grad(scanned()), 2**20
FIXTURES = ROOT / "tests" / "fit" / "fixtures"


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXMEM_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="module")
def plan():
    return jaxmem.fit(STEP, BUDGET).plan(*stack(8))


def forbid_search(monkeypatch):
    def refuse(*args, **kwargs):
        raise AssertionError("searched")

    monkeypatch.setattr("jaxmem._planner.search.Search.best", refuse)


def test_a_saved_plan_is_used_for_its_shapes_and_others_are_planned_afresh(
    plan, tmp_path, monkeypatch
):
    plan.save(tmp_path / "plan.json")
    fitted = jaxmem.fit(STEP, BUDGET, plan=jaxmem.Plan.load(tmp_path / "plan.json"))
    assert peak(fitted, *stack(9)) <= BUDGET
    forbid_search(monkeypatch)
    assert fitted.plan(*stack(8)) == plan
    assert peak(fitted, *stack(8)) == plan.peak_bytes < plan.baseline_peak_bytes
    assert_close(fitted(*stack(8)), jax.jit(STEP)(*stack(8)))


@pytest.mark.parametrize("options", [{"offload": False}, {"host_budget": "64KiB"}])
def test_a_plan_is_the_same_without_the_options_that_it_was_made_with(options):
    fitted, args = jaxmem.fit(STEP, "min", **options), stack(8)
    again = jaxmem.fit(STEP, plan=fitted.plan(*args))
    assert peak(again, *args) == peak(fitted, *args)
    stores = (each.lower(*args).as_text().count("jaxmem_store_start") for each in (fitted, again))
    assert next(stores) == next(stores)


def test_version_1_of_the_decisions_still_builds_its_step(monkeypatch):
    def step(weights, x):  # In `lax` alone, so that every JAX traces the same graph.
        def loss(weights):
            body = lambda x, w: (jax.lax.sin(jax.lax.dot(x, w)), None)  # noqa: E731
            return jax.lax.reduce_sum(jax.lax.scan(body, x, weights)[0], (0, 1))

        return jax.grad(loss)(weights)

    forbid_search(monkeypatch)
    fitted, args = jaxmem.fit(step, plan=FIXTURES / "plan-1.json"), stack(8)
    assert peak(fitted, *args) < peak(jax.jit(step), *args) * 0.6
    assert_close(fitted(*args), jax.jit(step)(*args))


def gated(weights, x):
    def loss(weights, x):
        for w in weights:
            y = jax.lax.dot_general(x, w, (((2,), (0,)), ((), ())))
            x = jax.lax.mul(jax.lax.sin(y), x)
        return jax.lax.reduce_sum(x, (0, 1, 2))

    return jax.grad(loss)(weights, x)


def looked_up(weights, x):
    numbers = jax.lax.GatherDimensionNumbers((1, 2), (0,), (0,))

    def loss(weights, x):
        for w in weights:
            y = jax.lax.dot_general(x, w, (((2,), (0,)), ((), ())))
            at = jax.lax.broadcasted_iota("int32", (1, 1), 0)
            row = jax.lax.gather(y, at, numbers, (1, *y.shape[1:]), mode="promise_in_bounds")
            x = jax.lax.mul(jax.lax.sin(y), jax.lax.broadcast_in_dim(row, y.shape, (0, 1, 2)))
        return jax.lax.reduce_sum(x, (0, 1, 2))

    return jax.grad(loss)(weights, x)


def branching(weights, x):
    def loss(weights, x):
        for w in weights:
            y = jax.lax.dot_general(x, w, (((2,), (0,)), ((), ())))
            index = jax.lax.argmax(jax.lax.reduce_sum(w, (0,)), 0, "int32")
            x = jax.lax.switch(index, [jax.lax.neg, lambda y: jax.lax.sin(jax.lax.sin(y))], y)
        return jax.lax.reduce_sum(x, (0, 1, 2))

    return jax.grad(loss)(weights, x)


@pytest.mark.parametrize(
    ("name", "step"),
    [
        ("edition-1", gated),
        ("edition-2", gated),
        ("edition-2-lookups", looked_up),
        ("edition-3", looked_up),
        ("edition-3-conds", branching),
        ("edition-4", branching),
    ],
)
def test_a_plan_makes_the_copies_that_it_was_stored_with(name, step):
    plan = jaxmem.Plan.load(FIXTURES / f"{name}.json")
    weights, x = unstacked(6)
    args = weights, x.reshape(4, 128, 32)
    fitted = jaxmem.fit(step, plan=plan)
    text = fitted.lower(*args).as_text()
    rows = re.findall(r"@jaxmem_store_start.*-> tensor<(\d+)x128x32xf32>", text)
    assert sum(map(int, rows)) * args[1][0].nbytes == plan.offloaded_bytes
    assert_close(fitted(*args), jax.jit(step)(*args))


def cell(w, x):
    def loss(w):
        body = lambda x, _: (jax.lax.sin(jax.lax.dot(x, w)), None)  # noqa: E731
        return jax.lax.reduce_sum(jax.lax.scan(body, x, length=64, unroll=2)[0], (0, 1))

    return jax.grad(loss)(w)


@pytest.mark.parametrize(
    ("name", "forward", "stores"),
    [("edition-4-cell", [(47, 1), (17, 1)], 1), ("edition-5", [(26, 1), (38, 2)], 2)],
)
def test_a_plan_has_the_loops_that_it_was_stored_with(name, forward, stores):
    args = normal(0, 16, 16) / 4, normal(1, 16, 16)
    fitted = jaxmem.fit(cell, plan=FIXTURES / f"{name}.json")
    loops = [(params["length"], params["unroll"]) for params in scans(fitted.trace(*args).jaxpr)]
    assert loops == forward + forward[::-1]
    assert fitted.lower(*args).as_text().count("@jaxmem_store_start") == stores
    assert_close(fitted(*args), jax.jit(cell)(*args))


def convolving(weights, x):
    def loss(weights):
        body = lambda x, w: (jax.lax.sin(jax.lax.conv(x, w, (1, 1), "SAME")), None)  # noqa: E731
        return jax.lax.reduce_sum(jax.lax.scan(body, x, weights)[0], (0, 1, 2, 3))

    return jax.grad(loss)(weights)


def convolving_inputs():
    return normal(0, 12, 4, 4, 3, 3) / 6, normal(1, 2, 4, 16, 16)


@pytest.mark.parametrize(("name", "is_reordered"), [("edition-5-conv", False), ("edition-6", True)])
def test_a_plan_has_the_convolutions_that_it_was_stored_with(name, is_reordered):
    fitted, args = jaxmem.fit(convolving, plan=FIXTURES / f"{name}.json"), convolving_inputs()
    assert ("[b, f, 0, 1]x" not in fitted.lower(*args).as_text()) == is_reordered
    assert_close(fitted(*args), jax.jit(convolving)(*args))


def grouping(weights, x):
    def loss(weights, x):
        for w in weights:
            y = jax.lax.conv_general_dilated(x, w, (1, 1), "SAME", feature_group_count=2)
            x = jax.lax.sin(y)
        return jax.lax.reduce_sum(x, (0, 1, 2, 3))

    return jax.grad(loss)(weights, x)


def grouping_inputs():
    return [normal(at, 4, 2, 3, 3) / 4 for at in range(6)], normal(6, 2, 4, 16, 16)


@pytest.mark.parametrize(("name", "by_batch"), [("edition-10-groups", 6), ("edition-11", 0)])
def test_a_plan_has_the_groups_that_it_was_stored_with(name, by_batch):
    fitted, args = jaxmem.fit(grouping, plan=FIXTURES / f"{name}.json"), grouping_inputs()
    assert fitted.lower(*args).as_text().count("batch_group_count = 2") == by_batch
    assert_close(fitted(*args), jax.jit(grouping)(*args))


def wide_pools(x):
    def loss(x):
        for _ in range(4):
            x = jax.lax.reduce_window(jax.lax.sin(x), -np.inf, jax.lax.max, (6, 6), (1, 1), "SAME")
        return jax.lax.reduce_sum(x, (0, 1))

    return jax.grad(loss)(x)


@pytest.mark.parametrize(("name", "by_xla"), [("edition-10-pools", 4), ("edition-11-pools", 0)])
def test_a_plan_has_the_pools_that_it_was_stored_with(name, by_xla):
    fitted = jaxmem.fit(wide_pools, policy=policies.RECOMPUTE_ALL, plan=FIXTURES / f"{name}.json")
    x = normal(0, 64, 64)
    assert fitted.lower(x).as_text().count("stablehlo.select_and_scatter") == by_xla
    assert_close(fitted(x), jax.jit(wide_pools)(x))


def sequential(weights, x):
    def loss(weights, x):
        for w in weights:
            rows = jax.lax.transpose(jax.lax.sin(x), (1, 0, 2))
            rows = jax.lax.map(lambda row, w=w: jax.lax.dot(row, w), rows)
            x = jax.lax.transpose(rows, (1, 0, 2))
        return jax.lax.reduce_sum(x, (0, 1, 2))

    return jax.grad(loss)(weights, x)


def sequential_inputs():
    return unstacked(4)[0], normal(0, 64, 16, 32)


@pytest.mark.parametrize(("name", "copies"), [("edition-11-rows", False), ("edition-12", True)])
def test_a_plan_has_the_loop_operands_that_it_was_stored_with(name, copies):
    plan, args = jaxmem.Plan.load(FIXTURES / f"{name}.json"), sequential_inputs()
    fitted = jaxmem.fit(sequential, plan=plan)
    text = fitted.lower(*args).as_text()
    assert ("tensor<16x2048xf32>" in text) == copies
    assert text.count("@jaxmem_store_start") * args[1].nbytes == plan.offloaded_bytes > 0
    assert_close(fitted(*args), jax.jit(sequential)(*args))


def quantized(weights, x):
    def loss(weights, x):
        for w in weights:
            y = jax.lax.dot(x, w)
            x = jax.lax.dot(jax.lax.add(y, jax.lax.stop_gradient(jax.lax.round(y))), w)
        return jax.lax.reduce_sum(x, (0, 1))

    return jax.value_and_grad(loss)(weights, x)


@pytest.mark.parametrize(("name", "rounds"), [("edition-12-rounds", 3), ("edition-13", 6)])
def test_a_plan_has_the_roundings_that_it_was_stored_with(name, rounds):
    fitted = jaxmem.fit(quantized, policy=policies.RECOMPUTE_ALL, plan=FIXTURES / f"{name}.json")
    args = jax.tree.map(lambda x: np.round(4 * x) / 4, unstacked(3))
    assert str(fitted.trace(*args).jaxpr).count("= round[") == rounds
    assert_close(fitted(*args), jax.jit(quantized)(*args))


def forking(weights, x):
    def loss(weights, x):
        y = jax.lax.dot(x, weights[0])
        y = jax.lax.mul(jax.lax.exp(y), jax.lax.exp(jax.lax.neg(y)))
        return jax.lax.reduce_sum(jax.lax.sin(jax.lax.dot(y, weights[1])), (0, 1))

    return jax.value_and_grad(loss)(weights, x)


@pytest.mark.parametrize(("name", "runs"), [("edition-12-forks", 2), ("edition-13-forks", 4)])
def test_a_plan_remakes_the_branches_that_it_was_stored_with(name, runs):
    fitted = jaxmem.fit(forking, policy=policies.RECOMPUTE_ALL, plan=FIXTURES / f"{name}.json")
    assert str(fitted.trace(*unstacked(2)).jaxpr).count("= exp ") == 2 * runs
    assert_close(fitted(*unstacked(2))[0], jax.jit(forking)(*unstacked(2))[0])


def cumulative(weights, x):
    def loss(weights, x):
        for w in weights:
            x = jax.lax.cumsum(jax.lax.sin(jax.lax.dot(x, w)), 1)
        return jax.lax.reduce_sum(x, (0, 1))

    return jax.grad(loss)(weights, x)


@pytest.mark.parametrize(("name", "overlap"), [("edition-13-sums", True), ("edition-14", False)])
def test_a_plan_times_its_copies_by_the_prices_that_it_was_stored_with(name, overlap):
    fitted = jaxmem.fit(cumulative, policy=policies.OFFLOAD_DOTS, plan=FIXTURES / f"{name}.json")
    args = unstacked(4, batch=4096)
    calls = re.findall(r"@jaxmem_store_(start|done)", fitted.lower(*args).as_text())
    assert len(calls) == 8 and (calls[:2] == ["start", "start"]) == overlap
    assert_close(fitted(*args), jax.jit(cumulative)(*args))


def cubes(weights, x):
    def loss(weights, x):
        for w in weights:
            x = jax.lax.sin(jax.lax.pow(jax.lax.dot(x, w), 3.0))
        return jax.lax.reduce_sum(x, (0, 1))

    return jax.grad(loss)(weights, x)


@pytest.mark.parametrize(("name", "powers"), [("edition-13-cubes", 3), ("edition-14-cubes", 0)])
def test_a_plan_has_the_exponents_that_it_was_stored_with(name, powers):
    fitted = jaxmem.fit(cubes, policy=policies.KEEP_DOTS, plan=FIXTURES / f"{name}.json")
    args = unstacked(3)
    assert count_compiled("power", fitted, *args) == powers
    assert_close(fitted(*args), jax.jit(cubes)(*args))


def gated_levels(weights, x):
    def loss(weights, x):
        y = jax.lax.dot(x, weights[0])
        y = jax.lax.add(y, jax.lax.stop_gradient(jax.lax.round(y)))
        y = jax.lax.dot(jax.lax.mul(y, jax.lax.exp(y)), weights[1])
        return jax.lax.reduce_sum(y, (0, 1))

    return jax.value_and_grad(loss)(weights, x)


@pytest.mark.parametrize(("name", "runs"), [("edition-14-levels", 2), ("edition-15", 3)])
def test_a_plan_remakes_the_followers_that_it_was_stored_with(name, runs):
    fitted = jaxmem.fit(gated_levels, policy=policies.RECOMPUTE_ALL, plan=FIXTURES / f"{name}.json")
    args = jax.tree.map(lambda x: np.round(4 * x) / 4, unstacked(2))
    text = str(fitted.trace(*args).jaxpr)
    assert (text.count("= round["), text.count("= exp ")) == (2, runs)
    assert_close(fitted(*args), jax.jit(gated_levels)(*args))


def wide_layers(weights, x):
    def loss(weights):
        def body(x, w):
            return jax.lax.dot(jax.lax.sin(jax.lax.dot(x, w[0])), w[1]), None

        return jax.lax.reduce_sum(jax.lax.scan(body, x, weights)[0], (0, 1))

    return jax.grad(loss)(weights)


def wide_inputs():
    return (normal(0, 4, 64, 512) / 8, normal(1, 4, 512, 64) / 24), normal(2, 512, 64)


@pytest.mark.parametrize(("name", "slices"), [("edition-15-layers", 2), ("edition-16", 3)])
def test_a_plan_slices_its_weights_as_it_was_stored(name, slices):
    fitted = jaxmem.fit(wide_layers, policy=policies.RECOMPUTE_ALL, plan=FIXTURES / f"{name}.json")
    text = fitted.lower(*wide_inputs()).compile().as_text()
    assert len(re.findall(r"f32\[1,64,512\]\S* dynamic-slice\(", text)) == slices
    assert_close(fitted(*wide_inputs()), jax.jit(wide_layers)(*wide_inputs()))


def masked(weights, x):
    def loss(weights, x):
        y = jax.lax.dot(x, weights[0])
        raised = jax.lax.max(jax.lax.stop_gradient(y), 0.0)
        inside = jax.lax.eq(raised, jax.lax.stop_gradient(y))
        y = jax.lax.select(inside, jax.lax.mul(jax.lax.sin(y), raised), y)
        return jax.lax.reduce_sum(jax.lax.dot(y, weights[1]), (0, 1))

    return jax.value_and_grad(loss)(weights, x)


@pytest.mark.parametrize(("name", "runs"), [("edition-14-clips", 2), ("edition-15-clips", 3)])
def test_a_plan_remakes_the_clips_that_it_was_stored_with(name, runs):
    fitted = jaxmem.fit(masked, policy=policies.RECOMPUTE_ALL, plan=FIXTURES / f"{name}.json")
    args = unstacked(2)
    assert str(fitted.trace(*args).jaxpr).count("= max ") == runs
    assert_close(fitted(*args), jax.jit(masked)(*args))


def transposing(weights, x):
    def loss(w, x):
        y = jax.lax.dot(x, jax.lax.transpose(w, (1, 0)))
        return jax.lax.reduce_sum(jax.lax.sin(y), (0, 1))

    return jax.grad(loss, (0, 1))(weights, x)


@pytest.mark.parametrize(
    ("name", "parts"), [("edition-14-turns", True), ("edition-15-turns", False)]
)
def test_a_plan_has_the_transposes_that_it_was_stored_with(name, parts):
    fitted = jaxmem.fit(transposing, policy=policies.KEEP_DOTS, plan=FIXTURES / f"{name}.json")
    args = normal(0, 64, 32), normal(1, 512, 32)
    assert bool(re.search("barrier.*<32x64xf32>", fitted.lower(*args).as_text())) == parts
    assert_close(fitted(*args), jax.jit(transposing)(*args))


def widening(weights, x):
    def loss(weights, x):
        for w in weights:
            y = jax.lax.dot_general(jax.lax.sin(jax.lax.dot(x, w)), w, (((1,), (1,)), ((), ())))
            x = jax.lax.add(x, y)
        return jax.lax.reduce_sum(x, (0, 1))

    return jax.grad(loss)(weights, x)


def widening_inputs():
    return [normal(at, 8, 64) / 32 for at in range(16)], normal(0, 1024, 8)


def test_a_plan_reruns_the_chunks_that_it_was_stored_with():
    plan, args = jaxmem.Plan.load(FIXTURES / "edition-4-chunks.json"), widening_inputs()
    fitted, plain = jaxmem.fit(widening, plan=plan), jax.jit(widening)
    assert (
        matmul_flops(fitted, *args) == plan._details.flops[1] > 4 / 3 * matmul_flops(plain, *args)
    )
    assert_close(fitted(*args), plain(*args))


@pytest.mark.parametrize(
    "damage",
    [
        lambda chunks: chunks[::-1],
        lambda chunks: [chunks[0][::-1]],
        lambda chunks: [[chunks[0][0], 10**6]],
        lambda chunks: [[chunks[0][0], 204]],
        lambda chunks: [3],
    ],
    ids=["order", "backwards", "unknown op", "into the backward pass", "no pair"],
)
def test_damaged_chunks_are_refused(damage):
    plan = jaxmem.Plan.load(FIXTURES / "edition-4-chunks.json")
    data = json.loads(plan._details.decisions)
    data["step"]["chunks"] = damage(data["step"]["chunks"])
    with pytest.raises(ValueError, match="damaged"):
        jaxmem.fit(widening, plan=deciding(plan, data)).plan(*widening_inputs())


def deciding(plan, data):
    details = dataclasses.replace(plan._details, decisions=json.dumps(data))
    return dataclasses.replace(plan, _details=details)


def test_decisions_of_a_later_edition_are_refused(plan):
    later = deciding(plan, json.loads(plan._details.decisions) | {"edition": 99})
    with pytest.raises(ValueError, match="edition 99 is unknown; a newer jaxmem"):
        jaxmem.fit(STEP, plan=later).plan(*stack(8))


def test_version_1_of_the_rates_opens_whole():
    text = (FIXTURES / "rates-1.json").read_text()
    assert json.loads(rates.to_json(rates.from_json(text))) == json.loads(text)


@pytest.mark.parametrize(
    ("step", "options", "reason"),
    [
        (jax.grad(scanned(lambda x, w: jax.numpy.tanh(x @ w))), {}, "another graph"),
        (STEP, {"policy": policies.KEEP_DOTS}, "another policy"),
        (STEP, {"offload": False, "recompute": False}, "contradicts"),
    ],
)
def test_a_plan_for_something_else_is_refused_with_the_reason(plan, step, options, reason):
    with pytest.raises(ValueError, match=reason):
        jaxmem.fit(step, BUDGET, plan=plan, **options).plan(*stack(8))


def test_a_loaded_plans_peak_is_checked_and_not_believed(plan):
    with pytest.raises(jaxmem.BudgetError) as caught:
        jaxmem.fit(STEP, 1000, plan=dataclasses.replace(plan, peak_bytes=1)).plan(*stack(8))
    assert caught.value.lowest_bytes == plan.peak_bytes


def test_damaged_decisions_are_refused(plan):
    data = json.loads(plan._details.decisions)
    data["step"]["inner"][0][0]["count"] += 1
    with pytest.raises(ValueError, match="damaged"):
        jaxmem.fit(STEP, plan=deciding(plan, data)).plan(*stack(8))


@pytest.mark.slow
def test_a_second_process_starts_with_no_search_and_one_compile(cache):
    code = """
        import logging
        import jax, jaxmem
        from jaxmem._planner.search import Search
        from tests.support import scanned, stack
        searches, best = [], Search.best
        Search.best = lambda *args, **kwargs: searches.append(1) or best(*args, **kwargs)
        lines = []
        handler = logging.Handler()
        handler.emit = lambda record: lines.append(record.getMessage())
        logging.getLogger("jax").addHandler(handler)
        with jax.log_compiles():
            result = jaxmem.fit(jax.grad(scanned()), 2**20)(*stack(8))
        compiles = sum("Finished XLA compilation of jit(loss)" in line for line in lines)
        print(len(searches), compiles, float(abs(result).sum()))
    """
    first, second = (finish(start(code)).split() for _ in range(2))
    assert int(first[0]) > 0 and int(first[1]) > 1
    assert second == ["0", "1", first[2]]


def test_a_sharded_step_is_cached_with_its_shardings(cache, monkeypatch):
    mesh = jax.make_mesh((4,), ("data",), (AxisType.Auto,))
    weights, x = stack(8, 2048)
    args = weights, jax.device_put(x, NamedSharding(mesh, P("data")))
    first = jaxmem.fit(STEP, BUDGET).plan(*args)
    forbid_search(monkeypatch)
    monkeypatch.setattr("jaxmem._fit.problem.Problem.plain", None)
    monkeypatch.setattr("jaxmem._rewrite.probe.annotate", None)
    again = jaxmem.fit(STEP, BUDGET)
    assert again.plan(*args) == first
    assert_close(again(*args), jax.jit(STEP)(*args))


def test_the_cache_tells_budgets_and_options_apart(cache):
    for options in ({}, {"offload": False}, {"policy": policies.OFFLOAD_DOTS}):
        jaxmem.fit(STEP, BUDGET, **options).plan(*stack(8))
    assert peak(jaxmem.fit(STEP, BUDGET * 3 // 4), *stack(8)) <= BUDGET * 3 // 4
    assert len(list(cache.iterdir())) == 4


@pytest.mark.parametrize("contents", [b'{"format": "jaxm', b" " * 2**26], ids=["cut", "oversized"])
def test_a_damaged_cache_gives_a_warning_and_a_fresh_plan(cache, contents):
    good = jaxmem.fit(STEP, BUDGET).plan(*stack(8))
    (file,) = cache.iterdir()
    file.write_bytes(contents)
    with pytest.warns(UserWarning, match="plans afresh"):
        assert jaxmem.fit(STEP, BUDGET).plan(*stack(8)) == good
    assert jaxmem.Plan.load(file) == good


def test_an_unwritable_cache_gives_a_warning(cache):
    cache.write_text("a file where the folder should be")
    with pytest.warns(UserWarning, match="cannot write its cache"):
        assert peak(jaxmem.fit(STEP, BUDGET), *stack(8)) <= BUDGET


def test_tuning_changes_neither_the_state_nor_the_effects_and_is_remembered(cache, monkeypatch):
    seen = []

    def step(weights, count, x):
        jax.debug.callback(lambda count: seen.append(int(count)), count, ordered=True)
        return weights - 0.1 * STEP(weights, x), count + 1

    def train(step):
        (weights, x), count = stack(8, width=64), jax.numpy.int32(0)
        for _ in range(6):
            weights, count = step(weights, count, x)
        return weights

    options = {"donate_argnums": (0, 1), "tuning": autotune.Config(tuning_range=(1, 4))}
    tuned = jaxmem.fit(step, 3 * BUDGET // 2, **options)
    result = train(tuned)
    jax.effects_barrier()
    assert seen == list(range(6))
    assert_close(result, train(jax.jit(step, donate_argnums=(0, 1))))
    status = tuned.tuning_status()
    assert (status.step_id, status.cache_size, status.cache_hit_rate) == (5, 1, 5 / 6)
    (search,) = status.searches
    assert len(search.seconds) >= 2 and search.winner == min(search.seconds, key=search.seconds.get)
    assert {file.name.split("-")[0] for file in cache.iterdir()} == {"plan", "tuned", "rates"}
    assert jaxmem.Plan.load(next(cache.glob("tuned-*"))).peak_bytes <= 3 * BUDGET // 2

    forbid_search(monkeypatch)
    monkeypatch.setattr("importlib.metadata.version", lambda name: "a later release")
    later = jaxmem.fit(step, 3 * BUDGET // 2, **options)
    assert_close(train(later), result)
    assert later.tuning_status().searches == ()


def test_a_short_range_reports_the_untried_and_an_untuned_step_still_counts():
    tuned = jaxmem.fit(STEP, BUDGET, tuning={"kernel": {"enable": True, "tuning_range": [1, 2]}})
    untuned = jaxmem.fit(STEP, BUDGET)
    for at in range(3):
        assert_close(tuned(*stack(8)), untuned(*stack(8)))
        assert untuned.tuning_status().cache_hit_rate == at / (at + 1)
    (search,) = tuned.tuning_status().searches
    assert list(search.seconds) == ["first choice"] and "more offload" in search.untried
    assert untuned.tuning_status().searches == ()
