"""The vocabulary-parallel embedding and loss, against Flax's and optax's on one device."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from jax.sharding import PartitionSpec as P

import demo_optax as dx
from demo_optax import nn
from tests.helpers import assert_close, assert_equal, make_mesh

VOCABULARY, FEATURES = 400, 6
RNG = np.random.default_rng(0)
# With the first and last token of a shard, and a token that comes twice.
TOKENS = np.array([[0, 99, 100], [399, 7, 7], [250, 300, 199], [200, 299, 1]], np.int32)
LOGITS = 30 * RNG.standard_normal((4, 3, VOCABULARY)).astype(np.float32)
Embed = functools.partial(nn.VocabParallelEmbed, axis_name="tp")
cross_entropy = functools.partial(nn.vocab_parallel_cross_entropy, axis_name="tp")
optax_cross_entropy = optax.softmax_cross_entropy_with_integer_labels
both_kinds_of_mesh = pytest.mark.parametrize("explicit", [False, True])


@both_kinds_of_mesh
def test_a_tied_model_has_the_plain_gradient_and_sends_only_activations(explicit):
    def step(loss_fn):
        def loss(embed, tokens):
            return loss_fn(embed.attend(jnp.tanh(embed(tokens))), tokens[:, ::-1]).mean()

        return jax.jit(jax.value_and_grad(loss))

    stock = nnx.Embed(VOCABULARY, FEATURES, rngs=nnx.Rngs(0))
    expected = jax.tree.leaves(step(optax_cross_entropy)(stock, TOKENS))
    with jax.set_mesh(make_mesh(explicit, dp=2, tp=4)):
        embed, tokens = (
            Embed(VOCABULARY, FEATURES, rngs=nnx.Rngs(0)),
            jax.device_put(TOKENS, P("dp")),
        )
        compiled = step(cross_entropy).lower(embed, tokens).compile()
        loss, gradient = jax.tree.leaves(compiled(embed, tokens))
    assert_equal(embed.embedding[...], stock.embedding[...])
    assert_close([loss, gradient], expected)
    assert gradient.sharding.shard_shape(gradient.shape) == (VOCABULARY // 4, FEATURES)
    report = dx.traffic(compiled).select(axis="tp")
    # For each token: its vector, that vector's gradient, and the loss's three numbers.
    assert report.select(kind="all-reduce").bytes == report.bytes
    assert report.bytes == 4 * TOKENS.size // 2 * (2 * FEATURES + 3)


@pytest.mark.parametrize(
    "tokens",
    [np.array([-1, -400, -401, 400, 5]), np.array([[255, 3]], np.uint8), np.array(-7, np.int8)],
    ids=["out of range", "uint8", "int8"],
)
def test_unusual_tokens_are_read_as_in_flax_and_optax(tokens):
    logits = LOGITS.reshape(-1, VOCABULARY)[: tokens.size].reshape(*tokens.shape, -1)
    options = {"dtype": jnp.bfloat16, "embedding_metadata": {"a": 1}}
    stock = nnx.Embed(VOCABULARY, FEATURES, rngs=nnx.Rngs(0), **options)
    wide = tokens.astype(np.int32)
    expected = stock(wide), optax_cross_entropy(logits, wide)
    with jax.set_mesh(make_mesh(tp=4)):
        embed = Embed(VOCABULARY, FEATURES, rngs=nnx.Rngs(0), **options)
        ours = embed(tokens), cross_entropy(logits, tokens)
    assert ours[0].dtype == jnp.bfloat16 and embed.embedding.a == 1
    for actual, wanted in zip(ours, expected, strict=True):
        np.testing.assert_allclose(np.float32(actual), np.float32(wanted), atol=1e-4)


@pytest.mark.parametrize(
    "where", [None, (np.arange(VOCABULARY) < 290)[None, None], TOKENS > 99], ids=np.shape
)
@pytest.mark.parametrize("explicit", [pytest.param(False, marks=pytest.mark.long), True])
def test_the_loss_of_large_bfloat16_logits_with_a_mask(where, explicit):
    def results(loss_fn, logits):
        losses, pull_back = jax.vjp(lambda x: loss_fn(x, TOKENS % 290, where=where), logits)
        return losses, pull_back(jnp.ones_like(losses))[0].astype(jnp.float32)

    logits = LOGITS.astype(jnp.bfloat16)
    losses, gradient = jax.jit(results, static_argnums=0)(optax_cross_entropy, np.float32(logits))
    with jax.set_mesh(make_mesh(explicit, dp=2, tp=4)):
        logits = jax.device_put(logits, P("dp", None, "tp"))
        ours = jax.jit(results, static_argnums=0)(cross_entropy, logits)
    assert_close(ours[0], losses, 1e-4)
    assert_close(ours[1], gradient, 0.01)


@both_kinds_of_mesh
def test_a_look_up_moves_no_part_of_a_table_under_fsdp(explicit):
    with jax.set_mesh(make_mesh(explicit, fsdp=2, tp=4)):
        metadata = {"out_sharding": ("tp", "fsdp")}
        embed = Embed(VOCABULARY, FEATURES, embedding_metadata=metadata, rngs=nnx.Rngs(0))
        step = jax.jit(jax.grad(lambda embed, tokens: jnp.sin(embed(tokens)).sum()))
        report = dx.traffic(step.lower(embed, jax.device_put(TOKENS, P("fsdp"))).compile())
    assert 0 < report.bytes < embed.embedding.nbytes / 8


def test_out_sharding_is_followed():
    with jax.set_mesh(make_mesh(explicit=True, tp=4)):
        embed = Embed(VOCABULARY, FEATURES, rngs=nnx.Rngs(0))
        vectors = embed(TOKENS, out_sharding=P("tp"))
        assert jax.typeof(vectors).sharding.spec == P("tp", None, None)
        assert jax.typeof(embed.attend(vectors)).sharding.spec == P(None, None, "tp")
        assert not any(jax.typeof(embed.attend(vectors, out_sharding=P())).sharding.spec)


def test_linens_embedding_keeps_its_name_and_works_with_or_without_a_mesh():
    class Model(linen.Module):
        embed: type

        @linen.compact
        def __call__(self, tokens):
            embed = self.embed(VOCABULARY, FEATURES)
            return embed.attend(embed(tokens))

    expected, params = Model(linen.Embed).init_with_output(jax.random.key(0), TOKENS)
    model = Model(functools.partial(nn.LinenEmbed, axis_name="tp"))
    assert_close(model.init_with_output(jax.random.key(0), TOKENS), (expected, params))
    params = jax.device_put(params, jax.NamedSharding(make_mesh(tp=4), P("tp")))
    compiled = jax.jit(model.apply).lower(params, TOKENS).compile()
    assert_close(compiled(params, TOKENS), expected)
    assert dx.traffic(compiled).bytes == 4 * TOKENS.size * FEATURES


def test_what_does_not_fit_is_refused():
    with jax.set_mesh(make_mesh(tp=4)):
        with pytest.raises(ValueError, match="num_embeddings=401 cannot be split.*multiple of 4"):
            Embed(401, 4, rngs=nnx.Rngs(0))
        with pytest.raises(ValueError, match="VocabParallelEmbed needs 'tp' on dimension 0"):
            Embed(8, 4, embedding_metadata={"out_sharding": (None, "tp")}, rngs=nnx.Rngs(0))
        with pytest.raises(ValueError, match="inputs has dtype float32.*integer"):
            Embed(8, 4, rngs=nnx.Rngs(0))(LOGITS)
        with pytest.raises(ValueError, match="labels has dtype float32"):
            cross_entropy(LOGITS, LOGITS[..., 0])
        with pytest.raises(ValueError, match=r"labels has shape \(4, 2\)"):
            cross_entropy(LOGITS, TOKENS[:, 1:])
        with pytest.raises(ValueError, match=r"logits.shape\[-1\]=399 cannot be split"):
            cross_entropy(LOGITS[..., 1:], TOKENS)
