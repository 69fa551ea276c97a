"""The real names and shapes of model families, against readings that are not ours."""

import gzip
import json
import math
import re
import warnings

import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import demo_optax as dx
from demo_optax.kernels.matrices import View
from tests.architectures import record_maxtext, record_pytorch
from tests.architectures.test_layers import KEY, matrices, nested, read, vectors

MAXTEXT = dict(map(json.loads, gzip.decompress(record_maxtext.RECORD.read_bytes()).splitlines()))
PYTORCH = dict(map(json.loads, record_pytorch.RECORD.read_bytes().splitlines()))


def unwarned(params):
    with warnings.catch_warnings(action="error", category=UserWarning):
        jax.eval_shape(dx.local_demo(0.1).recipe(params).inner.init, params)
    return read(params)


def in_one(shape, rows, count=1):
    return matrices(count, rows, math.prod(shape) // rows // count)


# Where MaxText's Muon has no rule for a leaf, it joins layers or experts, or cuts a kernel up.
CORRECTED = {
    r"experts/gate_up_proj$": lambda s: in_one(s, s[-3], math.prod(s[:-3])),
    r"experts/down_proj$": lambda s: in_one(s, s[-1], math.prod(s[:-2])),
    r"(conv(_\d|1|2|2d\d)|patch_embed/proj)/kernel$": lambda s: in_one(s, s[-1]),
    r"fc_embedding/kernel$|logits_dense": lambda s: in_one(s, s[0]),
}
# These scan on the first axis, which they do not tell MaxText's Muon.
SCANNED_FIRST = ("granite", "qwen3.8")
# Its Muon takes each head apart, or misses that the heads lie side by side, for these names.
HEADS = r"attention_(global|local|audio)/|attn/attn/out|attention/(qkv|gate)_proj"


def expected_of_maxtext(family, name, shape, theirs, scans):
    for pattern, reading in CORRECTED.items():
        if re.search(pattern, name):
            return reading(shape)
    if family.startswith(SCANNED_FIRST) and re.search("(^|/)(cycles|layers)/", name):
        scans, theirs = [0], theirs and "norm" not in name and [1, 2]
    count, own = (
        math.prod(shape[a] for a in scans),
        [n for a, n in enumerate(shape) if a not in scans],
    )
    if re.search("(embedding|_embed|embed_tokens_per_layer)$", name) and len(own) == 2:
        return "rows" if own[0] > 2 * own[1] else "muon", count, *sorted(own)
    if not theirs or sum(n > 1 for n in own) < 2:
        return vectors(count, math.prod(own))
    if re.search(HEADS, name):
        return in_one(shape, own[-1] if "/out/" in name else own[0], count)
    return matrices(*View.of(len(shape), *theirs).shape(shape))


def boxed(leaves):
    def box(name, leaf):
        metadata = {k: tuple(v) if isinstance(v, list) else v for k, v in leaves[name][1].items()}
        return nnx.Param(leaf, eager_sharding=False, **metadata)

    shapes = nested({name: tuple(leaf[0]) for name, leaf in leaves.items()})
    return jax.tree.map_with_path(lambda path, x: box("/".join(k.key for k in path), x), shapes)


@pytest.mark.parametrize("family", MAXTEXT)
def test_maxtexts_families_agree_with_its_own_muon(family):
    leaves = MAXTEXT[family]
    for name, (rule, count, *sides) in read(boxed(leaves)).items():
        shape, metadata, theirs, scans = leaves[name]
        if "local_layers/attention" in name and "out_sharding" not in metadata:
            scans = [1, 2]  # It knows of the outer scan alone.
        expected = expected_of_maxtext(family, name, shape, theirs, scans)
        if rule == "plain":  # A vector of each expert is a vector too.
            assert expected[0] == "plain" and count % expected[1] == 0, name
        else:
            assert (rule, count, *sides) == expected, name


@pytest.mark.parametrize("with_metadata", [True, False])
def test_deepseeks_scan_is_no_stack_of_experts(with_metadata):
    params = boxed(MAXTEXT["deepseek2-16b"])
    found = unwarned(params if with_metadata else nnx.as_pure(params))
    assert found["decoder/moe_layers/self_attention/query/kernel"] == matrices(26, 2048, 3072)
    block = "decoder/moe_layers/DeepSeekMoeBlock_0/MoeBlock_0"
    assert found[f"{block}/gate/kernel"] == matrices(26, 2048, 64)
    assert found[f"{block}/wo"] == matrices(26 * 64, 1408, 2048)


@pytest.mark.parametrize("family", PYTORCH)
def test_pytorchs_flat_names_agree_with_their_modules(family):
    tensors = PYTORCH[family]
    found = unwarned({name: jax.ShapeDtypeStruct(x[0], "float32") for name, x in tensors.items()})
    for name, (shape, module) in tensors.items():
        if sum(n > 1 for n in shape) < 2 or name.endswith(("A_log", "mixer.conv1d.weight")):
            expected = vectors(1, math.prod(shape))
        elif module == "Embedding" and shape[0] > 2 * shape[1] and "attention_bias" not in name:
            expected = ("rows", 1, *sorted(shape))
        elif module.startswith(("Conv", "Parametrization")):
            expected = in_one(shape, shape[0])
        else:
            expected = matrices(math.prod(shape[:-2]), *shape[-2:])
        assert found[name] == expected, name


def test_haikus_resnet_and_transformer():
    def forward(images, tokens):
        def block(x):
            norm = hk.LayerNorm(-1, True, True)
            attend = hk.MultiHeadAttention(4, 16, w_init=jnp.zeros)
            return x + hk.nets.MLP([256, 64])(attend(*[norm(x)] * 3))

        hk.layer_stack(3)(block)(hk.Embed(1000, 64)(tokens))
        hk.nets.ResNet18(10)(images, is_training=True)

    inputs = jnp.zeros((1, 32, 32, 3)), jnp.zeros((1, 8), int)
    params, _ = jax.eval_shape(hk.transform_with_state(forward).init, KEY, *inputs)
    found = unwarned(params)
    assert found.pop("embed/embeddings") == ("rows", 1, 64, 1000) and len(found) > 70
    for name, part in found.items():
        module, _, word = name.rpartition("/")
        shape, count = params[module][word].shape, 3 if "layer_stack" in name else 1
        expected = in_one(shape, shape[-1], count) if word == "w" else vectors(count, shape[-1])
        assert part == expected, name


def test_equinoxs_vision_transformer_and_language_model():
    def block(key):
        return {
            "attention": eqx.nn.MultiheadAttention(4, 64, key=key),
            "mlp": eqx.nn.MLP(64, 64, 256, 1, key=key),
            "norm": eqx.nn.LayerNorm(64),
        }

    def make():
        model = {
            "patches": eqx.nn.Conv2d(3, 64, 16, 16, use_bias=False, key=KEY),
            "tok_emb": eqx.nn.Embedding(1000, 64, key=KEY),
            "blocks": eqx.filter_vmap(block)(jax.random.split(KEY, 3)),
        }
        return eqx.filter(model, eqx.is_array)

    found = unwarned(jax.eval_shape(make))
    assert found.pop("patches/weight") == matrices(1, 64, 768)
    assert found.pop("tok_emb/weight") == ("rows", 1, 64, 1000)
    kernels, others = {matrices(3, 64, 64), matrices(3, 64, 256)}, {vectors(3, 64), vectors(3, 256)}
    for name, part in found.items():
        assert part in (kernels if "weight" in name and "norm" not in name else others), name


@pytest.mark.parametrize(
    "shape, reading, doubt",
    [
        ((768, 3, 16, 16), "2,304 matrices of 16×16", "so many small"),
        ((50257, 768), "1 matrices of 50257×768", "as tall as an embedding"),
    ],
)
def test_a_doubtful_reading_warns_and_shows_in_the_plan(shape, reading, doubt):
    params = {"x": jax.ShapeDtypeStruct(shape, "float32")}
    with pytest.warns(UserWarning, match=rf"params\['x'\].*{reading}.*{doubt}.*dimension_numbers"):
        leaves = dx.plan(dx.local_demo(0.1), params).leaves
    assert doubt in leaves[0].doubt and doubt in repr(leaves)
    by_hand = dx.local_demo(0.1, muon_weight_dimension_numbers={"x": None})
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert not dx.plan(by_hand, params).leaves[0].doubt
