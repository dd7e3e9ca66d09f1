"""Small models in plain JAX, for the demo, the benchmarks and the tests.

Each `loss` takes `wrap`, which is applied to every block, so that a hand-written policy is
`wrap=jax.checkpoint`.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

Wrap = Callable[[Callable[..., Any]], Callable[..., Any]]


def unwrapped(block: Callable[..., Any]) -> Callable[..., Any]:
    return block


def nested(block: Callable[..., Any]) -> Callable[..., Any]:
    """A checkpoint on each block, and `through` adds one on each group of about sqrt(n) blocks."""
    return jax.checkpoint(block)


def chunked(block: Callable[..., Any]) -> Callable[..., Any]:
    """A checkpoint on each block, and the GPT makes its logits for one example at a time."""
    return jax.checkpoint(block)


def chunked_queries(block: Callable[..., Any]) -> Callable[..., Any]:
    """A checkpoint on each block, and the GPT attends with 256 queries at a time."""
    return jax.checkpoint(block)


def through(block: Callable[..., Any], x: Any, weights: Any, wrap: Wrap) -> Any:
    """Applies the blocks: unrolled if `weights` is a list, and else in a scan."""
    is_list = isinstance(weights, list)
    count = len(weights if is_list else jax.tree.leaves(weights)[0])
    if wrap is nested:
        size = max(size for size in range(1, math.isqrt(count) + 1) if count % size == 0)
        if is_list:
            groups = [weights[at : at + size] for at in range(0, count, size)]
        else:
            groups = jax.tree.map(lambda w: w.reshape(-1, size, *w.shape[1:]), weights)
        return through(lambda x, w: through(block, x, w, jax.checkpoint), x, groups, jax.checkpoint)
    block = wrap(block)
    if not is_list:
        return jax.lax.scan(lambda x, w: (block(x, w), None), x, weights)[0]
    for w in weights:
        x = block(x, w)
    return x


def _normal(rng: np.random.Generator, shape: tuple[int, ...], fan_in: int, dtype: Any) -> jax.Array:
    return jnp.asarray(rng.standard_normal(shape, np.float32) / np.sqrt(fan_in), dtype)


def _layer_norm(x: jax.Array, scale: jax.Array) -> jax.Array:
    centred = x - x.mean(-1, keepdims=True)
    return centred * jax.lax.rsqrt((centred**2).mean(-1, keepdims=True) + 1e-5) * scale


@dataclasses.dataclass(frozen=True)
class GPT:
    layers: int = 8
    width: int = 128
    heads: int = 4
    batch: int = 8
    length: int = 256
    vocabulary: int = 256
    scanned: bool = False
    dtype: Any = jnp.float32
    chunk: int = dataclasses.field(default=0, repr=False)
    """Of queries, if attention is written that way."""

    def init(self) -> Any:
        rng, width = np.random.default_rng(0), self.width

        def matrix(rows: int, columns: int) -> jax.Array:
            return _normal(rng, (rows, columns), 4 * rows, self.dtype)

        blocks = [
            {
                "norm1": jnp.ones(width, self.dtype),
                "qkv": matrix(width, 3 * width),
                "out": matrix(width, width),
                "norm2": jnp.ones(width, self.dtype),
                "up": matrix(width, 4 * width),
                "down": matrix(4 * width, width),
            }
            for _ in range(self.layers)
        ]
        return {
            "tokens": matrix(self.vocabulary, width),
            "positions": matrix(self.length, width),
            "blocks": jax.tree.map(lambda *x: jnp.stack(x), *blocks) if self.scanned else blocks,
            "norm": jnp.ones(width, self.dtype),
            "head": matrix(width, self.vocabulary),
        }

    def data(self) -> jax.Array:
        shape = self.batch, self.length + 1
        return jnp.asarray(np.random.default_rng(1).integers(self.vocabulary, size=shape), "int32")

    def block(self, x: jax.Array, w: Any, causal: bool = True) -> jax.Array:
        qkv = jnp.split(_layer_norm(x, w["norm1"]) @ w["qkv"], 3, axis=-1)
        x = x + self.attend(*qkv, causal=causal) @ w["out"]
        return x + jax.nn.gelu(_layer_norm(x, w["norm2"]) @ w["up"]) @ w["down"]

    def attend(self, *qkv: jax.Array, causal: bool) -> jax.Array:
        q, k, v = (part.reshape(*part.shape[:2], self.heads, -1) for part in qkv)

        def read(q: jax.Array, at: jax.Array | None = None) -> jax.Array:
            scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) * q.shape[-1] ** -0.5
            if causal:
                scores = jnp.where(self.causal_mask(at), scores, -1e9)
            return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), v)

        if not self.chunk:
            return read(q).reshape(qkv[0].shape)
        chunks = q.reshape(len(q), -1, self.chunk, *q.shape[2:]).swapaxes(0, 1)
        positions = jnp.arange(self.length).reshape(-1, self.chunk)
        found = jax.lax.map(lambda both: jax.checkpoint(read)(*both), (chunks, positions))
        return found.swapaxes(0, 1).reshape(qkv[0].shape)

    def causal_mask(self, queries: jax.Array | None) -> jax.Array:
        """For the queries at those positions, or else for all."""
        if queries is None:
            return jnp.tril(jnp.ones((self.length, self.length), bool))
        return queries[:, None] >= jnp.arange(self.length)

    def loss(self, params: Any, tokens: jax.Array, wrap: Wrap = unwrapped) -> jax.Array:
        x = params["tokens"][tokens[:, :-1]] + params["positions"]
        model = dataclasses.replace(self, chunk=256) if wrap is chunked_queries else self
        x = through(model.block, x, params["blocks"], wrap)

        def losses(x: jax.Array, tokens: jax.Array) -> jax.Array:
            logits = (_layer_norm(x, params["norm"]) @ params["head"]).astype(jnp.float32)
            return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[..., 1:])

        if wrap is chunked:
            return jax.lax.map(lambda both: jax.checkpoint(losses)(*both), (x, tokens)).mean()
        return losses(x, tokens).mean()


@dataclasses.dataclass(frozen=True)
class EncoderDecoder(GPT):
    """`layers` blocks on each side. Every decoder block reads the encoder's output."""

    layers: int = 4

    def init(self) -> Any:
        return {side: GPT.init(self) for side in ("encoder", "decoder", "cross")}

    def loss(self, params: Any, tokens: jax.Array, wrap: Wrap = unwrapped) -> jax.Array:
        encoder, decoder, cross = params["encoder"], params["decoder"], params["cross"]["blocks"]
        source = encoder["tokens"][tokens[:, :0:-1]] + encoder["positions"]
        memory = through(lambda x, w: self.block(x, w, False), source, encoder["blocks"], wrap)

        def block(x: jax.Array, both: Any) -> jax.Array:
            own, across = both
            wq, wk, wv = jnp.split(across["qkv"], 3, axis=-1)
            queries = _layer_norm(x, across["norm1"]) @ wq
            read = self.attend(queries, memory @ wk, memory @ wv, causal=False)
            return self.block(x + read @ across["out"], own)

        pairs = decoder["blocks"], cross
        x = decoder["tokens"][tokens[:, :-1]] + decoder["positions"]
        x = through(block, x, pairs if self.scanned else list(zip(*pairs, strict=True)), wrap)
        logits = (_layer_norm(x, decoder["norm"]) @ decoder["head"]).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


