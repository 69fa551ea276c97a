"""The stored form of a corpus, and reading its rows by range.

A corpus is `index.json`, the `tokens-*.npy` that it lists, and one `held-out-*.npy`. A shard of
text is a vector in which the end token follows each document. A shard with chats has a second
column, with the flags below. Each file's name ends in the start of its SHA-256.
"""

import hashlib
import logging
import re
import threading
from typing import Annotated, Literal

import msgspec
import numpy as np
import obstore.exceptions
from msgspec import Meta
from obstore.store import ObjectStore

from demo_optax.trainer.model.network import Rows

INDEX = "index.json"
FORMAT = 1
HEADER_BYTES = 128
BEGINS_A_DOCUMENT = 1
HAS_NO_LOSS = 2
FAILURES = (obstore.exceptions.BaseError, OSError)
_LASTING = (
    FileNotFoundError,
    PermissionError,
    obstore.exceptions.PermissionDeniedError,
    obstore.exceptions.UnauthenticatedError,
)
_LONGEST_INDEX = 2**27
_LONGEST_PAUSE = 30.0

log = logging.getLogger("demo_optax.trainer")
Count = Annotated[int, Meta(ge=0, le=2**48)]


class Shard(msgspec.Struct, frozen=True, omit_defaults=True):
    sha256: Annotated[str, Meta(pattern="^[0-9a-f]{64}$")]
    tokens: Count
    has_flags: bool = False

    def name(self, number: int | None) -> str:
        """None is the held-out shard's number."""
        kind = "held-out" if number is None else f"tokens-{number:05}"
        return f"{kind}-{self.sha256[:12]}.npy"


class Index(msgspec.Struct, frozen=True):
    """What a corpus holds. It has no file's name, and no text.

    Attributes:
        vocabulary: A digest of the tokenizer's.
        tokens_with_a_loss: Of the training shards.
        chat_context: If it has chats, the length of the rows that they are packed into.
        is_split_by_document: If not, the end of the last document is held out.
    """

    demo_optax_tokens: int
    vocabulary: str
    dtype: Literal["uint8", "uint16", "uint32"]
    end_token: Count
    tokens_with_a_loss: Count
    chat_context: Annotated[int, Meta(ge=1)] | None
    is_split_by_document: bool
    held_out: Shard
    shards: list[Shard]

    def file_bytes(self, shard: Shard) -> int:
        return HEADER_BYTES + shard.tokens * np.dtype(self.dtype).itemsize * (1 + shard.has_flags)


def cause(error: Exception) -> str:
    """One line, with a bucket's own code and without its answer, which may quote a token."""
    summary = str(error).strip().splitlines()[0].partition(": <")[0]
    code = re.search(r"<Code>(\w+)", str(error))
    return f"{summary}: {code[1]}" if code else summary


def read_index(store: ObjectStore, address: str) -> tuple[Index, str] | None:
    """The index and its digest, or None if there is none of ours."""
    try:
        found = store.get(INDEX)
        data = bytes(found.bytes()) if found.meta["size"] <= _LONGEST_INDEX else b""
    except FileNotFoundError:
        return None
    except FAILURES as error:
        raise ValueError(
            f"{address} cannot be read ({cause(error)}). Check the address, and set the "
            "credentials as for a store. For a public bucket on S3, set AWS_SKIP_SIGNATURE=true."
        ) from None
    if b"demo_optax_tokens" not in data[:100]:
        return None
    try:
        index = msgspec.json.decode(data, type=Index)
    except msgspec.DecodeError as error:
        raise ValueError(f"{address}/{INDEX} is damaged ({error}). Copy it again.") from None
    if index.demo_optax_tokens > FORMAT:
        raise ValueError(f"{address} was prepared by a later demo-optax. Upgrade this one.")
    return index, hashlib.sha256(data).hexdigest()


