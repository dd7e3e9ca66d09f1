import collections
import dataclasses
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh

from benchmarks.pipeline_models import Staged, mlp
from jaxmem import pipeline
from tests.pipeline.checks import (
    assert_as_unpipelined,
    compiled_stages,
    executables,
    piped,
    unpipelined,
)
from tests.support import assert_close, normal


def squares(x, y):
    return jnp.mean((x - y) ** 2)


def test_microbatches_with_one_three_and_no_tokens_give_the_batchs_loss():
    mask = np.array([[1, 0, 0], [1, 1, 1], [0, 0, 0]], np.float32)
    x = np.array([[4, 9, 9], [1, 1, 1], [9, 9, 9]], np.float32)
    model = Staged([jnp.multiply], lambda y, mask: ((y * mask).sum(), mask.sum()), [2.0], x, mask)
    loss, grads = piped(model, microbatches=3)(*model.arguments)
    chex.assert_trees_all_close((loss, grads), (2 * 7 / 4, [7 / 4]))


def test_few_uneven_microbatches_and_tied_weights_give_the_unpipelined_gradient():
    def whole(table, w):
        return model.whole_loss([{"embed": table}, w, {"head": [table]}], *model.arguments[1:])

    table, w = normal(0, 7, 4), normal(1, 4, 4)
    stages = [lambda p, i: p["embed"][i], lambda w, x: x @ w, lambda p, x: x @ p["head"][0].T]
    params = [{"embed": table}, w, {"head": [table]}]
    model = Staged(stages, squares, params, jnp.asarray([0, 3, 3, 6, 1]), normal(2, 5, 7))
    loss, grads = piped(model, tied=[[(0, "embed"), (2, "head", 0)]])(*model.arguments)

    expected, (shared, middle) = jax.jit(jax.value_and_grad(whole, (0, 1)))(table, w)
    assert_close((loss, grads), (expected, [{"embed": shared}, middle, {"head": [shared]}]))
    np.testing.assert_array_equal(grads[0]["embed"], grads[2]["head"][0])
    assert [g.devices() for g in jax.tree.leaves(grads)] == [{d} for d in jax.devices()[:3]]
    assert not any(array.is_deleted() for array in jax.tree.leaves(model.arguments))


def test_weights_are_tied_only_when_declared_also_on_one_device():
    model = mlp(2, 2)
    model.params[1] = model.params[0]
    options = {"devices": jax.devices()[1:2] * 2}
    _, apart = assert_as_unpipelined(model, piped(model, **options))
    _, tied = piped(model, tied=[[(0,), (1,)]], **options)(*model.arguments)
    assert_close(tied, [[apart[0][0] + apart[1][0]]] * 2)


def test_the_callers_transfer_guard_does_not_stop_the_runner():
    model = mlp(2, 2)
    arguments = jax.device_put(model.arguments)
    with jax.transfer_guard("disallow"):
        result = piped(model)(*arguments)
    assert_close(result, unpipelined(model))


