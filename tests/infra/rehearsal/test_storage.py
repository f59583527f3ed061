"""The emulated bucket, through the three clients that the trainer uses."""

import os
import random
import subprocess
import sys

import pytest
from google.api_core import exceptions
from google.cloud import storage

from infra.rehearsal.server import ApiError
from infra.rehearsal.storage import StorageServer


@pytest.fixture
def server(monkeypatch):
    with StorageServer() as server:
        server.create_bucket("bkt")
        for name, value in server.environment_for("someone@example.com").items():
            monkeypatch.setenv(name, value)
        yield server


@pytest.fixture
def bucket(server):
    return storage.Client(project="p").bucket("bkt")


def test_uploads_of_every_kind_come_back_whole_and_in_ranges(bucket):
    chance = random.Random(0)
    for size, chunk in [(0, None), (1000, None), (600_000, 2**18), (2**19, 2**18)]:
        content = chance.randbytes(size) + b"\r\n" * (size == 1000)
        blob = bucket.blob(f"a b/é+%{size}")
        if chunk:
            with blob.open("wb", chunk_size=chunk) as stream:
                stream.write(content)
        else:
            blob.upload_from_string(content)
        assert blob.download_as_bytes() == content
        if size:
            assert blob.download_as_bytes(start=7, end=99) == content[7:100]
            assert blob.download_as_bytes(start=-5) == content[-5:]


def test_preconditions_hold(bucket):
    first = bucket.blob("x")
    first.upload_from_string("1", if_generation_match=0)
    with pytest.raises(exceptions.PreconditionFailed):
        bucket.blob("x").upload_from_string("2", if_generation_match=0)
    bucket.blob("x").upload_from_string("3", if_generation_match=first.generation)
    with pytest.raises(exceptions.PreconditionFailed):
        bucket.blob("x").delete(if_generation_match=first.generation)
    with pytest.raises(exceptions.NotFound):
        first.download_as_bytes()  # asks for the generation that it wrote
    assert bucket.blob("x").download_as_text() == "3"


def test_listing_composing_and_copying(bucket):
    for name in ["d/a", "d/b/1", "d/b/2", "d/c", "e"]:
        bucket.blob(name).upload_from_string(name)
    listing = bucket.list_blobs(prefix="d/", delimiter="/", page_size=1)
    assert ([blob.name for blob in listing], listing.prefixes) == (["d/a", "d/c"], {"d/b/"})
    bucket.blob("both").compose([bucket.blob("d/a"), bucket.blob("e")])
    assert bucket.copy_blob(bucket.blob("both"), bucket, "f/copy").download_as_text() == "d/ae"


def test_injected_errors_and_refusals_reach_the_client(server, bucket):
    def only_read(account, permission, name):
        if permission != "storage.objects.get":
            raise ApiError(403, f"{account} lacks {permission}")

    server.authorize = only_read
    with pytest.raises(exceptions.Forbidden, match=r"someone@example\.com lacks"):
        bucket.blob("x").upload_from_string("1")
    server.fail(503, seconds=600)
    with pytest.raises(exceptions.ServiceUnavailable):
        bucket.blob("x").download_as_bytes(retry=None)


def test_gcsfs_and_tensorstore_read_what_the_other_wrote(server):
    script = """
import gcsfs, tensorstore
files, store = gcsfs.GCSFileSystem(token="anon"), tensorstore.KvStore.open("gs://bkt/").result()
files.pipe("bkt/d/small", b"one\\r\\n")
with files.open("bkt/d/large", "wb", block_size=2**18) as stream:
    for _ in range(3):
        stream.write(b"x" * 300_000)
written = store.write("d/other", b"two").result()
assert store.read("d/small").result().value == b"one\\r\\n"
assert len(store.read("d/large").result().value) == 900_000
assert store.read("d/other", if_not_equal=written.generation).result().state == "unspecified"
assert files.cat("bkt/d/other") == b"two"
files.mv("bkt/d/other", "bkt/kept")
files.rm("bkt/d", recursive=True)
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120, env=os.environ)
    assert list(server.buckets["bkt"].objects) == ["kept"]
