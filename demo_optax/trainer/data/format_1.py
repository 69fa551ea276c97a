"""The rows of a run whose record has format 1, which ends on the data that it began with.

There a document's white space at the end is dropped, its accents are composed, a token attends to
its whole row, and random rows are held out.
"""

import hashlib
import itertools
import json
import os
import unicodedata
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import grain
import numpy as np

from demo_optax.trainer.data import records
from demo_optax.trainer.data.tokenizer import Tokenizer
from demo_optax.trainer.model.network import Rows

_WITH_RECORDS = (".parquet", ".jsonl", ".json", ".ndjson")
_COMPRESSED = (".gz", ".bz2", ".xz", ".zst")
_CHARACTERS_A_PIECE = 2**16
_PIECES_AT_ONCE = 16


def _composed(text: str) -> str:
    return unicodedata.normalize("NFC", text)


def _ending(path: Path) -> str:
    return (path.with_suffix("") if path.suffix in _COMPRESSED else path).suffix.lower()


def _files(paths: Sequence[Path]) -> Iterator[Path]:
    for path in paths:
        if not path.exists():
            raise ValueError(f"{path} does not exist. Give files or folders of data.")
        names = (x.relative_to(path) for x in path.rglob("*") if x.is_file())
        below = {
            _composed(name.as_posix()): path / name
            for name in names
            if _ending(name) in (".txt", *_WITH_RECORDS)
            and not any(part.startswith((".", "__")) for part in name.parts)
        }
        yield from (below[name] for name in sorted(below)) if path.is_dir() else [path]


def _pieces(path: Path, column: str) -> Iterator[tuple[str, bool]]:
    """Each with whether it ends a document."""
    if _ending(path) in _WITH_RECORDS:
        for document in records.read(path, column):
            if isinstance(document, records.Text):
                yield _composed("".join(document.parts).rstrip()), True
        return
    blank = ""
    with records.open_text(path) as file:
        while text := file.read(_CHARACTERS_A_PIECE) + file.readline(_CHARACTERS_A_PIECE):
            if words := text.rstrip():
                yield _composed(blank + words), False
                blank = ""
            blank += text[len(words) :]
    yield "", True


def _tokens(pieces: Iterator[tuple[str, bool]], tokenizer: Tokenizer) -> Iterator[list[int]]:
    ends = json.loads(tokenizer.files["config.json"]).get("eos_token_id")
    after = sorted(ends if isinstance(ends, list) else {ends} - {None})[:1]
    stored = tokenizer.as_stored
    stored.no_padding()
    stored.no_truncation()
    before = [token for token in stored.encode("").ids if token not in after]
    has_begun = False
    while batch := list(itertools.islice(pieces, _PIECES_AT_ONCE)):
        encoded = stored.encode_batch_fast([text for text, _ in batch], add_special_tokens=False)
        for (_, is_last), own in zip(batch, encoded, strict=True):
            if own.ids:
                yield own.ids if has_begun else before + own.ids
                has_begun = True
            if is_last and has_begun:
                yield after
                has_begun = False


class Corpus:
    """It serves rows as a `shards.Corpus` does. Its `digest` is what the run has recorded."""

    def __init__(
        self,
        paths: Sequence[str],
        tokenizer: Tokenizer,
        column: str,
        context: int,
        held_out: int,
        cache: Path,
    ) -> None:
        files = list(_files(list(map(Path, paths))))
        stamps = [(str(x.resolve()), x.stat().st_size, x.stat().st_mtime_ns) for x in files]
        key = hashlib.sha256(ascii((stamps, tokenizer.files, column)).encode())
        path = cache / f"{key.hexdigest()[:32]}.int32"
        if not path.exists():
            cache.mkdir(parents=True, exist_ok=True)
            pieces = (piece for path in files for piece in _pieces(path, column))
            with (partial := path.with_suffix(f".{os.getpid()}")).open("wb") as file:
                for tokens in _tokens(pieces, tokenizer):
                    file.write(np.array(tokens, "<i4").data)
            partial.replace(path)
        count = path.stat().st_size // (4 * (context + 1))
        if count <= held_out:
            raise ValueError(f"--data fills only {count} rows in {path}. Give the founder's text.")
        self._table = np.memmap(path, "<i4", "r", shape=(count, context + 1))
        self._mixed = grain.MapDataset.range(count).shuffle(seed=0)
        self._held_out = held_out
        self.digest = f"{count:,} rows with checksum {zlib.crc32(self._table.data):08x}"
        self.rows = count - held_out

    def row(self, number: int) -> Rows[np.ndarray]:
        return self.held_out_row(self._held_out + number)

    def held_out_places(self, most: int) -> list[int]:
        return list(range(most))

    def held_out_row(self, number: int) -> Rows[np.ndarray]:
        tokens = np.array(self._table[self._mixed[number]], np.int32)
        return Rows(tokens, np.zeros_like(tokens), np.ones(len(tokens), bool))

    def close(self) -> None:
        """No read of it ever waits."""
