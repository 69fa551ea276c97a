"""Documents into shards, with some of them held out. It can stop after any shard, and go on."""

import hashlib
import heapq
import io
import tempfile
from typing import NamedTuple

import msgspec
import numpy as np
from obstore.store import ObjectStore

from demo_optax.trainer.data import shards
from demo_optax.trainer.data.shards import BEGINS_A_DOCUMENT, HAS_NO_LOSS, HEADER_BYTES, Shard

SHARD_TOKENS = 2**26
MOST_HELD_OUT_TOKENS = 2**20
_HELD_OUT_SHARE = 0.05
# A document with more of all tokens than this is not held out whole.
_LARGEST_HELD_OUT_SHARE = 0.25


class Document(NamedTuple):
    """Tokens, and for a chat whether each has a loss."""

    tokens: np.ndarray
    has_loss: np.ndarray | None = None


class ShardFile:
    """A shard that grows in a temporary file.

    Attributes:
        chat_context: If it has flags, the length of the rows whose ends a chat should not span.
    """

    def __init__(self, dtype: np.dtype, end_token: int, chat_context: int | None) -> None:
        self.chat_context = chat_context
        self.tokens = 0
        self.tokens_with_a_loss = 0
        self._dtype = dtype.newbyteorder("<")
        self._end_token = end_token
        self._file = tempfile.TemporaryFile(prefix="demo_optax-")  # noqa: SIM115
        self._file.seek(HEADER_BYTES)

    def add(self, document: Document, begins: bool = True) -> None:
        tokens, has_loss = document
        if self.chat_context is None:
            self._write(tokens, len(tokens) - begins)
            return
        flags = np.zeros(len(tokens), self._dtype)
        if has_loss is not None:
            flags[~has_loss] = HAS_NO_LOSS
            # An answer should see its question, so a chat that would be cut begins a row.
            if len(tokens) > (room := -self.tokens % self.chat_context):
                self._pad(room)
        if begins:
            flags[0] = BEGINS_A_DOCUMENT | HAS_NO_LOSS
        self._write(np.stack([tokens, flags], axis=1), int(np.sum(flags < HAS_NO_LOSS)))

    def _pad(self, count: int) -> None:
        self._write(np.tile([self._end_token, BEGINS_A_DOCUMENT | HAS_NO_LOSS], (count, 1)), 0)

    def _write(self, values: np.ndarray, with_a_loss: int) -> None:
        self._file.write(np.ascontiguousarray(values, self._dtype).data)
        self.tokens += len(values)
        self.tokens_with_a_loss += with_a_loss

    def cut_off(self, count: int) -> Document:
        """Takes the last tokens out."""
        columns = 1 if self.chat_context is None else 2
        self.tokens -= count
        end = self._file.seek(HEADER_BYTES + self.tokens * columns * self._dtype.itemsize)
        values = np.frombuffer(self._file.read(), self._dtype).reshape(count, columns)
        self._file.truncate(self._file.seek(end))
        has_loss = None if columns == 1 else values[:, 1] < HAS_NO_LOSS
        self.tokens_with_a_loss -= count if has_loss is None else int(has_loss.sum())
        return Document(values[:, 0], has_loss)

    def upload(self, store: ObjectStore, number: int | None) -> Shard:
        if self.chat_context is not None:
            self._pad(-self.tokens % self.chat_context + 1)  # So that its last row is whole.
        shape = (self.tokens,) if self.chat_context is None else (self.tokens, 2)
        header = {"descr": self._dtype.str, "fortran_order": False, "shape": shape}
        with self._file as file:
            file.seek(0)
            np.lib.format.write_array_header_1_0(file, header)
            assert file.tell() == HEADER_BYTES
            file.seek(0)
            sha256 = hashlib.file_digest(file, "sha256").hexdigest()
            shard = Shard(sha256, self.tokens, has_flags=self.chat_context is not None)
            file.seek(0)
            store.put(shard.name(number), file, max_concurrency=4)
        return shard


class HeldOut:
    """The documents with the lowest hashes, a fair sample that takes all copies of each."""

    def __init__(self) -> None:
        self.tokens = 0
        self._documents: dict[int, Document] = {}
        self._copies: dict[int, int] = {}
        self._highest_first: list[int] = []
        self._lowest_released = 2**63

    def __len__(self) -> int:
        return len(self._documents)

    def documents(self) -> list[Document]:
        return [self._documents[key] for key in sorted(self._documents)]

    def offer(self, document: Document) -> list[Document]:
        """Returns the documents that are now known not to be held out."""
        key = _key(document)
        if key >= self._lowest_released:
            return [document]
        self._keep(key, document, copies=1)
        released = []
        while self.tokens > MOST_HELD_OUT_TOKENS:
            released += self.release()
        return released

    def _keep(self, key: int, document: Document, copies: int) -> None:
        if key not in self._documents:
            self._documents[key] = document
            self.tokens += len(document.tokens)
            heapq.heappush(self._highest_first, -key)
        self._copies[key] = self._copies.get(key, 0) + copies

    def release(self) -> list[Document]:
        key = self._lowest_released = -heapq.heappop(self._highest_first)
        document = self._documents.pop(key)
        self.tokens -= len(document.tokens)
        return [document] * self._copies.pop(key)

    def as_arrays(self) -> dict[str, np.ndarray]:
        documents = self._documents.values()
        facts = [
            (self._copies[key], len(x.tokens), x.has_loss is not None)
            for key, x in self._documents.items()
        ]
        has_loss = [
            np.ones(len(x.tokens), bool) if x.has_loss is None else x.has_loss for x in documents
        ]
        return {
            "lowest_released": np.array(self._lowest_released, np.uint64),
            "facts": np.array(facts, np.int64).reshape(-1, 3),
            "tokens": np.concatenate([np.zeros(0, np.uint8), *(x.tokens for x in documents)]),
            "has_loss": np.concatenate([np.zeros(0, bool), *has_loss]),
        }

    def restore(self, arrays: dict[str, np.ndarray]) -> None:
        self._lowest_released = int(arrays["lowest_released"])
        start = 0
        for copies, length, is_chat in arrays["facts"].tolist():
            span = slice(start, start + length)
            document = Document(
                arrays["tokens"][span], arrays["has_loss"][span] if is_chat else None
            )
            self._keep(_key(document), document, copies)
            start += length


