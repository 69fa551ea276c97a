"""What a site draws from its sources, and what it downloads for that."""

import collections
import itertools
import threading

import jax
import msgspec
import numpy as np
import pytest

from demo_optax.trainer import config, run
from demo_optax.trainer.data import mixture, sources
from demo_optax.trainer.data.mixture import Loader, Position
from demo_optax.trainer.model import network
from tests.support import made_up_corpus
from tests.trainer.helpers import FILES, MODEL, TOKENIZER, as_lines, saved, texts
from tests.trainer.test_chats import template


@pytest.fixture(autouse=True)
def mesh():
    with jax.set_mesh(network.fsdp_mesh(jax.devices()[:2])):
        yield


def opened(folder, founded=None, files=FILES, **flags):
    flags = {"model": str(MODEL), "context": 32, "cache": folder / "cache", "name": "a"} | flags
    given = config.TrainConfig().with_flags(**flags)
    record = run.find(given).record
    if founded is None:
        return sources.open_mixture(given.site, run.Run(files, record))
    record = msgspec.structs.replace(record, shared=founded)
    return sources.open_mixture(given.site, run.Run(files, record, "store", 1))


def drawn(mix, steps, position=Position(), first=0):  # noqa: B008
    """Each step's rows, and the position and the number of shared rows after them."""
    numbers = itertools.count(first)
    with Loader(mix, lambda n: np.fromiter(numbers, int, n), position, 8, 4) as loader:
        batches = [loader.next_batch() for _ in range(steps)]
    rows = jax.tree.map(lambda *x: np.concatenate(x).reshape(-1, 33), *(x.rows for x in batches))
    return rows, loader.position, first + sum(x.shared_rows for x in batches)


def letters(folder, **sizes):
    """Folders whose texts each have one letter, by which a row's source shows."""
    for letter, count in sizes.items():
        lines = as_lines({"text": letter * (20 + i)} for i in range(count))
        saved(folder, f"{letter}/a.jsonl", lines)
    return [str(folder / letter) for letter in sizes]


def shares(rows, tokenizer=TOKENIZER):
    counts = collections.Counter()
    for tokens, has_loss in zip(rows.tokens, rows.has_loss, strict=True):
        letters = set(tokenizer.auto.decode(tokens[has_loss])) & set("XYZQ")
        counts[min(letters, default=None)] += has_loss[1:].sum()
    return {letter: count / counts.total() for letter, count in counts.items() if count}


def test_each_sources_share_of_the_tokens_is_its_weight_or_its_size(tmp_path):
    x, y, z = letters(tmp_path, X=30, Y=60, Z=40)
    chats = [
        [{"role": "user", "content": str(i)}, {"role": "assistant", "content": "Q" * 3}]
        for i in range(40)
    ]
    q = str(saved(tmp_path, "q.jsonl", as_lines({"messages": chat} for chat in chats)))
    files = FILES | {
        "chat_template.jinja": template()
        .replace("<|im_start|>", "")
        .replace("<|im_end|>", ".")
        .encode()
    }
    weights = {f"{x}/": 4, y: 1, z: 3, q: 2}
    mix, shared = opened(tmp_path, files=files, data=(x, y), own_data=(z, q), weights=weights)
    expected = {"X": 0.4, "Y": 0.1, "Z": 0.3, "Q": 0.2}
    assert shares(drawn(mix, 100)[0]) == pytest.approx(expected, rel=0.02)

    joiner, _ = opened(tmp_path, shared, data=(y, x), own_data=(z,), weights={"shared": 1, z: 1})
    assert shares(drawn(joiner, 60)[0]) == pytest.approx({"X": 0.4, "Y": 0.1, "Z": 0.5}, rel=0.02)
    by_size, _ = opened(tmp_path, data=(x, y), own_data=(z,))
    sizes = np.array([source.corpus.index.tokens_with_a_loss for source in by_size.sources])
    expected = dict(zip("XYZ", sizes / sizes.sum(), strict=True))
    assert shares(drawn(by_size, 60)[0]) == pytest.approx(expected, rel=0.02)