def test_any_pytree_may_pass_between_stages():
    frozen = normal(3, 4)

    def first(p, x):
        hidden = x["x"] @ p["w"] + p["count"] * frozen
        # The square root's gradient is infinite, but nothing reads it.
        return {"h": hidden, "again": hidden, "w": p["w"], "unread": jnp.sqrt(0 * hidden)} | x

    def last(scale, x):
        keep = jax.vmap(lambda key: jax.random.bernoulli(key, 0.7, (4,)))(x["keys"])
        offset = jax.pure_callback(np.abs, jax.typeof(x["x"]), x["x"])  # It has no derivative.
        return scale * keep * x["h"] + x["again"] @ x["w"] * x["gain"] + offset

    inputs = {"x": normal(0, 4, 4), "keys": jax.random.split(jax.random.key(0), 4), "gain": 0.5}
    params = ({"w": normal(1, 4, 4), "count": 3, "idle": normal(4, 2)}, None, normal(2, 4))
    model = Staged([first, lambda _, x: x, last], lambda y, _: jnp.mean(y**2), params, inputs, None)
    step = piped(model, "zb-h1")
    assert_as_unpipelined(model, step)
    assert executables(step, "F")[1].compiled.output_shardings == []  # Nothing was copied.


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_stages_run_on_sub_meshes(axis_type):
    halves = np.reshape(jax.devices()[:4], (2, 2))
    meshes = [Mesh(half, ("d",), axis_types=(axis_type,)) for half in halves]
    model = mlp(2, 8)
    expected = unpipelined(model)

    def stage(weights, x):
        if axis_type == AxisType.Auto:
            return x + jnp.sin(jax.lax.with_sharding_constraint(x @ weights[0], jax.P("d")))
        return x + jnp.sin(jnp.matmul(x, weights[0], out_sharding=jax.P("d")))

    model.stages = [stage] * 2
    layouts = [jax.NamedSharding(mesh, jax.P(None, "d")) for mesh in meshes]
    params = [jax.device_put(p, layout) for p, layout in zip(model.params, layouts, strict=True)]
    data = jax.device_put(model.arguments[1:], jax.NamedSharding(meshes[0], jax.P("d")))
    step = piped(model, "zb-h1", devices=meshes)
    with jax.set_mesh(jax.make_mesh((4,), ("other",))):
        loss, grads = step(params, *data)
    assert_close((loss, grads), expected)
    assert [g.sharding for (g,) in grads] == layouts
    step(params, data[0], jax.device_put(data[1], jax.NamedSharding(meshes[1], jax.P("d", None))))
    assert executables(step, "F")[1].compiled.input_shardings[0][1].shard_shape((4, 1, 8))[0] == 2


def scanned_stage(weights, x):
    def layer(x, w):
        return x + jnp.sin(x @ weights["shared"] @ w.astype(x.dtype)), None

    return jax.lax.scan(layer, x, weights["stack"])[0]


def matmuls(executable):
    return len(re.findall(r" dot\(", executable.compiled.as_text()))


def test_a_split_backward_pass_shares_out_the_matmuls_of_a_scan_and_repeats_none():
    weights = {"shared": normal(0, 8, 8) / 4, "stack": normal(1, 3, 8, 8) / 4}
    model = Staged([jnp.add, jax.jit(scanned_stage)], squares, [0.0, weights], *normal(2, 2, 6, 8))
    schedule = pipeline.Schedule(
        [["0F0", "0F1", "0B0", "0B1"], ["1F0", "1I0", "1F1", "1B1", "1W0"]]
    )
    step = pipeline.value_and_grad(model.stages, model.loss, schedule)
    assert_as_unpipelined(model, step)
    counts = {kind: matmuls(e) for kind, e in compiled_stages(step)[1].executables.items()}
    assert counts == {"F": 2, "B": 4, "I": 2, "W": 2}


def test_no_form_of_a_weight_waits_with_a_microbatch():
    def stage(weights, x):
        return scanned_stage(weights, x) @ (weights["last"] / jnp.abs(weights["last"]).max()).T

    half = jnp.bfloat16
    weights = {"shared": normal(0, 8, 8) / 4, "stack": normal(1, 3, 8, 8, dtype=half) / 4}
    params = [0.0, weights | {"last": normal(3, 8, 8)}]
    model = Staged([jnp.add, stage], squares, params, *normal(2, 2, 4, 8))
    step = piped(model, "zb-h1")
    assert_as_unpipelined(model, step, tolerance=1e-2)
    waiting = [like.shape for kind in "FI" for like in executables(step, kind)[1].outputs[1]]
    assert (2, 8) in waiting
    assert not [shape for shape in waiting if shape[-2:] == (8, 8)]


def test_many_small_gradients_add_up_in_bfloat16():
    ones = np.ones(512, jnp.bfloat16)
    model = Staged([jnp.multiply], lambda y, _: y.mean(), [ones[0]], ones, None)
    loss, (grad,) = piped(model, microbatches=512)(*model.arguments)
    assert (loss, grad, loss.dtype, grad.dtype) == (1, 1, jnp.bfloat16, jnp.bfloat16)


