"""The parts from which losses are composed, as real models write them.

Each takes and returns activations of shape (batch, LENGTH, WIDTH). `s` is the program's `Layout`.
"""

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.sharding import PartitionSpec as P

LENGTH, WIDTH, VOCABULARY, EXPERTS = 8, 16, 32, 4


def linear(s, x, w):
    return s.hidden(jnp.einsum("btd,de->bte", x, w, out_sharding=s.out(s.hidden_spec)))


def mlp(s, x, weight, batch):
    return x + linear(s, jax.nn.gelu(linear(s, x, weight(WIDTH, WIDTH))), weight(WIDTH, WIDTH))


def layer_norm(s, x, weight, batch):
    return jax.nn.standardize(x) * (1 + s.replicated(weight(WIDTH)))


def batch_norm(s, x, weight, batch):
    return jax.nn.standardize(x, axis=(0, 1))


def lookup(s, x, weight, batch):
    table = weight(VOCABULARY, WIDTH)
    return x + table.at[batch["tokens"]].get(out_sharding=s.out(s.hidden_spec))


def take(s, x, weight, batch):
    """As Flax's embeddings do it."""
    rows = s.auto(lambda table, tokens: jnp.take(table, tokens, axis=0))
    return x + rows(weight(VOCABULARY, WIDTH), batch["tokens"])


def positions(s, x, weight, batch):
    rows = s.auto(lambda x, table: x + table[jnp.arange(LENGTH)[None] * 2])
    return rows(x, weight(2 * LENGTH, WIDTH))


def convolution(s, x, weight, batch):
    def convolve(x, kernel):
        return lax.conv_general_dilated(
            x, kernel, (1,), "SAME", dimension_numbers=("NWC", "WIO", "NWC")
        )

    return jnp.tanh(s.auto(convolve)(x, weight(3, WIDTH, WIDTH)))


