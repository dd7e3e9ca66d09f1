"""On a CPU, a plan runs sorts and the widest pools in a branch. The plain step is the reference."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxmem
from jaxmem import policies
from tests.sharded import data_parallel
from tests.support import assert_close, temporaries, unrolled, unstacked


def sorting(x, w):
    return x + 0.3 * jnp.sort(jnp.sin(x @ w))


def pooling(x, w):
    most = jax.lax.reduce_window(x @ w, -np.inf, jax.lax.max, (1, 32), (1, 32), "VALID")
    return x + 0.3 * jnp.sin(most)


@pytest.mark.slow
@pytest.mark.parametrize("block", [sorting, pooling])
def test_memory_does_not_grow_with_the_number_of_layers(block):
    step, (weights, x) = jax.grad(unrolled(block)), unstacked(9)
    fitted = jaxmem.fit(step, "min")
    assert temporaries(fitted, weights, x) < temporaries(fitted, weights[:3], x) + 2 * x.nbytes
    assert_close(fitted(weights, x), jax.jit(step)(weights, x))


# JAX 0.10 cannot differentiate a sort along explicit axes.
@pytest.mark.parametrize(
    ("block", "how"),
    [(sorting, "auto"), (sorting, "manual"), (pooling, "auto"), (pooling, "explicit")],
)
def test_sharded_rows_stay_where_they_are(block, how):
    mesh, loss = data_parallel(unrolled(block), how)
    with jax.set_mesh(mesh):
        weights, x = unstacked(2, 2048)
        step, args = jax.grad(loss), (weights, jax.device_put(x, NamedSharding(mesh, P("d"))))
        fitted, plain = jaxmem.fit(step, policy=policies.keep()), jax.jit(step)
        ours, theirs = (each.lower(*args).compile().as_text() for each in (fitted, plain))
        assert " conditional(" in ours
        assert ours.count(" all-gather(") <= theirs.count(" all-gather(")
        assert_close(fitted(*args), plain(*args))
