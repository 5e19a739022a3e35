"""A real S3 server on 127.0.0.1: MinIO where `make` could install it, else moto."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

MINIO = Path(__file__).parents[2] / ".venvs/minio/bin/minio"
BUCKET = "tevent-tests"
KEY, SECRET = "dummy-key-id", "dummy-secret-0123"


def options_for(port, host="127.0.0.1"):
    return {"endpoint_url": f"http://{host}:{port}", "key": KEY, "secret": SECRET}


def environment_for(port, host="127.0.0.1"):
    """The AWS variables of a client that can reach nothing but this port."""
    return {
        "AWS_ENDPOINT_URL": f"http://{host}:{port}",
        "AWS_ENDPOINT_URL_S3": f"http://{host}:{port}",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_SESSION_TOKEN": "",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_EC2_METADATA_DISABLED": "true",
    }


@dataclass
class Server:
    port: int
    fs: object
    """Reaches the server directly, and caches no listing."""


def _free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _start(folder, port, log):
    if MINIO.exists():
        command = [MINIO, "server", "--quiet", "--address", f"127.0.0.1:{port}"]
        command += ["--certs-dir", f"{folder}/certs", f"{folder}/data"]
    else:
        command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    settings = {
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
        "MINIO_CALLHOME_ENABLE": "off",
        "MINIO_ROOT_USER": KEY,
        "MINIO_ROOT_PASSWORD": SECRET,
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    return subprocess.Popen(command, env={**os.environ, **settings}, stdout=log, stderr=log)


@contextlib.contextmanager
def s3_server():
    """Yields a `Server` with the empty `BUCKET`."""
    import s3fs

    port = _free_port()
    fs = s3fs.S3FileSystem(
        **options_for(port),
        use_listings_cache=False,
        skip_instance_cache=True,
        config_kwargs={"retries": {"total_max_attempts": 1}},
    )
    with tempfile.TemporaryDirectory(prefix="tevent-s3-") as folder:
        log = Path(folder, "log")
        with log.open("wb") as file:
            process = _start(folder, port, file)
        try:
            deadline = time.monotonic() + 60
            while True:
                try:
                    fs.call_s3("create_bucket", Bucket=BUCKET)
                    break
                except Exception as error:
                    if process.poll() is not None or time.monotonic() > deadline:
                        raise RuntimeError(f"no S3 server came up: {log.read_text()}") from error
                    time.sleep(0.1)
            yield Server(port, fs)
        finally:
            process.kill()
            process.wait()