def test_an_epoch_has_each_row_once_and_a_resume_goes_on_exactly(tmp_path):
    paths = [str(saved(tmp_path, f"{name}.jsonl", texts(name))) for name in ("shared", "own")]
    mix, _ = opened(tmp_path, data=paths[:1], own_data=paths[1:])
    whole = drawn(mix, 30)[0].tokens
    start, position, shared_rows = drawn(mix, 7)
    end = drawn(mix, 23, position, shared_rows)[0]
    assert np.array_equal(np.concatenate([start.tokens, end.tokens]), whole)
    for source in mix.sources:
        count = source.corpus.rows
        first, second = (
            [source.row(i + n).tokens.tolist() for i in range(count)] for n in (0, count)
        )
        rows = [source.corpus.row(i).tokens.tolist() for i in range(count)]
        assert first != second and sorted(first) == sorted(second) == sorted(rows)


def test_all_versions_of_the_libraries_deal_the_same_rows():
    corpus = collections.namedtuple("Corpus", "rows row")(1000, lambda number: number)
    assert [mixture.Source("", corpus, 1).row(i) for i in (0, 1, 1000)] == [733, 7, 833]
    assert [mixture.pick(i, [1, 0, 2]) for i in range(4)] == [(2, 0), (2, 1), (0, 0), (2, 2)]


def test_mistakes_in_the_sources_are_named(tmp_path):
    x, y, z = letters(tmp_path, X=30, Y=30, Z=30)
    _, shared = opened(tmp_path, data=(x, y))
    for founded, flags, message in [
        (None, {}, "has no data.*--data or --own-data"),
        (None, {"data": (x, y), "weights": {x: 1}}, "--weights lacks .*Y"),
        (None, {"data": (x,), "weights": {"x": 1}}, "--weights names 'x'"),
        (None, {"data": (x,), "weights": {x: 0}}, "leaves no data"),
        (None, {"data": (str(saved(tmp_path, "a.txt", b"short")),)}, "too few for a row of 32"),
        (shared, {}, "lies in its founder's own files. Give a copy as --data"),
        (shared, {"data": (z,)}, "Z is not among the data that the run shares.*--own-data"),
        (shared, {"data": (x, y), "weights": {x: 1, y: 9}}, "another part of the shared data"),
    ]:
        with pytest.raises(ValueError, match=message):
            opened(tmp_path, founded, **flags)
    assert [source.label for source in opened(tmp_path, shared, own_data=(z,))[0].sources] == [z]


@pytest.fixture
def trillion():
    with made_up_corpus.serving(2**40, TOKENIZER.vocabulary_digest) as found:
        yield found


def test_of_a_trillion_tokens_a_site_reads_only_its_rows_and_those_ahead_of_need(
    trillion, tmp_path
):
    server, address = trillion
    _, shared = opened(tmp_path, data=(address,))
    mix, _ = opened(tmp_path, shared)
    assert mix.shared[0].corpus.tokens == 2**40 and server.moved["down"] < 2 * 1.6e6
    server.moved.clear()
    asked = collections.Counter()
    # No read is answered until as many as hide 100 ms at 640 rows a second are on their way.
    together = threading.Barrier(64, timeout=60)

    def fault(method, key, user):
        asked[key] += 1
        if asked.total() <= together.parties:
            together.wait()

    server.fault = fault
    rows, _, _ = drawn(mix, 40)
    assert (np.diff(rows.tokens) % 200 == 1).all() and len(asked) > 300 and not together.broken
    assert server.moved["down"] <= 2 * (2 * 33 * len(rows.tokens))
    assert not (tmp_path / "cache").exists()


def test_a_bucket_that_is_away_is_waited_for_and_one_that_refuses_is_named(trillion, tmp_path):
    server, address = trillion
    corpus = opened(tmp_path, data=(address,))[0].shared[0].corpus
    failures = iter([(503, "SlowDown")] * 7)
    server.fault = lambda *request: next(failures, None)
    assert corpus.row(5).tokens.all()
    server.fault = lambda *request: (403, "AccessDenied")
    with pytest.raises(ValueError, match="tokens-00000.*: AccessDenied.*give the right to read it"):
        corpus.row(5)


def test_a_wait_for_the_data_names_the_buckets_own_code(trillion, tmp_path, caplog):
    server, address = trillion
    corpus = opened(tmp_path, data=(address,))[0].shared[0].corpus
    server.fault = lambda *request: None if caplog.messages else (400, "ExpiredToken")
    assert corpus.row(5).tokens.all()
    assert caplog.messages[0].endswith("400 Bad Request: ExpiredToken")