class Corpus:
    """Rows of `context + 1` tokens, each of which begins with the last token of the row before.

    Attributes:
        digest: That of the index, and so of all tokens.
        rows: How many there are to train on.
    """

    def __init__(
        self, store: ObjectStore, address: str, index: Index, digest: str, context: int
    ) -> None:
        self.address = address
        self.index = index
        self.digest = digest
        self._store = store
        self._context = context
        self._ends = np.cumsum([max(0, shard.tokens - 1) // context for shard in index.shards])
        self.rows = int(self._ends[-1]) if index.shards else 0
        self._is_closed = threading.Event()
        self._is_away = False

    @property
    def tokens(self) -> int:
        return sum(shard.tokens for shard in self.index.shards)

    def row(self, number: int) -> Rows[np.ndarray]:
        shard = int(np.searchsorted(self._ends, number, side="right"))
        before = int(self._ends[shard - 1]) if shard else 0
        return self._read(self.index.shards[shard], shard, number - before)

    def held_out_places(self, most: int) -> list[int]:
        """The numbers of that many held-out rows at most, spread evenly over all."""
        count = -(-(self.index.held_out.tokens - 1) // self._context)
        return sorted({i * count // most for i in range(most if count > 0 else 0)})

    def held_out_row(self, number: int) -> Rows[np.ndarray]:
        return self._read(self.index.held_out, None, number)

    def close(self) -> None:
        """Ends the reads that wait for a bucket."""
        self._is_closed.set()

    def _read(self, shard: Shard, number: int | None, row: int) -> Rows[np.ndarray]:
        columns = 1 + shard.has_flags
        size = np.dtype(self.index.dtype).itemsize * columns
        start = row * self._context
        end = min(start + self._context + 1, shard.tokens)
        span = (HEADER_BYTES + start * size, HEADER_BYTES + end * size)
        data = self._get(shard.name(number), span, self.index.file_bytes(shard))
        values = np.frombuffer(data, np.dtype(self.index.dtype).newbyteorder("<"))
        tokens = values[::columns].astype(np.int32)
        if shard.has_flags:
            begins = (values[1::2] & BEGINS_A_DOCUMENT) > 0
            has_loss = (values[1::2] & HAS_NO_LOSS) == 0
        else:
            begins = np.concatenate([[False], tokens[:-1] == self.index.end_token])
            has_loss = ~begins
        lacking = (0, self._context + 1 - len(tokens))
        documents = np.cumsum(np.pad(begins, lacking), dtype=np.int32)
        return Rows(np.pad(tokens, lacking), documents, np.pad(has_loss, lacking))

    def _get(self, name: str, span: tuple[int, int], file_bytes: int) -> bytes:
        """It waits for as long as a bucket is away."""
        pause = 0.1
        while True:
            try:
                data = self._try_to_get(name, span, file_bytes)
            except _LASTING as error:
                raise ValueError(
                    f"{self.address}/{name} cannot be read ({cause(error)}). Put it back, or "
                    "give the right to read it."
                ) from None
            except FAILURES as error:
                if pause > 1 and not self._is_away:
                    self._is_away = True
                    log.warning("Waiting for the data, which is away: %s", cause(error))
                if self._is_closed.wait(pause):
                    raise
                pause = min(2 * pause, _LONGEST_PAUSE)
            else:
                self._is_away = False
                return data

    def _try_to_get(self, name: str, span: tuple[int, int], file_bytes: int) -> bytes:
        try:
            found = self._store.get(name, options={"range": span})
            size = found.meta["size"]
        except obstore.exceptions.GenericError as error:
            # A range beyond a file's end fails as a link does.
            try:
                size = self._store.head(name)["size"]
            except obstore.exceptions.GenericError:
                raise error from None  # The answer to a HEAD lacks the bucket's own code.
            if size == file_bytes:
                raise
        if size != file_bytes:
            raise ValueError(
                f"{self.address}/{name} has {size:,} bytes, and {file_bytes:,} by its index. Copy "
                "it again."
            )
        return bytes(found.bytes())
