import jax
import jax.numpy as jnp
import optax

import jaxmem
from tests.support import BATCH, LAYERS, WIDTH, assert_close, import_nnx, normal, temporaries

nnx = import_nnx()


class Block(nnx.Module):
    def __init__(self, rngs):
        self.linear = nnx.Linear(WIDTH, WIDTH, use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(WIDTH, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)

    def __call__(self, x):
        return x + 0.1 * self.dropout(jnp.sin(self.norm(self.linear(x))))


class Scanned(nnx.Module):
    def __init__(self):
        keys = jax.random.split(jax.random.key(0), LAYERS)
        self.blocks = nnx.vmap(lambda key: Block(nnx.Rngs(key)))(keys)

    def __call__(self, x):
        over = nnx.scan(lambda x, block: block(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        return over(x, self.blocks)


def nnx_step(model, optimizer, x):
    loss, gradients = nnx.value_and_grad(lambda model: (model(x) ** 2).mean())(model)
    optimizer.update(model, gradients)
    return loss


def nnx_pair(model):
    return model, nnx.Optimizer(model, optax.sgd(0.1, momentum=0.9), wrt=nnx.Param)


def nnx_numbers(objects):
    def plain(x):
        return jax.random.key_data(x) if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else x

    return [plain(x) for x in jax.tree.leaves(nnx.state(objects))]


def test_nnx_model_and_optimizer_are_updated_as_under_nnx_jit():
    ours, theirs, x = nnx_pair(Scanned()), nnx_pair(Scanned()), normal(0, BATCH, WIDTH)
    fitted, plain = jaxmem.fit(nnx_step, "min", donate_argnums=(0, 1)), nnx.jit(nnx_step)
    assert temporaries(fitted, *ours, x) <= temporaries(plain, *theirs, x) / 3
    fitted.verify(*ours, x)
    for _ in range(3):
        assert_close(fitted(*ours, x), plain(*theirs, x))
    assert_close(nnx_numbers(ours), nnx_numbers(theirs))
    assert ours[1].step[...] == 3


def test_nnx_layers_unrolled():
    rngs = nnx.Rngs(0)
    parts = [p for _ in range(LAYERS) for p in (nnx.Linear(WIDTH, WIDTH, rngs=rngs), jnp.sin)]
    args = *nnx_pair(nnx.Sequential(*parts)), normal(0, BATCH, WIDTH)
    fitted = jaxmem.fit(nnx_step, "min")
    assert temporaries(fitted, *args) <= temporaries(nnx.jit(nnx_step), *args) / 3
    fitted.verify(*args)


def test_nnx_shared_variables_stay_shared_and_frozen_ones_are_not_copied():
    first, second = (nnx.Linear(64, 64, rngs=nnx.Rngs(seed)) for seed in (0, 1))
    second.bias = first.bias

    @jaxmem.fit
    def bump(first, *, second):
        first.bias[...] += 1
        return second.bias[...].sum(), first

    assert bump.plan(first, second=second).peak_bytes < 2.1 * first.kernel[...].nbytes
    total, returned = bump(first, second=second)
    assert total == 64 == second.bias[...].sum()
    assert returned is first


def test_a_step_under_nnx_jit_keeps_its_options():
    def step(model, optimizer, x, scale):
        return nnx_step(model, optimizer, x * len(scale))

    model, optimizer = nnx_pair(nnx.Linear(4, 4, rngs=nnx.Rngs(0)))
    before = model.kernel[...]
    jaxmem.fit(nnx.jit(step, static_argnums=3, donate_argnums=(0, 1)))(
        model, optimizer, normal(0, 2, 4), "ab"
    )
    assert before.is_deleted() and optimizer.step[...] == 1
