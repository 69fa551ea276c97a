"""Tokenising files into a corpus: once for all sites, or into this site's cache."""

import collections
import concurrent.futures
import hashlib
import itertools
import os
import shutil
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import filelock
import msgspec
import numpy as np
from obstore.store import ObjectStore

import demo_optax.sites
from demo_optax.trainer.data import chats, folders, records, shards, writing
from demo_optax.trainer.data.shards import Corpus, log
from demo_optax.trainer.data.tokenizer import Piece, Tokenizer

UNFINISHED = "unfinished.npz"
# A tokenizer holds about a hundred bytes for each character that it works on.
_CHARACTERS_A_CORE = 2**18
_MOST_CORES = 64
_SECONDS_A_REPORT = 10.0


class Inputs(NamedTuple):
    """All that a corpus depends on."""

    listing: folders.Listing
    tokenizer: Tokenizer
    column: str | None
    context: int

    def digest(self) -> str:
        stats = [(x.resolve(), x.stat()) for x in self.listing.files]
        stamps = [(str(path), stat.st_size, stat.st_mtime_ns) for path, stat in stats]
        files = {name: hashlib.sha256(x).hexdigest() for name, x in self.tokenizer.files.items()}
        facts = (shards.FORMAT, stamps, sorted(files.items()), self.column, self.context)
        return hashlib.sha256(ascii(facts).encode()).hexdigest()


class _Item(NamedTuple):
    """A piece of a text or a chat, which is that file's piece of that number."""

    file: int
    number: int
    content: Piece | records.Chat


def _items(inputs: Inputs, done: writing.Progress, empty: collections.Counter) -> Iterator[_Item]:
    def contents(path: Path) -> Iterator[Piece | records.Chat]:
        for document in records.read(path, inputs.column):
            if document is None:
                empty["with no text"] += 1
            elif isinstance(document, records.Text):
                yield from inputs.tokenizer.pieces(document.parts)
            elif any(message["role"] == "assistant" for message in document.messages):
                yield document
            else:
                empty["with no message from the assistant"] += 1

    first_file = done.file
    pieces_done = done.pieces
    for file, path in itertools.islice(enumerate(inputs.listing.files), first_file, None):
        skipped = pieces_done if file == first_file else 0
        for number, content in itertools.islice(enumerate(contents(path)), skipped, None):
            yield _Item(file, number, content)


def _batches(items: Iterable[_Item]) -> Iterator[list[_Item]]:
    most = _CHARACTERS_A_CORE * min(os.cpu_count() or 1, _MOST_CORES)
    batch = []
    size = 0
    for item in items:
        batch.append(item)
        size += len(item.content.text if isinstance(item.content, Piece) else str(item.content))
        if size >= most:
            yield batch
            batch = []
            size = 0
    yield batch


def _encoded(
    items: Iterable[_Item], tokenizer: Tokenizer
) -> Iterator[tuple[_Item, np.ndarray | None]]:
    """Each item, with its tokens if it is text. The next batch is tokenised meanwhile."""
    with concurrent.futures.ThreadPoolExecutor(1) as thread:

        def start(batch: list[_Item]) -> tuple[list[_Item], concurrent.futures.Future]:
            pieces = [item.content for item in batch if isinstance(item.content, Piece)]
            return batch, thread.submit(tokenizer.encode, pieces)

        started = itertools.chain(map(start, _batches(items)), [start([])])
        for (batch, future), _ in itertools.pairwise(started):
            tokens = iter(future.result())
            for item in batch:
                yield item, next(tokens) if isinstance(item.content, Piece) else None


