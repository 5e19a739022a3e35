import pytest

import tevent
from tests.conftest import ROOT
from tests.s3.server import BUCKET, environment_for, s3_server
from tevent._smdebug_import.convert import convert
from tevent.exceptions import RunNotFound


@pytest.mark.slow
def test_a_folder_is_imported_from_s3_to_s3(tmp_path, monkeypatch):
    source, old, new = (
        ROOT / "tests/fixtures/smdebug/mxnet",
        f"s3://{BUCKET}/old",
        f"s3://{BUCKET}/new",
    )
    with s3_server() as server:
        monkeypatch.delenv("AWS_PROFILE", raising=False)
        for name, value in environment_for(server.port).items():
            monkeypatch.setenv(name, value)
        server.fs.put(str(source), old, recursive=True)
        with pytest.raises(RunNotFound, match=f"tevent import-smdebug {old} "):
            tevent.create_trial(old)
        with pytest.raises(RunNotFound, match="no smdebug output"):
            convert(f"{old}er", new)
        assert convert(old, new) == convert(source, tmp_path / "local")
        assert tevent.verify(new).ok
        columns = ["name", "step", "digest", "extra"]
        remote, local = (tevent.create_trial(run) for run in (new, tmp_path / "local"))
        assert remote.events(columns=columns) == local.events(columns=columns)
