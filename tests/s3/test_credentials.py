"""Where credentials come from, what happens without them, and where they must not go."""

import logging
import sys
import traceback

import pytest

import tevent
from tests.runs import every_step, record_steps
from tests.s3.proxy import REFUSED
from tests.s3.server import KEY, SECRET, options_for
from tevent.exceptions import DataLossError, SMDebugValueError, StoreUnavailable, TeventWarning

pytestmark = pytest.mark.slow


@pytest.fixture(params=["options", "client_kwargs", "variables", "profile"])
def options(request, proxy, monkeypatch, tmp_path):
    """Each is the only place that holds the credentials."""
    if request.param == "variables":
        return None
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    credentials = {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET}
    if request.param == "profile":
        lines = ["[lab]", *(f"{name}={value}" for name, value in credentials.items())]
        (tmp_path / "credentials").write_text("\n".join(lines))
        monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
        return {"profile": "lab"}
    return options_for(proxy.port) if request.param == "options" else {"client_kwargs": credentials}


def test_credentials_are_used_and_never_shown(url, proxy, server, options, monkeypatch, caplog):
    monkeypatch.setenv("TEVENT_SPOOL_BYTES", "0")
    caplog.set_level(logging.DEBUG, "tevent")
    hook = record_steps(every_step(url, storage_options=options), 1)
    trial = tevent.create_trial(url, storage_options=options)
    shown = [repr(hook), repr(trial)]

    proxy.fault = lambda request: None if request.method == "HEAD" else REFUSED
    with pytest.warns(TeventWarning) as warned:
        for operation in (
            lambda: record_steps(hook, 1).flush(),
            trial.steps,
            lambda: every_step(f"{url}2", storage_options=options),
            lambda: tevent.verify(url, storage_options=options),
        ):
            with pytest.raises((DataLossError, StoreUnavailable)) as raised:
                operation()
            shown += traceback.format_exception(raised.value)
    proxy.heal()
    with pytest.raises(DataLossError):
        hook.close()

    shown += [caplog.text, *(str(warning.message) for warning in warned)]
    shown += [server.fs.cat_file(path).decode() for path in server.fs.find(f"{url}/meta")]
    assert any("InvalidAccessKeyId" in text for text in shown)
    assert [text for text in shown if KEY in text or SECRET in text] == []


def test_storage_options_override_the_variables(url, proxy, server):
    options = options_for(server.port)
    record_steps(every_step(url, storage_options=options), 2).close()
    assert tevent.create_trial(url, storage_options=options).steps() == [0, 1]
    assert proxy.requests == []


def test_a_missing_bucket_fails_when_the_hook_is_built(proxy, server):
    with pytest.raises(StoreUnavailable, match="s3://no-such-bucket/run.*bucket does not exist"):
        every_step("s3://no-such-bucket/run")
    assert not server.fs.exists("no-such-bucket")


@pytest.mark.parametrize("refused", ["LIST", "PUT"])
def test_refused_credentials_fail_at_once_when_the_hook_is_built(url, proxy, refused):
    proxy.fault = lambda request: REFUSED if request.method == refused else None
    with pytest.raises(StoreUnavailable, match=f"{url}: PermissionError"):
        every_step(url)
    assert sum(request.method == refused for request in proxy.requests) == 1


def test_credentials_in_the_url_are_refused_unquoted(url):
    for secret in (SECRET, f"a/{SECRET}+b"):  # AWS's secrets may hold a slash
        with pytest.raises(SMDebugValueError, match="storage_options") as raised:
            every_step(url.replace("//", f"//{KEY}:{secret}@"))
        assert SECRET not in str(raised.value)


def test_without_s3fs_the_extra_is_named(url, monkeypatch):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    for use in (every_step, tevent.create_trial):
        with pytest.raises(ModuleNotFoundError, match="'s3' extra"):
            use(url)