def _key(document: Document) -> int:
    return int.from_bytes(hashlib.blake2b(document.tokens.data, digest_size=8).digest()) >> 1


class Progress(msgspec.Struct):
    """What has been uploaded, and from how much of the input.

    Attributes:
        inputs: A digest of all that the result depends on.
        file: The position of the file that is being read, of which `pieces` are done.
    """

    inputs: str
    file: int = 0
    pieces: int = 0
    shards: list[Shard] = []
    tokens_with_a_loss: int = 0
    has_chats: bool = False


class CorpusWriter:
    """It takes each document in pieces, and holds one only while it may yet be held out."""

    def __init__(
        self, store: ObjectStore, inputs: str, dtype: np.dtype, end_token: int, context: int
    ) -> None:
        self.progress = Progress(inputs)
        self._store = store
        self._dtype = dtype
        self._end_token = end_token
        self._context = context
        self._held_out = HeldOut()
        self._waiting: list[np.ndarray] = []
        self._shard = self._new_shard()

    def _new_shard(self) -> ShardFile:
        context = self._context if self.progress.has_chats else None
        return ShardFile(self._dtype, self._end_token, context)

    @property
    def tokens(self) -> int:
        uploaded = sum(shard.tokens for shard in self.progress.shards)
        return uploaded + self._shard.tokens + self._held_out.tokens

    def add_text(self, tokens: np.ndarray, is_first: bool, is_last: bool) -> None:
        if not is_first and not self._waiting:  # It is too long to be held out.
            self._shard.add(Document(tokens), begins=False)
            return
        self._waiting.append(tokens)
        is_long = sum(map(len, self._waiting)) > MOST_HELD_OUT_TOKENS // 2
        if is_last or is_long:
            document = Document(tokens if is_first else np.concatenate(self._waiting))
            self._waiting = []
            self._train_on([document] if is_long else self._held_out.offer(document))

    def add_chat(self, document: Document) -> None:
        if not self.progress.has_chats:
            self.progress.has_chats = True
            self._upload_shard()
        self._train_on(self._held_out.offer(document))

    def _train_on(self, documents: list[Document]) -> None:
        for document in documents:
            self._shard.add(document)

    def _upload_shard(self) -> None:
        if self._shard.tokens:
            self.progress.shards.append(self._shard.upload(self._store, len(self.progress.shards)))
            self.progress.tokens_with_a_loss += self._shard.tokens_with_a_loss
        self._shard = self._new_shard()

    def upload_if_full(self, file: int, pieces: int) -> bytes | None:
        """Call it before a piece. After an upload, it returns the state from which to go on."""
        if self._shard.tokens < SHARD_TOKENS or self._waiting:
            return None
        self._upload_shard()
        self.progress.file = file
        self.progress.pieces = pieces
        state = io.BytesIO()
        progress = np.frombuffer(msgspec.json.encode(self.progress), np.uint8)
        np.savez(state, allow_pickle=False, progress=progress, **self._held_out.as_arrays())
        return state.getvalue()

    def resume(self, state: bytes) -> bool:
        """False if that state is of other inputs."""
        arrays = dict(np.load(io.BytesIO(state)))
        progress = msgspec.json.decode(arrays["progress"].tobytes(), type=Progress)
        if progress.inputs != self.progress.inputs:
            return False
        self.progress = progress
        self._held_out.restore(arrays)
        self._shard = self._new_shard()
        return True

    def finish(self, vocabulary: str) -> shards.Index:
        """Uploads the last shards. The index is the caller's to write."""
        total = self.tokens
        held_out = self._held_out
        while held_out.tokens > total * (
            _HELD_OUT_SHARE if len(held_out) > 1 else _LARGEST_HELD_OUT_SHARE
        ):
            self._train_on(held_out.release())
        documents = held_out.documents()
        if not documents:
            count = min(_HELD_OUT_SHARE * total, MOST_HELD_OUT_TOKENS, self._shard.tokens / 2)
            documents = [self._shard.cut_off(int(count))] if count >= 1 else []
        self._upload_shard()
        for document in documents:
            self._shard.add(document)
        return shards.Index(
            demo_optax_tokens=shards.FORMAT,
            vocabulary=vocabulary,
            dtype=self._dtype.name,  # type: ignore[arg-type]
            end_token=self._end_token,
            tokens_with_a_loss=self.progress.tokens_with_a_loss,
            chat_context=self._shard.chat_context,
            is_split_by_document=len(held_out) > 0,
            held_out=self._shard.upload(self._store, None),
            shards=self.progress.shards,
        )
