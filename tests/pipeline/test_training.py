import functools

import jax
import numpy as np
import pytest

from benchmarks.models import GPT
from benchmarks.pipeline_models import convolutional, transformer
from tests.pipeline.checks import piped
from tests.support import assert_close

MODELS = {
    "convolutional": lambda stages: convolutional(stages, 5, side=4, channels=2),
    "transformer": lambda stages: transformer(stages, GPT(1, 8, 2, 5, 4, 11)),
}


def train(step, model):
    params, losses = jax.device_get(model.params), []
    for _ in range(4):
        loss, grads = jax.device_get(step(params, model.inputs, model.targets))
        params = jax.tree.map(lambda p, g: p - np.float32(0.1) * g, params, grads)
        losses.append(loss)
    return losses, params


@functools.cache
def reference(kind, stages):
    model = MODELS[kind](stages)
    return model, train(jax.jit(jax.value_and_grad(model.whole_loss)), model)


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize(
    ("name", "stages"), [("gpipe", 4), ("1f1b", 4), ("zb-h1", 4), ("interleaved", 8), ("zb-v", 8)]
)
def test_training_on_four_devices_gives_the_unpipelined_losses(kind, name, stages):
    model, expected = reference(kind, stages)
    losses, params = train(piped(model, name, microbatches=5), model)
    assert losses[-1] < losses[0]
    assert_close((losses, params), expected, 1e-5)
