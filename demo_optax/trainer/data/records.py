"""Reading the documents of a file a part at a time, so that no file is whole in memory."""

import contextlib
import csv
import io
import itertools
import json
import lzma
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TextIO

import ijson
import pyarrow
import pyarrow.ipc
import pyarrow.parquet

_PLAIN_TEXT = (".txt", ".md")
_JSON = (".jsonl", ".jsonlines", ".ndjson", ".json")
_DELIMITERS = {".csv": ",", ".tsv": "\t"}
ENDINGS = (*_PLAIN_TEXT, *_JSON, *_DELIMITERS, ".parquet", ".arrow")
_CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".zstd": "zstd", ".xz": "xz"}
_CHARACTERS_AT_ONCE = 2**16
_BYTES_AT_ONCE = 2**22
_LONGEST_FIELD = 2**31 - 1
# Bytes that are not UTF-8 are read as surrogates, and UTF-16 is full of NULs.
_NOT_UTF8 = re.compile("[\ud800-\udfff\0]")


class Text(NamedTuple):
    """One document, whose parts are read as they are needed."""

    parts: Iterable[str]


class Chat(NamedTuple):
    """A conversation. `place` is where it stands, for messages."""

    messages: list[dict[str, Any]]
    tools: list[Any] | None
    place: str


def _ending(path: Path) -> str:
    return (path.with_suffix("") if path.suffix.lower() in _CODECS else path).suffix.lower()


def has_a_known_ending(path: Path) -> bool:
    return _ending(path) in ENDINGS


def is_plain_text(path: Path) -> bool:
    return _ending(path) in _PLAIN_TEXT or not has_a_known_ending(path)


def _open_bytes(path: Path) -> BinaryIO:
    codec = _CODECS.get(path.suffix.lower())
    if codec == "xz":
        return lzma.open(path)  # type: ignore[return-value]
    return pyarrow.input_stream(path.absolute(), compression=codec)


def open_text(path: Path) -> TextIO:
    return io.TextIOWrapper(_open_bytes(path), "utf-8-sig", "surrogateescape")


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, lzma.LZMAError, pyarrow.ArrowException) as error:
        raise ValueError(f"{path} cannot be read ({error}). Copy it again.") from None


def _checked(texts: Iterable[str], path: Path) -> Iterator[str]:
    """Consecutive parts of a file, which must be UTF-8."""
    line = 1
    for text in texts:
        if (not text.isascii() or "\0" in text) and (wrong := _NOT_UTF8.search(text)):
            line += text.count("\n", 0, wrong.start())
            cause = "has a NUL, as UTF-16 does" if wrong[0] == "\0" else "is not UTF-8"
            raise ValueError(f"{path}, line {line:,}, {cause}. Save it as plain UTF-8 text.")
        line += text.count("\n")
        yield text


def _plain_text(path: Path) -> Iterator[str]:
    with _reading(path), open_text(path) as file:
        yield from _checked(iter(lambda: file.read(_CHARACTERS_AT_ONCE), ""), path)


def _json_lines(path: Path) -> Iterator[tuple[str, Any]]:
    with open_text(path) as file:
        for number, line in enumerate(_checked(file, path), 1):
            try:
                if not line.isspace():
                    yield f"line {number:,}", json.loads(line)
            except json.JSONDecodeError as error:
                raise ValueError(
                    f"{path}, line {number:,}, is not JSON ({error.msg}). The file must hold one "
                    "object on each line, or one array of objects."
                ) from None


def _json(path: Path) -> Iterator[tuple[str, Any]]:
    parts = _plain_text(path)
    first = next(parts, "")
    if not re.match(r"\s*\[\s*[\]{\"]", first):
        yield from _json_lines(path)
        return
    number = 0
    try:
        encoded = ijson.from_iter(part.encode() for part in itertools.chain([first], parts))
        for number, record in enumerate(ijson.items(encoded, "item", use_float=True), 1):
            yield f"item {number:,}", record
    except (ijson.JSONError, UnicodeError) as error:
        cause = str(error).splitlines()[0]
        raise ValueError(f"{path} is not JSON after item {number:,} ({cause}). Mend it.") from None


