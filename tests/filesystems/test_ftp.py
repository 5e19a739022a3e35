"""fsspec's FTP has one connection, which threads cannot share."""

import subprocess
import sys

import pytest

import tevent
from tests.runs import every_step, record_steps

SERVER = """
import sys
from pyftpdlib.authorizers import DummyAuthorizer
from pyftpdlib.handlers import FTPHandler
from pyftpdlib.servers import FTPServer

FTPHandler.authorizer = DummyAuthorizer()
FTPHandler.authorizer.add_user("test", "dummy-password", sys.argv[1], perm="elradfmwMT")
server = FTPServer(("127.0.0.1", 0), FTPHandler)
print(server.address[1], flush=True)
server.serve_forever()
"""


@pytest.mark.slow
def test_a_run_is_kept_on_an_ftp_server(tmp_path):
    command = [sys.executable, "-c", SERVER, tmp_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as server:
        try:
            url = f"ftp://127.0.0.1:{int(server.stdout.readline())}/run"
            options = {"username": "test", "password": "dummy-password"}
            with every_step(url, storage_options=options, max_buffer_bytes=2 << 20) as hook:
                record_steps(hook, 10, size=100_000)
            trial = tevent.create_trial(url, storage_options=options)
            assert (trial.steps(), trial.tensor("x").value(9)[-1]) == (list(range(10)), 9)
        finally:
            server.kill()
    assert tevent.verify(tmp_path / "run").problems == []
