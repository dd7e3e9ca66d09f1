"""How a process with copies in flight ends, and a process that is one of several."""

import signal

import pytest

from tests.support import finish, start
from tests.transfer.helpers import needs_proc

pytestmark = needs_proc

BUSY = """
    import os, signal, threading, time
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    import jax, jax.numpy as jnp, numpy as np
    from jaxmem import transfer

    x = jnp.arange(1 << 20)

    def copy():
        return transfer.reload(transfer.offload(x).value)
"""


def test_ctrl_c_leaves_the_engine_sound_and_exit_waits_for_copies():
    code = """
    from tests.transfer.helpers import empty_pool, fitted_update, inputs, update

    step, (weights, batch) = fitted_update(), inputs()
    expected = jax.jit(update)(weights, batch)

    def work():
        return copy().value, step(jnp.array(weights), batch)

    work()
    for round in range(12):
        try:
            threading.Timer(0.002 + round / 1000, os.kill, (os.getpid(), signal.SIGINT)).start()
            for _ in range(200):  # Python drops an interrupt that lands in a finalizer.
                work()
        except KeyboardInterrupt:
            print("interrupted")
        back, result = work()
        assert np.array_equal(back, x) and np.allclose(result, expected, atol=1e-5)
    in_flight = [(copy(), step(jnp.array(weights), batch)) for _ in range(8)]
    """
    assert "interrupted" in finish(start(BUSY + code))


def test_a_killed_process_leaves_no_file(tmp_path):
    code = """
    task = copy()
    from tests.transfer.helpers import spill_files
    print(len(spill_files(os.environ["JAXMEM_SPILL_DIR"])), flush=True)
    while True:
        copy().wait()
    """
    with start(BUSY + code, JAXMEM_SPILL_DIR=str(tmp_path)) as process:
        try:
            assert int(process.stdout.readline()) > 0
        finally:
            process.kill()
    assert process.returncode == -signal.SIGKILL
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_each_process_moves_its_own_shards(free_port):
    code = """
    import sys
    import jax, numpy as np, pytest
    from jaxmem import transfer

    rank, address = int(sys.argv[1]), f"127.0.0.1:{sys.argv[2]}"
    jax.distributed.initialize(
        address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    sharding = jax.NamedSharding(jax.make_mesh((2,), ("rows",)), jax.P("rows"))
    whole = np.arange(8, dtype=np.int32)
    saved = transfer.offload(jax.make_array_from_callback((8,), sharding, whole.__getitem__)).wait()
    assert transfer.pool_stats().in_use_bytes == 16
    with pytest.raises(RuntimeError, match="other processes hold parts"):
        np.asarray(saved)
    back = transfer.reload(saved).wait()
    assert back.sharding == sharding
    print(back.addressable_data(0).tolist())
    """
    processes = [start(code, rank, free_port) for rank in range(2)]
    try:
        outputs = [finish(process).splitlines()[-1] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert outputs == ["[0, 1, 2, 3]", "[4, 5, 6, 7]"]