def _delimited(path: Path) -> Iterator[tuple[str, Any]]:
    csv.field_size_limit(_LONGEST_FIELD)
    delimiter = _DELIMITERS[_ending(path)]
    with open_text(path) as file:
        reader = csv.DictReader(_checked(file, path), delimiter=delimiter, strict=True)
        try:
            for record in reader:
                if None in record:
                    raise csv.Error("it has more fields than the first line")
                yield f"line {reader.line_num:,}", record
        except csv.Error as error:
            raise ValueError(
                f"{path}, line {reader.reader.line_num:,}, cannot be read: {error}. The first line "
                f"must name the columns, with {delimiter!r} between them, and a text that holds "
                "one must be quoted."
            ) from None


def _table(path: Path) -> Iterator[tuple[str, Any]]:
    with pyarrow.OSFile(str(path)) as file:
        is_a_feather_file = file.read(6) == b"ARROW1"
        file.seek(0)
        if _ending(path) == ".parquet":
            table = pyarrow.parquet.ParquetFile(file, buffer_size=_BYTES_AT_ONCE, pre_buffer=False)
            groups = map(table.metadata.row_group, range(table.num_row_groups))
            widest = max((x.total_byte_size / max(1, x.num_rows) for x in groups), default=1)
            batches = table.iter_batches(max(1, min(1024, int(_BYTES_AT_ONCE / max(1, widest)))))
        elif is_a_feather_file:
            whole = pyarrow.ipc.open_file(file)
            batches = map(whole.get_batch, range(whole.num_record_batches))
        else:
            batches = pyarrow.ipc.open_stream(file)
        rows = (row for batch in batches for row in batch.to_pylist())
        for number, row in enumerate(rows, 1):
            yield f"row {number:,}", row


def _texts_by_column(record: dict[str, Any], prefix: str = "") -> Iterator[tuple[int, str]]:
    """The length of each field that could be the document, with its name. An id has no space."""
    for key, value in record.items():
        if isinstance(value, dict):
            yield from _texts_by_column(value, f"{prefix}{key}.")
        elif (isinstance(value, str) and " " in value.strip()) or _is_chat(value):
            yield len(str(value)), f"{prefix}{key}"


def _is_chat(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(message, dict) for message in value)


def _field(record: dict[str, Any], column: str, place: str) -> Any:
    value: Any = record
    for key in [column] if column in record else column.split("."):
        if value is not None and (not isinstance(value, dict) or key not in value):
            _, longest = max(_texts_by_column(record), default=(0, None))
            advice = f"If its text is in {longest!r}, give that as --column" if longest else ""
            raise ValueError(
                f"{place}, has no field {column!r}, only {list(record)!s:.200}. "
                f"{advice or 'Name the one with the text as --column'}."
            )
        value = value and value[key]
    return value


def _document(record: Any, column: str | None, place: str) -> Text | Chat | None:
    if isinstance(record, str):
        record = {column or "text": record}
    if not isinstance(record, dict):
        raise ValueError(f"{place}, is {record!r:.40}, and must be an object with a text field.")
    is_chat = record.get("messages") is not None or ("messages" in record and "text" not in record)
    column = column or ("messages" if is_chat else "text")
    value = _field(record, column, place)
    if value is None or value in ("", []):
        return None
    if isinstance(value, str) and column != "messages":
        # JSON can spell half of a surrogate pair, and text from the web often does.
        return Text([value if value.isascii() else value.encode(errors="replace").decode()])
    if _is_chat(value) and all("role" in message for message in value):
        return Chat(value, record.get("tools") or None, place)
    raise ValueError(
        f"{place}, has {value!r:.60} in {column!r}. That must be text, or a chat: a list of "
        'objects with a "role" and a "content". Convert it, or give another --column.'
    )


def read(path: Path, column: str | None) -> Iterator[Text | Chat | None]:
    """None stands for a record that is empty."""
    if is_plain_text(path):
        yield Text(_plain_text(path))
        return
    ending = _ending(path)
    read_records = _json if ending in _JSON else _delimited if ending in _DELIMITERS else _table
    with _reading(path):
        for place, record in read_records(path):
            yield _document(record, column, f"{path}, {place}")