def _write(inputs: Inputs, store: ObjectStore, address: str) -> None:
    """Goes on after the last whole shard, if an earlier call was cut off."""
    tokenizer = inputs.tokenizer
    end_token = tokenizer.end_token
    log.info("Each document is followed by %s.", tokenizer.for_text.id_to_token(end_token))
    writer = writing.CorpusWriter(
        store, inputs.digest(), tokenizer.dtype, end_token, inputs.context
    )
    names = [entry["path"] for entry in store.list().collect()]
    if UNFINISHED in names:
        if not writer.resume(bytes(store.get(UNFINISHED).bytes())):
            raise ValueError(
                f"{address} holds unfinished work on other files, or with other flags. Repeat "
                "those, or give another --out."
            )
        log.info("Going on after %d shards.", len(writer.progress.shards))
    elif others := [x for x in names if not x.startswith(("tokens-", "held-out-", "."))]:
        raise ValueError(f"{address} holds {others[0]!r}. Give a new or an empty --out.")
    chat_encoder = chats.ChatEncoder(tokenizer)
    empty: collections.Counter[str] = collections.Counter()
    reported_at = time.monotonic()
    for item, tokens in _encoded(_items(inputs, writer.progress, empty), tokenizer):
        if state := writer.upload_if_full(item.file, item.number):
            store.put(UNFINISHED, state)
        if isinstance(item.content, records.Chat):
            writer.add_chat(writing.Document(*chat_encoder.encode(item.content)))
        elif tokens is not None and len(tokens):
            writer.add_text(tokens, item.content.is_first, item.content.is_last)
        if time.monotonic() > reported_at + _SECONDS_A_REPORT:
            reported_at = time.monotonic()
            files = len(inputs.listing.files)
            log.info(
                "%s", f"{writer.tokens:,} tokens so far, in file {item.file + 1:,} of {files:,}."
            )
    for why, count in empty.items():
        log.info("%s", f"Passed over {count:,} records {why}.")
    if not writer.tokens:
        raise ValueError(f"{inputs.listing.files[0]} holds no text. Give data that does.")
    store.put(shards.INDEX, msgspec.json.encode(writer.finish(tokenizer.vocabulary_digest)))
    if writer.progress.file or writer.progress.pieces:
        store.delete(UNFINISHED)


def _write_or_explain(inputs: Inputs, store: ObjectStore, address: str) -> None:
    try:
        _write(inputs, store, address)
    except shards.FAILURES as error:
        raise OSError(
            f"{address} was not written ({shards.cause(error)}). Check the room and the "
            "rights there and in TMPDIR. The same command then goes on."
        ) from None


def open_corpus(address: str, context: int) -> Corpus | None:
    """None unless it holds what `prepare` has written."""
    if "://" not in address and not Path(address).expanduser().is_dir():
        return None
    store = demo_optax.sites.open_store(address)
    found = shards.read_index(store, address)
    return found and Corpus(store, address, *found, context)


def _listing(paths: Sequence[str]) -> folders.Listing:
    listing = folders.listing([Path(path).expanduser() for path in paths])
    for line in listing.in_words():
        log.info("%s", line)
    return listing


def for_all_sites(
    paths: Sequence[str], tokenizer: Tokenizer, column: str | None, context: int, out: str
) -> Corpus:
    inputs = Inputs(_listing(paths), tokenizer, column, context)
    store = demo_optax.sites.open_store(out, create=True)
    if shards.read_index(store, out):
        raise ValueError(f"{out} holds a finished corpus. Train on it, or give another --out.")
    _write_or_explain(inputs, store, out)
    corpus = open_corpus(out, context)
    assert corpus is not None
    return corpus


def _is_whole(corpus: Corpus, folder: Path) -> bool:
    index = corpus.index
    files = {folder / x.name(i): x for i, x in [*enumerate(index.shards), (None, index.held_out)]}
    return all(x.is_file() and x.stat().st_size == index.file_bytes(files[x]) for x in files)


def in_the_cache(
    paths: Sequence[str], tokenizer: Tokenizer, column: str | None, context: int, cache: Path
) -> Corpus:
    """Sites on one machine share the work."""
    inputs = Inputs(_listing(paths), tokenizer, column, context)
    folder = cache / inputs.digest()[:32]
    folder.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(folder.with_suffix(".lock")):
        if (folder / shards.INDEX).exists():
            try:
                corpus = open_corpus(str(folder), context)
            except ValueError:
                corpus = None
            if corpus is not None and _is_whole(corpus, folder):
                return corpus
            log.warning("The tokens in %s are damaged, and are made again.", folder)
            shutil.rmtree(folder)
        _write_or_explain(inputs, demo_optax.sites.open_store(folder, create=True), str(folder))
        corpus = open_corpus(str(folder), context)
    assert corpus is not None
    return corpus
