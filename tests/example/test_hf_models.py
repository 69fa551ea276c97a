"""Reading and writing Hugging Face's folders, against the logits that transformers gave."""

import json
import shutil

import jax
import llama
import numpy as np
import optax
import pytest
import safetensors.numpy
from flax import nnx
from hf import config, data, hub, model, weights

from tests.helpers import assert_close, assert_equal, make_mesh
from tests.pretrained.record_families import FAMILIES, FOLDER, TOKENS


@pytest.fixture(autouse=True)
def mesh():
    with jax.set_mesh(mesh := make_mesh(fsdp=2, tp=1)):
        yield mesh


def copy_of(family, tmp_path, **changes):
    folder = shutil.copytree(FOLDER / family, tmp_path / family)
    given = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(given | changes))
    return folder


def read(folder):
    given = config.read((folder / "config.json").read_bytes())
    return given, weights.read(folder, model.sharded_shapes(given, jax.sharding.get_mesh()))


@pytest.mark.parametrize("family", FAMILIES)
def test_the_logits_are_those_of_transformers_under_fsdp(family):
    given, params = read(FOLDER / family)
    assert params["layers"]["up"].addressable_data(0).shape == (2, 8, 24)
    logits = jax.jit(model.Model(given).logits)(params, TOKENS)
    assert_close(np.asarray(logits)[..., ::8], np.load(FOLDER / f"{family}.npy"), 2e-5)


@pytest.mark.long
@pytest.mark.parametrize("family", ["qwen2", "qwen3"])
def test_and_with_tensor_parallelism(family):
    with jax.set_mesh(make_mesh(tp=2)):
        logits = nnx.jit(llama.LanguageModel.__call__)(llama.LanguageModel(FOLDER / family), TOKENS)
    assert_close(np.asarray(logits)[..., ::8], np.load(FOLDER / f"{family}.npy"), 2e-5)


@pytest.mark.long
def test_the_loss_in_chunks_and_micro_batches_is_the_plain_one_and_holds_no_whole_logits():
    given, params = read(FOLDER / "qwen2")
    network, rows = model.Model(given), np.random.default_rng(1).integers(272, size=(4, 20))

    def plain(params):
        logits = network.logits(params, rows[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, rows[:, 1:]).mean()

    expected = jax.jit(jax.value_and_grad(plain))(params)
    ours = jax.jit(network.loss_and_grads).lower(params, rows.reshape(2, 2, -1))
    assert_close(ours.compile()(params, rows.reshape(2, 2, -1)), expected)
    assert "x3x272x" in ours.as_text() and not any(
        f"{x}x272x" in ours.as_text() for x in ("x19", "x21", "7x2x3")
    )
    assert network.mean_loss(params, rows, 6) == pytest.approx(float(expected[0]), abs=1e-5)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_written_folder_has_the_tensors_that_were_read(family, tmp_path):
    def tensors(folder):
        files = map(safetensors.numpy.load_file, hub.weight_files(folder))
        return {name: np.float32(x) for file in files for name, x in file.items()}

    files = hub.small_files(str(FOLDER / family))
    weights.write(tmp_path / "out", read(FOLDER / family)[1], files | {"../x": b""}, "float32")
    assert_equal(tensors(tmp_path / "out"), tensors(FOLDER / family))
    assert hub.small_files(str(tmp_path / "out")).keys() == files.keys()
    assert [x.name for x in tmp_path.iterdir()] == ["out"]
    assert len({x.stat().st_mode for x in (tmp_path / "out").iterdir()}) == 1


def test_older_and_newer_spellings_of_the_rotary_positions_agree():
    given = json.loads((FOLDER / "llama/config.json").read_text())
    rope = dict(given["rope_parameters"])
    older = given | {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope}
    del older["rope_parameters"]
    for text in (json.dumps(older).encode(), json.dumps(given).encode("utf-8-sig")):
        assert config.read(text) == config.read(json.dumps(given).encode())


@pytest.mark.parametrize(
    "key, value",
    [
        ("model_type", "gemma"),
        ("hidden_act", "gelu"),
        ("attention_bias", True),
        ("mlp_bias", True),
        ("use_sliding_window", True),
        ("layer_types", ["sliding_attention"]),
        ("partial_rotary_factor", 0.5),
        ("quantization_config", {"bits": 4}),
        ("rope_scaling", {"type": "yarn", "factor": 4}),
    ],
)
def test_a_key_that_is_not_served_is_refused_by_name(key, value, tmp_path):
    with pytest.raises(ValueError, match=rf"config.json has {key}.*Give a plain Llama"):
        read(copy_of("llama", tmp_path, **{key: value}))


def test_shards_that_no_index_lists_are_not_read(tmp_path):
    folder = copy_of("llama", tmp_path)
    stale = {weights.EMBED: np.zeros((272, 16), np.float32)}
    safetensors.numpy.save_file(stale, folder / "model-00009-of-00009.safetensors")
    assert_equal(read(folder)[1], read(FOLDER / "llama")[1])


def test_only_the_listed_shards_are_downloaded(tmp_path, monkeypatch):
    source, cache = copy_of("llama", tmp_path), tmp_path / "cache"
    (source / "consolidated.safetensors").write_bytes(b"")
    cache.mkdir()

    def download(name, allow_patterns):
        for path in (x for pattern in allow_patterns for x in source.glob(pattern)):
            shutil.copy(path, cache)
        return cache

    monkeypatch.setattr(hub.huggingface_hub, "snapshot_download", download)
    assert_equal(read(hub.with_weights("owner/model"))[1], read(source)[1])
    assert not (cache / "consolidated.safetensors").exists()


def test_a_tied_head_may_be_stored_alone_or_twice_and_any_other_tensor_is_named(tmp_path):
    folder = copy_of("qwen2", tmp_path)
    rest = safetensors.numpy.load_file(folder / hub.WEIGHTS)
    table = rest.pop(weights.EMBED)

    def read_with(tensors):
        safetensors.numpy.save_file(rest | tensors, folder / hub.WEIGHTS)
        return read(folder)[1]

    for tensors in ({weights.HEAD: table}, {weights.HEAD: table, weights.EMBED: table}):
        assert_equal(read_with(tensors), read(FOLDER / "qwen2")[1])
    for tensors, message in (
        (
            {weights.HEAD: -table, weights.EMBED: table},
            "tie_word_embeddings.*Set that key to false",
        ),
        ({weights.EMBED: table, "model.layers.0.mlp.up_proj.bias": table[0]}, "up_proj.bias is"),
        ({weights.EMBED: table[:8]}, r"embed_tokens.weight is \(8, 16\)"),
        ({}, "embed_tokens.weight is absent"),
    ):
        with pytest.raises(ValueError, match=message):
            read_with(tensors)
    (folder / hub.WEIGHTS).write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(ValueError, match="cannot be read.*Download it again"):
        read(folder)


@pytest.mark.parametrize("vocabulary", [200, 32_000])
def test_another_models_tokenizer_is_refused(vocabulary, tmp_path):
    files = hub.small_files(str(copy_of("llama", tmp_path, vocab_size=vocabulary)))
    with pytest.raises(ValueError, match=f"has 264 tokens, and the model {vocabulary:,}"):
        data.tokenizer_for(config.read(files["config.json"]), files["tokenizer.json"])
