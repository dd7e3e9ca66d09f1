"""Scores that are compared with their own maximum, and so have to be made again with it."""

import jax
import jax.numpy as jnp
import pytest

from jaxmem._graph import axes, primitives
from tests.fit import attentions
from tests.fit.attentions import inputs, loss_with, mixed, scores
from tests.fit.test_query_tiles import check, has_a_square, tiles_of
from tests.support import normal

pytestmark = pytest.mark.usefixtures("small_tiles")


@pytest.fixture
def drifting_scores(drift, monkeypatch):
    """Each pass gets other last bits, so that a lost tie shows."""
    monkeypatch.setattr(axes, "_WITH_TIES", axes._WITH_TIES | {"drift"})
    monkeypatch.setattr(primitives, "_DEAR", primitives._DEAR | {"drift"})
    return lambda q, k: drift(scores(q, k))


def test_a_softmax_that_is_written_by_hand_has_tiles():
    args = inputs(layers=1)
    assert not has_a_square(check(jax.grad(loss_with(attentions.softmax_by_hand)), *args), *args)


@pytest.mark.parametrize("scanned", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_maximum_that_others_read_is_still_made_again(drifting_scores, scanned):
    def attention(q, k, v, *_):
        logits = drifting_scores(q, k)
        best = logits.max(-1, keepdims=True)
        read = mixed(jnp.exp(logits - best), v) / 64 + jnp.sin(best).swapaxes(1, 2)
        return read @ normal(3, 4, 4)

    args = inputs()
    assert not has_a_square(check(jax.grad(loss_with(attention, scanned=scanned)), *args), *args)


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [
        lambda s: s / s.max(),
        lambda s: jnp.where(s >= s.max(-1, keepdims=True), s, 0),
        lambda s: s * (jnp.arange(s.shape[-1]) == s.argmax(-1, keepdims=True)),
    ],
    ids=["over all tiles", "threshold", "argmax"],
)
def test_a_choice_that_a_tile_cannot_repeat_leaves_the_scores_whole(drifting_scores, change):
    def attention(q, k, v, *_):
        return mixed(jax.nn.softmax(change(drifting_scores(q, k))), v)

    args = inputs(layers=1)
    assert not tiles_of(check(jax.grad(loss_with(attention)), *args), *args)