@dataclasses.dataclass(frozen=True)
class DropoutGPT(GPT):
    """With dropout on attention's shares, a mask that is cut from one for a longer input, and a
    loss on `logits[:, :-1]`. Published models are usually written so.
    """

    def dropping_block(self, x: jax.Array, both: Any) -> jax.Array:
        (w, key), longest = both, jnp.tril(jnp.ones((2 * self.length,) * 2, bool))
        qkv = jnp.split(_layer_norm(x, w["norm1"]) @ w["qkv"], 3, axis=-1)
        q, k, v = (part.reshape(*part.shape[:2], self.heads, -1) for part in qkv)
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) * q.shape[-1] ** -0.5
        shares = jax.nn.softmax(jnp.where(longest[: self.length, : self.length], scores, -1e9))
        shares = jnp.where(jax.random.bernoulli(key, 0.9, shares.shape), shares / 0.9, 0)
        x = x + jnp.einsum("bhqk,bkhd->bqhd", shares, v).reshape(x.shape) @ w["out"]
        return x + jax.nn.gelu(_layer_norm(x, w["norm2"]) @ w["up"]) @ w["down"]

    def loss(self, params: Any, tokens: jax.Array, wrap: Wrap = unwrapped) -> jax.Array:
        keys, tokens = jax.random.split(jax.random.key(tokens[0, 0]), self.layers), tokens[:, 1:]
        pairs = params["blocks"], keys
        layers = pairs if self.scanned else list(zip(*pairs, strict=True))
        x = through(
            self.dropping_block, params["tokens"][tokens] + params["positions"], layers, wrap
        )
        logits = (_layer_norm(x, params["norm"]) @ params["head"]).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], tokens[:, 1:]).mean()


