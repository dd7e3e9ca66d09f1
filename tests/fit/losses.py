"""The ways in which people turn logits into a loss. Each takes the logits and the labels."""

import functools
import math
import random

import jax
import jax.numpy as jnp
import optax

cross_entropy = optax.softmax_cross_entropy_with_integer_labels


def picked(x, labels):
    return jnp.take_along_axis(x, labels[..., None], -1)[..., 0]


def usual(logits, labels):
    return cross_entropy(logits, labels).mean()


def indexed(logits, labels):
    logs = jax.nn.log_softmax(logits.reshape(labels.size, -1))
    return -logs[jnp.arange(labels.size), labels.ravel()].mean()


def indexed_twice(logits, labels):
    rows, columns = (jnp.arange(extent) for extent in labels.shape)
    return -jax.nn.log_softmax(logits)[rows[:, None], columns[None], labels].mean()


def mapped(logits, labels):
    return jax.vmap(jax.vmap(lambda row, at: -jax.nn.log_softmax(row)[at]))(logits, labels).mean()


def smoothed(logits, labels):
    targets = optax.smooth_labels(jax.nn.one_hot(labels, logits.shape[-1]), 0.1)
    return -jnp.mean(targets * jax.nn.log_softmax(logits))


def contracted(logits, labels):
    targets = jax.nn.one_hot(labels, logits.shape[-1])
    return -jnp.einsum("btv,btv->bt", targets, jax.nn.log_softmax(logits)).mean()


def shifted(logits, labels):
    mask = labels[:, 1:] > 9
    return (cross_entropy(logits[:, :-1], labels[:, 1:]) * mask).sum() / mask.sum()


def with_a_live_maximum(logits, labels):
    lowered = logits - logits.max(-1, keepdims=True)
    return (jnp.log(jnp.exp(lowered).sum(-1)) - picked(lowered, labels)).mean()


def capped(logits, labels):
    logits = 3 * jnp.tanh(logits / 3)
    return usual(logits, labels) + 0.01 * (jax.nn.logsumexp(logits, -1) ** 2).mean()


def on_its_own_choice(logits, labels):
    return usual(logits, logits.argmax(-1))


def clipped_policy(logits, labels):
    logs, gains = jax.nn.log_softmax(logits), jnp.sin(labels)
    ratio = jnp.exp(picked(logs, labels)) * logits.shape[-1]
    entropy = -(jnp.exp(logs) * logs).sum(-1)
    return -(jnp.minimum(ratio * gains, ratio.clip(0.8, 1.2) * gains) + 0.1 * entropy).mean()


def by_position(logits, labels):
    places = (jax.lax.broadcasted_iota("int32", logits.shape, axis) for axis in range(3))
    return -jax.nn.log_sigmoid(jnp.where(sum(places) & 5 == 0, logits, -logits)).mean()


ONE_PASS = (
    usual,
    indexed,
    indexed_twice,
    mapped,
    smoothed,
    contracted,
    shifted,
    with_a_live_maximum,
    capped,
    on_its_own_choice,
    clipped_policy,
    by_position,
)


def perplexity(logits, labels):
    return jnp.exp(usual(logits, labels))


def preference(logits, labels):
    chosen, rejected = jnp.split(picked(jax.nn.log_softmax(logits), labels).mean(-1), 2)
    return -jax.nn.log_sigmoid(chosen - rejected).mean()


def tied_between_passes(logits, labels):
    return jnp.exp(with_a_live_maximum(logits, labels))


TWO_PASSES = perplexity, preference, tied_between_passes


def both_ways(logits, labels):
    columns = jax.nn.logsumexp(logits, (0, 1))
    return usual(logits, labels) + columns.mean()


def over_all(logits, labels):
    return picked(jnp.exp(logits) / jnp.exp(logits).sum(), labels).sum()


WHOLE = both_ways, over_all


def random_loss(seed):
    """A few ops on the logits, each of which may mix an axis, and then one of the losses."""
    rng = random.Random(seed)

    def pick():
        axis, flip = rng.randrange(3), rng.random() < 0.5
        shift = [(1, -1, 0) if at == axis else (0, 0, 0) for at in range(3)]

        def looked_up(x):
            index = jnp.arange(math.prod(x.shape) // x.shape[axis]) * 7 % x.shape[axis]
            index = index.reshape([1 if at == axis else n for at, n in enumerate(x.shape)])
            return x + jnp.sin(jnp.take_along_axis(x, index, axis))

        def joined(x):
            first = jax.lax.slice_in_dim(x, 0, 1, axis=axis)
            return jnp.concatenate([jax.lax.slice_in_dim(x, 1, None, axis=axis), first], axis)

        return rng.choice(
            [
                looked_up,
                joined,
                lambda x: x - x.mean(axis, keepdims=True),
                lambda x: (
                    x + jnp.sin(x.sum((axis, 2 * flip) if axis == 1 else axis, keepdims=True))
                ),
                lambda x: x - x.max(axis, keepdims=True) / 2,
                lambda x: x + jax.lax.pad(x, jnp.zeros((), x.dtype), shift),
                lambda x: x + jnp.take(x, jnp.array([1]), axis),
                lambda x: x.at[(slice(None),) * axis + (jnp.array([1, 0]),)].add(1),
                lambda x: x + jnp.sin(jax.lax.broadcasted_iota(x.dtype, x.shape, axis)),
                lambda x: jnp.tanh(x.swapaxes(0, axis)).swapaxes(0, axis),
                lambda x: jnp.sin(x.reshape(-1, x.shape[2 * flip])).reshape(x.shape),
            ]
        )

    ops, loss = [pick() for _ in range(2)], rng.choice(ONE_PASS + TWO_PASSES)
    return lambda logits, labels: loss(functools.reduce(lambda x, op: op(x), ops, logits), labels)
