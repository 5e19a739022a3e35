"""`tevent bench` on a bucket."""

import math
import secrets
import sys
import threading

import pytest

from tests.cli.running import error_of, invoke, json_of, start
from tests.s3.proxy import REFUSED
from tests.s3.server import BUCKET, KEY, SECRET
from tevent.cli._bench import results, scratch
from tevent.cli._bench.waiting import Waiter

pytestmark = pytest.mark.slow
QUICK = ("--seconds", 0.01)


def is_values(request):
    return request.method == "PUT" and "/tensors/" in request.key


def test_it_counts_what_arrived_and_leaves_no_version_or_upload(proxy, server):
    bucket = f"versioned-{secrets.token_hex(4)}"
    server.fs.call_s3("create_bucket", Bucket=bucket)
    server.fs.make_bucket_versioned(bucket)
    server.fs.pipe_file(f"{bucket}/[a]/mine", b"mine")

    found = json_of("bench", f"s3://{bucket}/[a]", *QUICK)

    (played,) = found["results"][0]["rounds"]
    puts = [request for request in proxy.requests if request.method == "PUT"]
    plain = [request.size for request in puts if "/plain-" in request.key]
    assert plain[-1] == played["value_bytes"] < next(filter(is_values, puts)).size
    assert played["stored_bytes"] < found["written_bytes"] <= sum(put.size for put in puts)
    left = server.fs.call_s3("list_object_versions", Bucket=bucket)
    assert [version["Key"] for version in left["Versions"]] == ["[a]/mine"]
    assert not left.get("DeleteMarkers") and not server.fs.list_multipart_uploads(bucket)


def test_an_upload_that_ends_after_sigterm_is_removed_too(url, proxy, server, spool):
    is_uploading, was_emptied = threading.Event(), threading.Event()

    def delay(request):
        if is_values(request):
            is_uploading.set()
            was_emptied.wait(60)
        elif request.method == "POST" and is_uploading.is_set():
            was_emptied.set()

    proxy.fault = delay
    with start("bench", url, *QUICK) as process:
        assert is_uploading.wait(60)
        process.terminate()
        assert process.communicate(timeout=60) == (b"", b"")
    assert process.returncode == 143 and was_emptied.is_set()
    assert server.fs.find(url) == [] and not spool.exists()


def test_refused_values_are_an_error_and_are_not_spooled(url, proxy, server, spool, monkeypatch):
    monkeypatch.setattr(scratch, "LATE_UPLOAD_SECONDS", 0)
    proxy.fault = lambda request: REFUSED if is_values(request) else None
    line = error_of("bench", url, *QUICK)
    assert "InvalidAccessKeyId" in line and KEY not in line and SECRET not in line
    assert "spool" not in line
    assert server.fs.find(url) == [] and not spool.exists()


def test_a_store_that_hangs_is_given_up_on_and_the_folder_is_named(url, proxy, monkeypatch):
    waiter, is_over = Waiter(math.inf), threading.Event()
    monkeypatch.setattr(results, "Waiter", lambda *_: waiter)
    monkeypatch.setattr(scratch, "LATE_REMOVAL_SECONDS", 0)

    def hang(request):
        waiter.deadline = 0
        is_over.wait(60)
        return REFUSED

    proxy.fault = hang
    warning, error = invoke("bench", url, code=2).stderr.splitlines()
    is_over.set()
    for thread in threading.enumerate():
        if thread.name == "tevent-bench":
            thread.join()
    assert warning.startswith(f"Warning: could not remove {url}/tevent-bench-")
    assert error.startswith(f"Error: cannot measure {url}: it did not answer in time")


def test_a_bucket_that_refuses_deletion_is_not_filled(url, proxy, monkeypatch):
    proxy.fault = lambda request: REFUSED if request.method in ("DELETE", "POST") else None
    warning, error = invoke("bench", url, code=2).stderr.splitlines()
    assert f"could not remove {url}/tevent-bench-" in warning and "PermissionError" in error
    assert sum(request.size for request in proxy.requests if request.method == "PUT") < 100


def test_wrong_buckets(proxy, server, monkeypatch):
    assert "bucket does not exist" in error_of("bench", "s3://no-such-bucket/x")
    assert not server.fs.exists("no-such-bucket")
    assert "names no folder or bucket" in error_of("bench", "s3://")
    line = error_of("bench", f"s3://{KEY}:a/{SECRET}@{BUCKET}")
    assert "cannot hold credentials" in line and KEY not in line and SECRET not in line
    monkeypatch.setitem(sys.modules, "s3fs", None)
    assert "'s3' extra" in error_of("bench", f"s3://{BUCKET}")
