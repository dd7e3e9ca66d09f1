"""Attention as models write it. Each takes `q`, `k` and `v` as (example, position, head, feature),
a table of weights with a row for each head, and each position's document."""

import jax
import jax.numpy as jnp

from tests.support import normal

LOW = -1e9
BUCKETS = 8


def scores(q, k):
    return jnp.einsum("bqhd,bkhd->bhqk", q, k) * q.shape[-1] ** -0.5


def mixed(shares, v):
    return jnp.einsum("bhqk,bkhd->bqhd", shares.astype(v.dtype), v)


def attend(logits, v, mask=True):
    return mixed(jax.nn.softmax(jnp.where(mask, logits.astype("float32"), LOW)), v)


def distances(q):
    at = jnp.arange(q.shape[1])
    return at[:, None] - at[None, :]


def causal(q, k, v, table, documents):
    return attend(scores(q, k), v, jnp.tril(jnp.ones((q.shape[1],) * 2, bool)))


def added_mask(q, k, v, table, documents):
    return attend(scores(q, k) + jnp.triu(jnp.full((q.shape[1],) * 2, LOW, q.dtype), 1), v)


def cropped(q, k, v, table, documents):
    """From the mask for a longer input, at an offset."""
    length = q.shape[1]
    longest = jnp.tril(jnp.ones((3 * length,) * 2)).reshape(1, 1, 3 * length, -1)
    return attend(scores(q, k), v, longest[:, :, 5 : length + 5, :length] != 0)


def cropped_in_flax(q, k, v, table, documents):
    import flax.linen as nn

    length = q.shape[1]
    longest = nn.make_causal_mask(jnp.ones((1, length + 2), bool), dtype=bool)
    return attend(scores(q, k), v, longest[:, :, :length, 2:])


def packed(q, k, v, table, documents):
    is_same = documents[:, :, None] == documents[:, None, :]
    return attend(scores(q, k), v, (is_same & (distances(q) >= 0))[:, None])


