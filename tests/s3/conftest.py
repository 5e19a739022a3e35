import secrets

import pytest

from tests.s3.proxy import Proxy
from tests.s3.server import BUCKET, environment_for, s3_server
from tevent._store.files import retries


@pytest.fixture(scope="session")
def server():
    with s3_server() as server:
        yield server


@pytest.fixture
def proxy(server, monkeypatch):
    """The AWS variables point at it."""
    with Proxy(server.port) as proxy:
        monkeypatch.delenv("AWS_PROFILE", raising=False)
        for name, value in environment_for(proxy.port).items():
            monkeypatch.setenv(name, value)
        yield proxy
        proxy.heal()


@pytest.fixture
def url(proxy):
    return f"s3://{BUCKET}/{secrets.token_hex(4)}/run"


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(retries, "FIRST_DELAY", 0.001)
