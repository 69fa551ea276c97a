"""The same text gives the same rows however it was saved, and a bad line is named."""

import bz2
import gzip
import json
import lzma
import unicodedata

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from hf import config, data, documents, hub

from tests.pretrained.record_families import FOLDER

FILES = hub.small_files(str(FOLDER / "llama"))
TOKENIZER = data.tokenizer_for(config.read(FILES["config.json"]), FILES["tokenizer.json"])
TEXTS = [f"Zażółć {i} gęślą\njaźń {i * i}.\n" * 3 for i in range(12)]
LINES = "".join(json.dumps({"id": 1, "text": text}) + "\n" for text in TEXTS).encode()


def packed(path, column="text"):
    options = {"context": 15, "held_out": 4, "end_token": 0, "cache": path.parent / "cache"}
    return data.Data([path], TOKENIZER, column=column, **options)


def saved(folder, name, content):
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_bytes(content)
    return folder / name


def test_each_epoch_has_all_rows_but_the_held_out_ones_in_an_order_of_its_own(tmp_path):
    rows = packed(saved(tmp_path, "a.jsonl", LINES))
    tokens = [x for text in TEXTS for x in (*TOKENIZER.encode(text.rstrip()).ids, 0)]
    expected = np.reshape(tokens[: len(tokens) // 16 * 16], (-1, 16)).tolist()
    first, second = (rows.take(range(i * rows.rows, (i + 1) * rows.rows)).tolist() for i in (0, 7))
    assert first != second and sorted(first) == sorted(second)
    assert sorted(first + rows.held_out.tolist()) == sorted(expected)
    # Sites with other versions of the libraries must deal the same rows.
    assert [expected.index(row) for row in first[:3]] == [48, 7, 47]


def test_the_fingerprint_depends_on_the_text_alone(tmp_path):
    pyarrow.parquet.write_table(
        pyarrow.table({"text": TEXTS}), tmp_path / "a.parquet", row_group_size=5
    )
    for i, text in enumerate(TEXTS):
        as_saved = unicodedata.normalize("NFD", text[:-1] + "\n" * (i % 3)).replace("\n", "\r\n")
        saved(tmp_path, f"folder [1]/{i:02}.txt", as_saved.encode("utf-8-sig"))
    for litter in ("._00.txt", ".DS_Store", "README.md", "__MACOSX/a.txt"):
        saved(tmp_path / "folder [1]", litter, b"\xff")
    ways = {
        "a.jsonl": LINES,
        "b.JSONL": b"\xef\xbb\xbf" + LINES.replace(b"}\n", b"}\r\n\r\n").rstrip(),
        "a.jsonl.gz": gzip.compress(LINES[:99]) + gzip.compress(LINES[99:]),
        "a.json.bz2": bz2.compress(LINES),
        "a.jsonl.xz": lzma.compress(LINES),
        "a.jsonl.zst": pyarrow.compress(LINES, "zstd", asbytes=True),
    }
    paths = [
        tmp_path / "a.parquet",
        tmp_path / "folder [1]",
        *(saved(tmp_path, *x) for x in ways.items()),
    ]
    (fingerprint,) = {packed(path).fingerprint for path in paths}
    assert (
        packed(saved(tmp_path, "a.jsonl", LINES.replace(b" 1 ", b" 2 "))).fingerprint != fingerprint
    )


def test_it_is_read_once_and_in_pieces(tmp_path, monkeypatch):
    path = saved(tmp_path, "long.txt", b"word " * 60_000)
    pieces = [piece.text for piece in documents.read(path, "")]
    assert max(map(len, pieces)) < 2**18 and "".join(pieces) == path.read_text().rstrip()
    before = packed(path).fingerprint
    monkeypatch.setattr(documents, "read", None)
    assert packed(path).fingerprint == before


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("a.jsonl", LINES + b'{"text": "cut', "a.jsonl, line 13, is not JSON.*mend or remove"),
        (
            "a.json",
            json.dumps([{"text": "a"}], indent=1).encode(),
            "line 1, is not JSON.*whole object",
        ),
        (
            "a.jsonl",
            b'\n{"body": "a"}',
            r"line 2, has no text.*Name one of \['body'\] with --column",
        ),
        ("a.jsonl", LINES + b'{"text": null}', "line 13, has no text.*Remove it"),
        ("a.txt", b"a\n" * 70_000 + "ż".encode("cp1250"), "a.txt, line 70,001, is not UTF-8"),
        ("a.txt", "text".encode("utf-16"), "line 1, is not UTF-8"),
        ("a.jsonl.gz", gzip.compress(LINES)[:-30], "a.jsonl.gz cannot be read"),
        ("a.parquet", LINES, "a.parquet cannot be read"),
        ("a.txt", b"", "must fill more than the 4 held-out rows"),
        ("a.txt", b"0123456789" * 3, "must fill more than the 4 held-out rows"),
    ],
    ids=range(10),
)
def test_bad_data_is_named(name, content, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        packed(saved(tmp_path, name, content))