def image_convolution_and_pooling(s, x, weight, batch):
    def convolve(x, kernel):
        image = x.reshape(-1, 4, LENGTH // 4, WIDTH)
        numbers = ("NHWC", "HWIO", "NHWC")
        image = lax.conv_general_dilated(
            image, kernel, (1, 1), "SAME", dimension_numbers=numbers, feature_group_count=2
        )
        pooled = lax.reduce_window(image, -jnp.inf, lax.max, (1, 2, 2, 1), (1, 1, 1, 1), "SAME")
        return x + pooled.reshape(x.shape)

    return s.auto(convolve)(x, weight(2, 2, WIDTH // 2, WIDTH))


def attention(s, x, weight, batch):
    def attend(x, w):
        q = jnp.einsum("btd,dhk->bthk", x, w)
        return x + jax.nn.dot_product_attention(q, q, q, is_causal=True).reshape(x.shape)

    return s.auto(attend)(x, weight(WIDTH, 4, WIDTH // 4))


def rotation(s, x, weight, batch):
    def rotate(x):
        first, second = jnp.split(x, 2, axis=-1)
        shifted = jnp.pad(x[:, :-1], ((0, 0), (1, 0), (0, 0)))
        return jnp.concatenate([-second, first], axis=-1) + jnp.roll(shifted, 3, axis=1) / 2

    return s.auto(rotate)(x)


def top_k(s, x, weight, batch):
    def route(x, router, experts):
        gates, chosen = lax.top_k(x @ router, 2)
        return x + jnp.einsum("btk,btkd->btd", jax.nn.softmax(gates), experts[chosen])

    return s.auto(route)(x, weight(WIDTH, EXPERTS), weight(EXPERTS, WIDTH))


def dispatch(s, x, weight, batch):
    """Sorts all tokens by their expert, and puts them back."""

    def through_experts(x, tokens, w):
        experts = tokens.ravel() % EXPERTS
        order = jnp.argsort(experts)
        rows = x.reshape(-1, WIDTH)[order].reshape(EXPERTS, -1, WIDTH)
        rows = jnp.einsum("ecd,edf->ecf", rows, w).reshape(-1, WIDTH)
        load = jnp.bincount(experts, length=EXPERTS).max() / experts.size
        return x + load * jnp.zeros_like(rows).at[order].set(rows).reshape(x.shape)

    return s.auto(through_experts)(x, batch["tokens"], weight(EXPERTS, WIDTH, WIDTH))


def segments(s, x, weight, batch):
    def pool(x, tokens):
        sums = jax.vmap(lambda x, ids: jax.ops.segment_sum(x, ids, LENGTH))(x, tokens % LENGTH)
        return x + sums / 2

    return s.auto(pool)(x, batch["tokens"])


def sort(s, x, weight, batch):
    return s.auto(lambda x: jnp.sort(x, axis=-1) + jnp.cumsum(x, axis=1) / 4)(x)


def fourier(s, x, weight, batch):
    return s.auto(lambda x: x + jnp.fft.fft(x, axis=1).real / 4)(x)


def dropout(s, x, weight, batch):
    return s.auto(lambda x: x * jax.random.bernoulli(jax.random.key(1), 0.9, x.shape))(x)


def scan_over_layers(s, x, weight, batch):
    layer = jax.checkpoint(lambda x, w: (s.hidden(x + jnp.tanh(linear(s, x, w))), None))
    return lax.scan(layer, s.hidden(x), weight(2, WIDTH, WIDTH))[0]


def scan_over_time(s, x, weight, batch):
    def recur(x, w):
        def step(state, x):
            return (jnp.tanh(state @ w + x),) * 2

        return lax.scan(step, jnp.zeros_like(x[:, 0]), x.swapaxes(0, 1))[1].swapaxes(0, 1)

    return s.auto(recur)(x, weight(WIDTH, WIDTH))


def branch_and_loop(s, x, weight, batch):
    """The workers take different branches, and different numbers of turns."""
    choice = batch["tokens"].sum() % 3
    scale = lax.while_loop(lambda n: n <= choice, lambda n: n + 1, 0)
    return lax.cond(choice > 0, jnp.sin, jnp.tanh, x) / scale


@jax.custom_vjp
def _with_a_clipped_gradient(x):
    return x


_with_a_clipped_gradient.defvjp(lambda x: (x, None), lambda _, grad: (jnp.tanh(grad) / 2,))


def custom_gradient(s, x, weight, batch):
    return jax.nn.softplus(_with_a_clipped_gradient(x)) - lax.stop_gradient(x) / 2


def constraint(s, x, weight, batch):
    return s.constrain(x, P(s.rows, s.features)) * 0.9


def megatron(s, x, weight, batch):
    def local(x, up, down):
        return s.psum(jnp.tanh(x @ up) @ down)

    specs = (P(s.rows), P(None, s.features), P(s.features))
    return x + s.hidden(s.shard_map(local, specs)(x, weight(WIDTH, WIDTH), weight(WIDTH, WIDTH)))


def all_to_all(s, x, weight, batch):
    """The devices trade a split of the tokens for one of the features, as for experts."""

    def local(x):
        if not s.features:
            return jnp.cumsum(x, axis=1) * jnp.arange(WIDTH) / 32
        x = lax.all_to_all(x, s.features, 2, 1, tiled=True)
        columns = lax.axis_index(s.features) * x.shape[2] + jnp.arange(x.shape[2])
        return jnp.cumsum(x, axis=1) * columns / 32

    return x + s.hidden(s.shard_map(local, (P(s.rows, s.features),), s.hidden_spec)(x))


def ring(s, x, weight, batch):
    """Only one axis is manual here, and each device adds its neighbours' tokens in turn."""
    if not s.features or s.is_explicit:
        return x + x.mean(axis=1, keepdims=True)

    def local(x):
        size = lax.axis_size(s.features)
        pairs = [(i, (i + 1) % size) for i in range(size)]

        def hop(part, _):
            return lax.ppermute(part, s.features, pairs), part

        return x + lax.scan(hop, x.sum(axis=1, keepdims=True), length=size)[1].sum(0) / LENGTH

    mesh = s.mesh if s.holds_the_mesh else None
    spec = P(None, s.features)
    return jax.shard_map(local, mesh=mesh, in_specs=spec, out_specs=spec, axis_names={s.features})(
        x
    )


def windows(s, x, weight, batch):
    def move(x, start):
        window = lax.dynamic_slice_in_dim(x, start, 3, axis=1)
        return lax.dynamic_update_slice_in_dim(x, jnp.sin(window), start + 1, axis=1)

    return s.auto(move)(x, s.auto(lambda tokens: tokens.max() % 4, P())(batch["tokens"]))


def whitening(s, x, weight, batch):
    def whiten(x):
        gram = jnp.einsum("btd,bsd->bts", x, x) / WIDTH + jnp.eye(LENGTH)
        return jnp.linalg.solve(gram, x)

    return s.auto(whiten)(x)


def grouped_matmul(s, x, weight, batch):
    def multiply(x, tokens, w):
        sizes = jnp.bincount(tokens.ravel() % EXPERTS, length=EXPERTS)
        return x + lax.ragged_dot(x.reshape(-1, WIDTH), w, sizes).reshape(x.shape)

    return s.auto(multiply)(x, batch["tokens"], weight(EXPERTS, WIDTH, WIDTH))


def depthwise_convolution(s, x, weight, batch):
    def convolve(x, kernel):
        numbers = ("NWC", "WIO", "NWC")
        return x + lax.conv_general_dilated(
            x, kernel, (1,), [(3, 0)], dimension_numbers=numbers, feature_group_count=WIDTH
        )

    return s.auto(convolve)(x, weight(4, 1, WIDTH))


BLOCKS = (
    mlp, layer_norm, batch_norm, lookup, take, positions, convolution,
    image_convolution_and_pooling, attention, rotation, top_k, dispatch, segments, sort, fourier,
    dropout, scan_over_layers, scan_over_time, branch_and_loop, custom_gradient, constraint,
    megatron, all_to_all, ring, windows, whitening, grouped_matmul, depthwise_convolution,
)  # fmt: skip


def _logits(s, x, weight):
    w = weight(WIDTH, VOCABULARY)
    return s.hidden(jnp.einsum("btd,dv->btv", x, w, out_sharding=s.out(s.hidden_spec)))


def squared_error(s, x, weight, batch):
    return jnp.mean((_logits(s, x, weight) - 1) ** 2)


def integer_cross_entropy(s, x, weight, batch):
    losses = s.auto(optax.softmax_cross_entropy_with_integer_labels, P(s.rows))
    return losses(_logits(s, x, weight), batch["tokens"]).mean()


def indexed_cross_entropy(s, x, weight, batch):
    def losses(logits, labels):
        flat = jax.nn.log_softmax(logits).reshape(-1, VOCABULARY)
        return -flat[jnp.arange(len(flat)), labels.ravel()].reshape(labels.shape)

    return s.auto(losses, P(s.rows))(_logits(s, x, weight), batch["tokens"]).mean()


HEADS = (squared_error, integer_cross_entropy, indexed_cross_entropy)
