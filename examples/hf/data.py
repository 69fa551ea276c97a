"""Documents as rows of tokens. They are packed once, into a cache that is read from the disk."""

import hashlib
import itertools
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import datasets
import grain
import numpy as np
import tokenizers

from hf import documents
from hf.config import Config

_PIECES_AT_ONCE = 256


def tokenizer_for(config: Config, text: bytes) -> tokenizers.Tokenizer:
    try:
        tokenizer = tokenizers.Tokenizer.from_buffer(text)
    except ValueError as error:
        raise ValueError(
            f"The model's tokenizer.json is broken ({error}). Give its original."
        ) from None
    tokens = 1 + max([*tokenizer.get_vocab().values(), config.end_token or 0])
    # A vocabulary is often padded to a round number, but never by a tenth.
    if not 0.9 * config.vocabulary - 256 <= tokens <= config.vocabulary:
        raise ValueError(
            f"The tokenizer has {tokens:,} tokens, and the model {config.vocabulary:,}. Put the "
            "model's own tokenizer.json into its folder."
        )
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def _tokens(
    pieces: Iterator[documents.Piece], tokenizer: tokenizers.Tokenizer, end: int | None
) -> Iterator[list[int]]:
    """Each document has what the tokenizer puts before one, and the model's end token after it."""
    after = [] if end is None else [end]
    before, begun = [x for x in tokenizer.encode("").ids if x != end], False
    while batch := list(itertools.islice(pieces, _PIECES_AT_ONCE)):
        encoded = tokenizer.encode_batch_fast([x.text for x in batch], add_special_tokens=False)
        for piece, own in zip(batch, encoded, strict=True):
            if own.ids:
                yield own.ids if begun else before + own.ids
                begun = True
            if piece.ends_document and begun:
                yield after
                begun = False


def _rows(tokens: Iterator[list[int]], length: int) -> Iterator[dict[str, Any]]:
    """With a checksum of all rows so far, so that the last one's stands for the whole."""
    stream, checksum = itertools.chain.from_iterable(tokens), 0
    while len(row := np.fromiter(itertools.islice(stream, length), "<i4")) == length:
        checksum = zlib.crc32(row, checksum)
        yield {"tokens": row, "checksum": checksum}


class Data:
    """Rows of `context + 1` tokens.

    Attributes:
        fingerprint: It depends on the tokens alone, and not on the files' names or formats.
        held_out: A random choice of rows, the same at all sites, that is never trained on.
        rows: How many the others are.
    """

    def __init__(
        self,
        paths: Sequence[Path],
        tokenizer: tokenizers.Tokenizer,
        *,
        column: str,
        context: int,
        end_token: int | None,
        held_out: int,
        cache: Path,
    ) -> None:
        files = documents.files(paths)
        stamps = [(str(x.resolve()), x.stat().st_size, x.stat().st_mtime_ns) for x in files]
        key = hashlib.sha256(
            ascii((stamps, tokenizer.to_str(), column, context, end_token)).encode()
        )
        too_few = (
            f"--data must fill more than the {held_out} held-out rows of {context + 1} tokens. "
            "Give more text, or lower --context or --held-out."
        )

        def rows() -> Iterator[dict[str, Any]]:
            pieces = (piece for path in files for piece in documents.read(path, column))
            packed = _rows(_tokens(pieces, tokenizer, end_token), context + 1)
            if (first := next(packed, None)) is None:
                raise ValueError(too_few)
            yield from itertools.chain([first], packed)

        columns = {
            "tokens": datasets.List(datasets.Value("int32")),
            "checksum": datasets.Value("uint32"),
        }
        try:
            table = datasets.Dataset.from_generator(
                rows, datasets.Features(columns), str(cache), fingerprint=key.hexdigest()[:32]
            ).with_format("numpy")
        except datasets.exceptions.DatasetGenerationError as error:
            raise error.__cause__ from None
        if len(table) <= held_out:
            raise ValueError(too_few)
        self.fingerprint = f"{len(table):,} rows with checksum {table[-1]['checksum']:08x}"
        self._table, self.rows = table, len(table) - held_out
        # Two datasets, since Grain would shuffle the first anew in each epoch too.
        self._mixed = grain.MapDataset.range(len(table)).shuffle(seed=0)
        self._epochs = grain.MapDataset.range(held_out, len(table)).shuffle(seed=1).repeat()
        self.held_out = self._read(range(held_out))

    def _read(self, places: Iterable[int]) -> np.ndarray:
        return np.int32(self._table[[self._mixed[i] for i in places]]["tokens"])

    def take(self, indices: Iterable[int]) -> np.ndarray:
        """Each run of `rows` indices is an epoch, in an order of its own."""
        return self._read(self._epochs[int(i)] for i in indices)
