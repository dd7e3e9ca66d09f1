import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxmem
from tests import sharded
from tests.support import (
    assert_close,
    assert_saves,
    finish,
    peak,
    scanned,
    stack,
    start,
    temporaries,
    unrolled,
    unstacked,
)


@pytest.mark.parametrize("mode", sharded.MODES)
@pytest.mark.parametrize("layout", sharded.LAYOUTS)
def test_each_device_offloads_its_own_shard(layout, mode):
    step, args, mesh = sharded.case(layout, mode)
    with jax.set_mesh(mesh):
        fitted = assert_saves(step, *args, recompute=False)
        sharded.assert_moves_only_shards(fitted, jax.jit(step), args)


@pytest.mark.parametrize("mode", sharded.MODES)
def test_recompute_under_sharding(mode):
    step, args, mesh = sharded.case("fsdp", mode)
    with jax.set_mesh(mesh):
        assert_saves(step, *args, offload=False)


@pytest.mark.parametrize("check_vma", [True, False])
def test_a_gradient_taken_around_shard_map(check_vma):
    mesh = jax.make_mesh((2, 2), ("data", "spare"), (AxisType.Auto,) * 2)

    @jax.shard_map(mesh=mesh, in_specs=(P(), P("data")), out_specs=P(), check_vma=check_vma)
    def loss(weights, x):
        return jax.lax.pmean(scanned()(jnp.sin(weights), x), "data")

    weights, x = stack(batch=2048)
    x = jax.device_put(x, NamedSharding(mesh, P("data")))
    assert_saves(jax.value_and_grad(loss), weights, x)


def test_a_jitted_step_keeps_its_shardings_and_donation_and_the_budget_is_for_one_device():
    mesh = jax.make_mesh((4,), ("data",), (AxisType.Auto,))
    split = NamedSharding(mesh, P("data"))

    def step(weights, x):
        return jax.tree.map(jnp.subtract, weights, jax.grad(unrolled())(weights, x))

    weights, x = unstacked(batch=2048)
    expected = jax.jit(step)(weights, x)
    jitted = jax.jit(step, in_shardings=(split, split), out_shardings=split, donate_argnums=0)
    weights = jax.device_put(weights, split)
    budget = peak(jitted, weights, x) // 2
    assert budget < temporaries(jax.jit(step), *unstacked(batch=2048)) / 4
    fitted = jaxmem.fit(jitted, budget)
    assert peak(fitted, weights, x) <= budget
    results = fitted(weights, x)
    assert_close(results, expected)
    assert results[0].sharding == split and weights[0].is_deleted()


def test_the_same_shapes_under_another_sharding_are_planned_again():
    mesh = jax.make_mesh((4,), ("data",), (AxisType.Auto,))
    step, (weights, x) = jax.grad(scanned()), stack(batch=2048)
    inputs = [jax.device_put(x, NamedSharding(mesh, spec)) for spec in (P("data"), P())]
    budget = peak(jax.jit(step), weights, inputs[0])
    fitted = jaxmem.fit(step, budget)
    for x in inputs:
        assert_close(fitted(weights, x), jax.jit(step)(weights, x))
        assert peak(fitted, weights, x) <= budget


@pytest.mark.slow
def test_two_processes_arrive_at_the_same_plan_and_fail_together(free_port, tmp_path):
    code = """
        import contextlib, hashlib, os, sys
        import jax, numpy as np, pytest
        from jax.sharding import AxisType, NamedSharding, PartitionSpec as P
        address, rank = f"127.0.0.1:{sys.argv[1]}", int(sys.argv[2])
        jax.distributed.initialize(
            address, 2, rank, cluster_detection_method="deactivate",
            coordinator_bind_address=address,
        )
        import jaxmem
        from tests.support import assert_close, scanned, stack, temporaries
        from tests.transfer.helpers import broken, spill_files
        mesh = jax.make_mesh((2,), ("data",), (AxisType.Auto,))
        local = stack(batch=1024)
        args = [
            jax.make_array_from_callback(a.shape, NamedSharding(mesh, s), np.asarray(a).__getitem__)
            for a, s in zip(local, (P(), P("data")))
        ]
        step = jax.grad(scanned())
        fitted = jaxmem.fit(step, "min")
        assert temporaries(fitted, *args) <= temporaries(jax.jit(step), *args) / 3
        assert_close(fitted(*args).addressable_data(0), jax.jit(step)(*local))
        fitted.verify(*args)
        with contextlib.ExitStack() as trouble:
            trouble.enter_context(pytest.raises(jax.errors.JaxRuntimeError, match="spill file"))
            for descriptor in spill_files(os.environ["JAXMEM_SPILL_DIR"]) if rank else ():
                trouble.enter_context(broken(descriptor, "read"))
            jax.block_until_ready(fitted(*args))
        assert_close(fitted(*args).addressable_data(0), jax.jit(step)(*local))
        program = hashlib.sha256(fitted.lower(*args).as_text().encode()).hexdigest()
        print("RESULT", program, fitted.plan(*args))
    """
    spill = {"JAXMEM_SPILL_DIR": str(tmp_path)}
    processes = [start(code, free_port, r, PYTHONHASHSEED=str(r), **spill) for r in (0, 1)]
    first, second = (finish(process).partition("RESULT")[2] for process in processes)
    assert first == second and "Offloaded" in first