def windowed(q, k, v, table, documents):
    capped = 5 * jnp.tanh(scores(q, k) / 5)
    return attend(capped, v, (distances(q) >= 0) & (distances(q) < q.shape[1] // 4))


def alibi(q, k, v, table, documents):
    slopes = 2.0 ** -jnp.arange(1, q.shape[2] + 1)
    return attend(scores(q, k) - slopes[:, None, None] * jnp.abs(distances(q)), v)


def bucketed(q, k, v, table, documents):
    buckets = jnp.minimum(jnp.abs(distances(q)) // 4, BUCKETS - 1)
    return attend(scores(q, k) + table.T[buckets].transpose(2, 0, 1), v)


def one_hot_buckets(q, k, v, table, documents):
    buckets = jax.nn.one_hot(jnp.abs(distances(q)) % BUCKETS, BUCKETS, dtype=q.dtype)
    return attend(scores(q, k) + jnp.einsum("qkr,hr->hqk", buckets, table), v)


def by_distance(q, k, v, table, documents):
    places = v[:, :, 0, :3]
    return attend(scores(q, k) - ((places[:, :, None] - places[:, None]) ** 2).sum(-1)[:, None], v)


def softmax_by_hand(q, k, v, table, documents):
    logits = jnp.where(distances(q) >= 0, scores(q, k), LOW)
    shares = jnp.exp(logits - logits.max(-1, keepdims=True))
    return mixed(shares / shares.sum(-1, keepdims=True), v)


def clipped(q, k, v, table, documents):
    return attend(jnp.clip(scores(q, k), -1, 1), v)


def without_nans(q, k, v, table, documents):
    return mixed(jnp.nan_to_num(jax.nn.softmax(scores(q, k))), v)


def pointwise(q, k, v, table, documents):
    return mixed(jax.nn.gelu(scores(q, k), approximate=False) / q.shape[1], v)


def stick_breaking(q, k, v, table, documents):
    logits, mask = scores(q, k), distances(q) >= 0
    left = jax.lax.cumsum(-jax.nn.softplus(logits) * mask, 3, reverse=True)
    return mixed(jnp.exp(logits + left) * mask, v)


def heated(q, k, v, table, documents):
    return attend(scores(q, k) * jnp.exp(table.mean()), v)


def with_sinks(q, k, v, table, documents):
    logits = jnp.where(distances(q) >= 0, scores(q, k), LOW)
    sinks = jnp.broadcast_to(table[:, :1, None], (*logits.shape[:3], 1))
    return mixed(jax.nn.softmax(jnp.concatenate([logits, sinks], -1))[..., :-1], v)


def forgetting(q, k, v, table, documents):
    decay = jnp.cumsum(jax.nn.log_sigmoid(v[..., 0] + 4), 1).swapaxes(1, 2)
    return attend(scores(q, k) + decay[..., None] - decay[..., None, :], v, distances(q) >= 0)


def retention(q, k, v, table, documents):
    decay = jnp.where(distances(q) >= 0, 0.9 ** jnp.abs(distances(q)), 0)
    return mixed(scores(q, k) * decay, v)


def differential(q, k, v, table, documents):
    first, second = (jax.nn.softmax(scores(x, k)) for x in (q, jnp.flip(q, -1)))
    return mixed(first - table.mean() * second, v)


def paired_heads(q, k, v, table, documents):
    """As `differential`, from the halves of one array."""
    shares = jax.nn.softmax(scores(q, k)).reshape(len(q), -1, 2, q.shape[1], q.shape[1])
    return mixed(shares[:, :, 0] - shares[:, :, 1] / 2, v.reshape(*v.shape[:2], -1, 2 * v.shape[3]))


def talking(q, k, v, table, documents):
    return attend(jnp.einsum("bhqk,hg->bgqk", scores(q, k), table[:, : q.shape[2]]), v)


def tied(q, k, v, table, documents):
    """One array is the queries and the keys."""
    return attend(scores(q, q), q)


def shifted(q, k, v, table, documents):
    """Transformer-XL's skew mixes the queries."""
    logits = scores(q, k)
    padded = jnp.pad(logits, [(0, 0)] * 3 + [(1, 0)])
    return attend(padded.reshape(*logits.shape[:2], -1, q.shape[1])[:, :, 1:], v)


def grouped(q, k, v, table, documents):
    return jax.nn.dot_product_attention(q, k[:, :, :1], v[:, :, :1], is_causal=True)


def padded(q, k, v, table, documents):
    lengths = (documents < 2).sum(1, dtype="int32")
    return jax.nn.dot_product_attention(
        q, k, v, query_seq_lengths=lengths, key_value_seq_lengths=lengths, local_window_size=16
    )


def in_flax(q, k, v, table, documents):
    import flax.linen as nn

    mask = nn.make_attention_mask(documents, documents, jnp.equal)
    mask = nn.combine_masks(mask, nn.make_causal_mask(documents))
    return nn.dot_product_attention(q, k, v, mask=mask)


def in_equinox(q, k, v, table, documents):
    from equinox.nn._attention import dot_product_attention

    def head(*qkv):
        return dot_product_attention(*qkv, jnp.tril(jnp.ones((q.shape[1],) * 2, bool)))

    return jax.vmap(jax.vmap(head, 1, 1))(q, k, v)


def one_head(q, k, v, table, documents):
    """With no batch axes, for the first example."""
    q, k, flat = (x[0].reshape(x.shape[1], -1) for x in (q, k, v))
    shares = jax.nn.softmax(jnp.where(distances(v) >= 0, q @ k.T, LOW))
    return v + (shares @ flat).reshape(v.shape[1:])


def given_mask(q, k, v, table, mask):
    return attend(scores(q, k), v, mask)


def mask_of(documents):
    is_same = documents[:, :, None] == documents[:, None, :]
    return (is_same & (distances(documents) >= 0) & (documents < 3)[:, None])[:, None]


LINEAR = (
    *(causal, added_mask, packed, windowed, alibi, heated, with_sinks, forgetting, retention),
    *(differential, talking, grouped, padded, in_flax, in_equinox, one_head, given_mask),
    *(clipped, without_nans, pointwise, stick_breaking, paired_heads, tied),
)


def loss_with(attention, *, scanned=False, wrap=lambda block: block):
    def loss(params, x, documents):
        documents = mask_of(documents) if attention is given_mask else documents

        @wrap
        def block(x, w):
            heads = len(params["table"])
            qkv = (part.reshape(*x.shape[:2], heads, -1) for part in jnp.split(x @ w, 3, -1))
            return x + attention(*qkv, params["table"], documents).reshape(x.shape), None

        if scanned:
            x, _ = jax.lax.scan(block, x, params["layers"])
        else:
            for w in params["layers"]:
                x, _ = block(x, w)
        return jnp.mean(x.astype("float32") ** 2)

    return loss


def inputs(batch=1, length=128, heads=2, width=8, layers=2):
    params = {
        "layers": normal(0, layers, width, 3 * width) / width**0.5,
        "table": normal(1, heads, BUCKETS) / 2,
    }
    documents = (jnp.arange(length) + 7 * jnp.arange(batch)[:, None]) * 3 // length
    return params, normal(2, batch, length, width), documents
