"""A corpus of any size in the mock S3, whose shards are made up as they are read."""

import contextlib
import os
from unittest import mock

import numpy as np

from demo_optax.trainer.data import shards, writing
from tests.support import mock_s3, stores

_SHARD = shards.Shard("0" * 64, writing.SHARD_TOKENS)


class _Shard:
    """Its tokens count from 1 to 200, over and over."""

    def __init__(self, block_tokens):
        self._length = block_tokens
        self._dtype = _SHARD.block_dtype("uint16", block_tokens)

    def __len__(self):
        return _SHARD.blocks(self._length) * self._dtype.itemsize

    def __getitem__(self, span):
        numbers = np.arange(span.start // self._dtype.itemsize, span.stop // self._dtype.itemsize)
        blocks = np.empty(len(numbers), self._dtype)
        places = self._length * numbers[:, None] + np.arange(self._length + 1)
        blocks["values"][..., 0] = places % 200 + 1
        blocks["crc32"] = _SHARD.checksums(blocks, int(numbers[0]))
        return blocks.tobytes()


class _Objects(dict):
    def __contains__(self, key):
        return True

    def __missing__(self, key):
        return _Shard(int(key.removesuffix(".bin").rpartition("-")[2])), 0.0


@contextlib.contextmanager
def serving(tokens, vocabulary_digest, context=128):
    """The server and the corpus's address. Meanwhile the environment has its credentials."""
    facts = (shards.FORMAT, vocabulary_digest, "uint16", 0, tokens, None, True, _SHARD)
    listed = [_SHARD] * (tokens // _SHARD.tokens)
    index = shards.Index(*facts, listed, shards.block_tokens(context), 200, None).encode()
    with mock_s3.serving() as server, mock.patch.object(mock_s3, "_etag", lambda data: '"1"'):
        server.objects = _Objects({"tokens/index.json": (index, 0.0)})
        bucket = stores.Bucket(server, "tokens")
        with mock.patch.dict(os.environ, bucket.variables | {"NO_PROXY": "127.0.0.1"}):
            yield server, bucket.url
