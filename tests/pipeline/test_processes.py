import pytest

from tests.support import finish, start

WORKER = """
    import sys
    import jax
    import jax.numpy as jnp
    import numpy as np

    address, process = f"127.0.0.1:{sys.argv[1]}", int(sys.argv[2])
    jax.distributed.initialize(
        address, 2, process, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    from benchmarks.pipeline_models import Staged
    from jaxmem import BudgetError
    from tests.pipeline.checks import piped, unpipelined
    from tests.support import assert_close

    def stage(w, x):
        return x | {"h": x["h"] @ w}

    def loss(x, y):
        return ((x["h"] - y) ** 2 * x["mask"]).sum(), x["mask"].sum()

    rng = np.random.default_rng(0)
    w, x, y = rng.standard_normal((3, 4, 4), np.float32)
    inputs = {"h": x, "mask": np.tri(4, dtype=bool), "key": jax.random.key(0), "none": x[:, :0]}
    model = Staged([stage] * 2, loss, [w, w], inputs, y)
    expected, apart = unpipelined(model)

    params = [w if at == process else jax.ShapeDtypeStruct(w.shape, w.dtype) for at in range(2)]
    value, grads = piped(model, "zb-h1", 4, tied=[[(0,), (1,)]])(params, inputs, y)
    assert_close((value, grads[process]), (expected, apart[0] + apart[1]))
    assert grads[1 - process] is None

    try:  # Only one process's rank is short of memory, and both must hear of it.
        piped(model, budget=1 if process else "1GiB")(*model.arguments)
    except BudgetError as error:
        print("result", float(value), error.lowest_bytes)
"""


@pytest.mark.slow
def test_two_processes_give_the_unpipelined_gradients_and_fail_together(free_port):
    workers = [start(WORKER, free_port, process) for process in range(2)]
    try:
        first, second = (finish(worker).partition("result")[2] for worker in workers)
    finally:
        for worker in workers:
            worker.kill()
    assert first
    assert first.split()[:2] == second.split()[:2]
