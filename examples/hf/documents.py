"""Reading text, JSON Lines and Parquet a piece at a time, so that no file is whole in memory."""

import io
import json
import lzma
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import pyarrow
import pyarrow.parquet

_JSON_LINES, _COMPRESSED = (".jsonl", ".json", ".ndjson"), (".gz", ".bz2", ".xz", ".zst")
# In a folder, any other file is passed over.
_IN_FOLDERS = (".txt", ".parquet", *_JSON_LINES)
_PIECE = 2**16
# Bytes that are not UTF-8 are read as surrogates, and UTF-16 is full of NULs.
_NOT_UTF8 = re.compile("[\ud800-\udfff\0]")


class Piece(NamedTuple):
    text: str
    ends_document: bool


def _composed(text: str) -> str:
    """A Mac may save an accent apart from its letter."""
    return unicodedata.normalize("NFC", text)


def _kind(path: Path) -> str:
    return (path.with_suffix("") if path.suffix in _COMPRESSED else path).suffix.lower()


def files(paths: Sequence[Path]) -> list[Path]:
    """A folder's files come in the order of their names, which is the same on any system."""
    found = []
    for path in paths:
        if not path.exists():
            raise ValueError(f"--data {path} does not exist. Give files or folders.")
        if not path.is_dir():
            found.append(path)
            continue
        below = {
            _composed(name.as_posix()): path / name
            for name in (x.relative_to(path) for x in path.rglob("*") if x.is_file())
            if _kind(name) in _IN_FOLDERS and not any(x.startswith((".", "__")) for x in name.parts)
        }
        if not below:
            raise ValueError(
                f"--data {path} has no file that ends in {', '.join(_IN_FOLDERS)}. Text files with "
                "other names can be given one by one."
            )
        found += [below[name] for name in sorted(below)]
    return found


def _check_utf8(text: str, path: Path, first_line: int) -> None:
    if wrong := _NOT_UTF8.search(text):
        line = first_line + text.count("\n", 0, wrong.start())
        cause = "has a NUL, as UTF-16 does" if wrong[0] == "\0" else "is not UTF-8"
        raise ValueError(f"--data {path}, line {line:,}, {cause}. Save it as plain UTF-8 text.")


def _field(record: Any, column: str, place: str) -> Piece:
    record = record if isinstance(record, dict) else {}
    if not isinstance(text := record.get(column), str):
        others = [key for key, value in record.items() if isinstance(value, str)]
        advice = f"Name one of {others} with --column" if others else "Remove it"
        raise ValueError(f"--data {place}, has no text in a field {column!r}. {advice}.")
    # JSON can spell half of a surrogate pair, and text from the web often does.
    return Piece(_composed(text.encode(errors="replace").decode().rstrip()), True)


def _parquet(path: Path, column: str) -> Iterator[Piece]:
    with path.open("rb") as raw:
        file = pyarrow.parquet.ParquetFile(raw)
        batches = file.iter_batches(256, columns=[column] if column in file.schema.names else None)
        for number, record in enumerate((x for batch in batches for x in batch.to_pylist()), 1):
            yield _field(record, column, f"{path}, row {number:,}")


def _json_lines(file: TextIO, path: Path, column: str) -> Iterator[Piece]:
    for number, line in enumerate(file, 1):
        _check_utf8(line, path, number)
        try:
            if line.strip():
                yield _field(json.loads(line), column, f"{path}, line {number:,}")
        except json.JSONDecodeError as error:
            raise ValueError(
                f"--data {path}, line {number:,}, is not JSON ({error.msg}). Each line must be one "
                "whole object: mend or remove it."
            ) from None


def _text(file: TextIO, path: Path) -> Iterator[Piece]:
    """The file is one document. It is cut at the ends of lines where it can be."""
    line, blank = 1, ""
    while text := file.read(_PIECE) + file.readline(_PIECE):
        _check_utf8(text, path, line)
        line += text.count("\n")
        # White space waits for the text after it, since editors differ in how they end a file.
        if words := text.rstrip():
            yield Piece(_composed(blank + words), False)
            blank = ""
        blank += text[len(words) :]
    yield Piece("", True)


def read(path: Path, column: str) -> Iterator[Piece]:
    try:
        if _kind(path) == ".parquet":
            yield from _parquet(path, column)
            return
        raw = lzma.open(path) if path.suffix == ".xz" else pyarrow.input_stream(path.absolute())  # noqa: SIM115
        with io.TextIOWrapper(raw, "utf-8-sig", "surrogateescape") as file:
            is_json = _kind(path) in _JSON_LINES
            yield from _json_lines(file, path, column) if is_json else _text(file, path)
    except (OSError, EOFError, lzma.LZMAError, pyarrow.ArrowException) as error:
        raise ValueError(f"--data {path} cannot be read ({error}). Copy it again.") from None