def test_a_stage_is_traced_once_for_each_shape_and_its_effects_happen_once(caplog):
    traces, effects = collections.Counter(), []

    def stage(w, x):
        traces[len(x)] += 1
        jax.debug.callback(effects.append, w)
        return x * w * w

    model = Staged([stage], squares, [normal(0, 3)], *normal(1, 2, 7, 3))
    step = piped(model, "zb-h1", microbatches=3)
    step(*model.arguments)
    with jax.log_compiles():
        jax.block_until_ready(step(*model.arguments))
    jax.effects_barrier()
    assert (traces, len(effects), caplog.messages) == ({3: 1, 2: 1}, 6, [])


def test_a_call_returns_before_even_its_first_weights_are_ready():
    @jax.jit
    def delayed(w, rounds):
        return w + 0 * jax.lax.fori_loop(0, rounds, lambda _, x: jnp.sin(x), jnp.tile(w, 64)).sum()

    model = mlp(2, 2)
    step = piped(model)
    expected, (weights,) = step(*model.arguments), model.params[0]
    # A runner that waited would fail at every delay, and one that does not passes at some.
    for rounds in (4**power for power in range(5, 11)):
        model.params[0] = [delayed(weights, rounds)]
        result = step(*model.arguments)
        if not model.params[0][0].is_ready():
            break
    else:
        pytest.fail("Each call waited for its weights.")
    assert_close(result, expected)


@pytest.mark.parametrize(
    ("change", "error", "cause"),
    [
        ({"params": [[1.0]]}, ValueError, "1 entries, but the schedule has 2 stages"),
        ({"params": {"a": 1.0}}, TypeError, "params_by_stage` is a dict"),
        ({"params": [{"f": jnp.sin}, []]}, TypeError, r"params_by_stage\[0\]\['f'\] is a"),
        ({"targets": np.ones(3)}, ValueError, "inputs has 4 examples .* targets has 3"),
        ({"inputs": np.ones(1), "targets": None}, ValueError, "1 examples, too few for .* 2"),
        ({"inputs": 1.0, "targets": None}, ValueError, "Neither"),
        ({"inputs": jax.ShapeDtypeStruct((4,), "f4")}, TypeError, "only a shape"),
        ({"loss": lambda x, y: x - y}, TypeError, r"returned 'float32\[2,1,8\]'"),
        ({"loss": lambda x, y: (x.sum(), x.max())}, ValueError, "stop_gradient"),
        ({"inputs": np.ones((4, 5), "f4")}, TypeError, "While tracing stage 0"),
        ({"stages": [jnp.add, 3]}, TypeError, r"stages\[1\] is 3"),
    ],
)
def test_bad_arguments_are_named(change, error, cause):
    model = dataclasses.replace(mlp(2, 4), **change)
    with pytest.raises(error, match=cause):
        piped(model)(*model.arguments)


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"devices": [0, 1]}, TypeError, r"devices\[0\] is 0"),
        ({"devices": []}, ValueError, "0 entries, but the schedule has 2 ranks"),
        ({"budget": 0.5}, ValueError, "ambiguous"),
        ({"tied": [(0, "w"), (1, "w")]}, TypeError, "groups of paths"),
        ({"tied": [[(0, "w")]]}, ValueError, "two paths or more"),
        ({"tied": [[(0, "w"), (2, "w")]]}, ValueError, "stage from 0 to 1"),
        ({"tied": [[(0, "w"), (1, "ww")]]}, ValueError, r"nearest that do: \(1, 'w'\)"),
        ({"tied": [[(0, "w"), (1, "b")]]}, ValueError, r"float32\[2\] and the other float32\[3\]"),
        ({"tied": [[(0, "w"), (1, "w")]] * 2}, ValueError, "tied twice"),
    ],
)
def test_bad_options_are_named(options, error, cause):
    model = mlp(2, 4)
    model.params = [{"w": np.ones(2), "b": np.ones(3)}] * 2
    with pytest.raises(error, match=cause):
        piped(model, **options)(*model.arguments)


def test_too_few_devices_and_an_outer_jit_are_named():
    with pytest.raises(ValueError, match="JAX_NUM_CPU_DEVICES=64"):
        piped(mlp(64, 4))
    model = mlp(2, 4)
    with pytest.raises(TypeError, match=r"outside jax\.jit"):
        jax.jit(piped(model))(*model.arguments)
