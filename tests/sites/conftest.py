"""Stores for the tests. Those on S3 run if SeaweedFS's `weed` is on the path."""

import shutil
import uuid

import pytest

from tests.support import stores


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    if not shutil.which("weed"):
        pytest.skip("SeaweedFS is not installed")
    with stores.seaweed(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture(params=["folder", pytest.param("s3", marks=pytest.mark.slow)])
def place(request, tmp_path):
    if request.param == "folder":
        return stores.Folder(tmp_path / "store")
    return stores.Bucket(request.getfixturevalue("s3"), uuid.uuid4().hex)
