"""A corpus of any size in the mock S3, whose shards are made up as they are read."""

import contextlib
import os
from unittest import mock

import msgspec
import numpy as np

from demo_optax.trainer.data import shards, writing
from tests.support import mock_s3, stores


class _Shard:
    """Its tokens count from 1 to 200, over and over."""

    def __len__(self):
        return shards.HEADER_BYTES + 2 * writing.SHARD_TOKENS

    def __getitem__(self, span):
        return (np.arange(span.start // 2, span.stop // 2) % 200 + 1).astype("<u2").tobytes()


class _Objects(dict):
    def __contains__(self, key):
        return True

    def __missing__(self, key):
        return _Shard(), 0.0


@contextlib.contextmanager
def serving(tokens, vocabulary_digest):
    """The server and the corpus's address. Meanwhile the environment has its credentials."""
    shard = shards.Shard("0" * 64, writing.SHARD_TOKENS)
    facts = (shards.FORMAT, vocabulary_digest, "uint16", 0, tokens, None, True, shard)
    index = msgspec.json.encode(shards.Index(*facts, [shard] * (tokens // shard.tokens)))
    with mock_s3.serving() as server, mock.patch.object(mock_s3, "_etag", lambda data: '"1"'):
        server.objects = _Objects({"tokens/index.json": (index, 0.0)})
        bucket = stores.Bucket(server, "tokens")
        with mock.patch.dict(os.environ, bucket.variables | {"NO_PROXY": "127.0.0.1"}):
            yield server, bucket.url