@dataclasses.dataclass(frozen=True)
class DeepMLP:
    """So many unrolled blocks that their inputs outweigh one block's work."""

    layers: int = 49
    width: int = 64
    batch: int = 4096
    dtype: Any = jnp.float32

    def init(self) -> Any:
        rng, width = np.random.default_rng(0), self.width
        return [
            {
                "up": _normal(rng, (width, 4 * width), width, self.dtype),
                "down": _normal(rng, (4 * width, width), 4 * width * self.layers, self.dtype),
            }
            for _ in range(self.layers)
        ]

    def data(self) -> jax.Array:
        return _normal(np.random.default_rng(1), (self.batch, self.width), 1, self.dtype)

    def loss(self, params: Any, x: jax.Array, wrap: Wrap = unwrapped) -> jax.Array:
        x = through(lambda x, w: x + jax.nn.gelu(x @ w["up"]) @ w["down"], x, params, wrap)
        return (x.astype(jnp.float32) ** 2).mean()


@dataclasses.dataclass(frozen=True)
class GRU:
    """A long scan over time."""

    steps: int = 1024
    width: int = 128
    batch: int = 64

    def init(self) -> Any:
        shape = self.width, 3 * self.width
        return _normal(np.random.default_rng(0), shape, self.width, jnp.float32)

    def data(self) -> jax.Array:
        return _normal(np.random.default_rng(1), (self.steps, self.batch, 1), 1, jnp.float32)

    def loss(self, params: Any, inputs: jax.Array, wrap: Wrap = unwrapped) -> jax.Array:
        def cell(h: jax.Array, u: jax.Array) -> jax.Array:
            reset, update, new = jnp.split(h @ params, 3, axis=-1)
            gate = jax.nn.sigmoid(update + u)
            return gate * h + (1 - gate) * jnp.tanh(u + jax.nn.sigmoid(reset) * new)

        return (through(cell, jnp.zeros((self.batch, self.width)), inputs, wrap) ** 2).mean()


def _convolve(x: jax.Array, kernel: jax.Array, stride: int = 1) -> jax.Array:
    layout = "NHWC", "HWIO", "NHWC"
    return jax.lax.conv_general_dilated(x, kernel, (stride, stride), "SAME", None, None, layout)


def _batch_norm(x: jax.Array, scale: jax.Array) -> jax.Array:
    return (x - x.mean((0, 1, 2))) * jax.lax.rsqrt(x.var((0, 1, 2)) + 1e-5) * scale


@dataclasses.dataclass(frozen=True)
class ResNet:
    """Each entry of `blocks` is a stage, with half the side and twice the channels of the last."""

    blocks: tuple[int, ...] = (4, 4)
    channels: int = 16
    batch: int = 16
    side: int = 32
    classes: int = 10

    def init(self) -> Any:
        rng = np.random.default_rng(0)

        def kernel(size: int, inputs: int, outputs: int) -> jax.Array:
            return _normal(rng, (size, size, inputs, outputs), size * size * inputs, jnp.float32)

        blocks, inputs = [], self.channels
        for stage, count in enumerate(self.blocks):
            outputs = self.channels * 2**stage
            for _ in range(count):
                block = {"first": kernel(3, inputs, outputs), "second": kernel(3, outputs, outputs)}
                block |= {"norm1": jnp.ones(outputs), "norm2": jnp.ones(outputs)}
                if inputs != outputs:
                    block["shortcut"] = kernel(1, inputs, outputs)
                blocks.append(block)
                inputs = outputs
        head = _normal(rng, (inputs, self.classes), inputs, jnp.float32)
        return {"stem": kernel(3, 3, self.channels), "blocks": blocks, "head": head}

    def data(self) -> tuple[jax.Array, jax.Array]:
        rng = np.random.default_rng(1)
        images = _normal(rng, (self.batch, self.side, self.side, 3), 1, jnp.float32)
        return images, jnp.asarray(rng.integers(self.classes, size=self.batch), "int32")

    def block(self, x: jax.Array, w: Any) -> jax.Array:
        stride = 2 if "shortcut" in w else 1
        y = jax.nn.relu(_batch_norm(_convolve(x, w["first"], stride), w["norm1"]))
        y = _batch_norm(_convolve(y, w["second"]), w["norm2"])
        return jax.nn.relu(y + (_convolve(x, w["shortcut"], stride) if stride > 1 else x))

    def loss(self, params: Any, data: Any, wrap: Wrap = unwrapped) -> jax.Array:
        images, labels = data
        x = through(self.block, _convolve(images, params["stem"]), params["blocks"], wrap)
        logits = x.mean((1, 2)) @ params["head"]
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def gradient(model: Any, wrap: Wrap = unwrapped) -> Callable[..., Any]:
    """`(params, data) -> (loss, gradients)`."""
    return jax.value_and_grad(lambda params, data: model.loss(params, data, wrap))


def train_step(
    model: Any, optimizer: optax.GradientTransformation, wrap: Wrap = unwrapped
) -> Callable[..., Any]:
    def step(params: Any, state: Any, data: Any) -> tuple[Any, Any, jax.Array]:
        loss, gradients = gradient(model, wrap)(params, data)
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state, loss

    return step
