import re
from pathlib import Path

import pytest

from tevent.config._json_file import read_json_document
from tevent.config._sagemaker import (
    DEFAULT_CONFIG_FILE_PATH,
    config_file_path,
    read_hook_settings,
)
from tevent.exceptions import SMDebugTypeError, SMDebugValueError, TeventWarning


@pytest.fixture
def file(tmp_path):
    return tmp_path / "hook.json"


@pytest.mark.parametrize(
    ("argument", "tevent", "smdebug", "expected"),
    [
        (Path("a"), "t", "s", "a"),
        (None, "t", "s", "t"),
        (None, "", "s", "s"),
        (None, "", "", DEFAULT_CONFIG_FILE_PATH),
        ("~/a", "", "", str(Path.home() / "a")),
    ],
)
def test_where_the_file_is_looked_for(monkeypatch, argument, tevent, smdebug, expected):
    monkeypatch.setenv("TEVENT_CONFIG_FILE_PATH", tevent)
    monkeypatch.setenv("SMDEBUG_CONFIG_FILE_PATH", smdebug)
    assert config_file_path(argument) == expected


def test_a_document_is_not_a_path():
    with pytest.raises(SMDebugTypeError, match="by its path"):
        read_hook_settings({"LocalPath": "run"})


def test_missing_file(file):
    with pytest.raises(FileNotFoundError, match="TEVENT_CONFIG_FILE_PATH.*hook.json"):
        read_hook_settings(file)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_encodings(file, encoding, mark, newline):
    file.write_bytes(f'{mark}{newline}{{{newline}"LocalPath": "运行"}}{newline}'.encode(encoding))
    assert read_hook_settings(file).arguments["out_dir"] == "运行"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{\r\n  "a" 1}', "line 2 column 7"),
        (b"", "line 1 column 1"),
        (b'{"a": "\\d"}', "Invalid .escape: line 1 column 8"),
        (b'{"a": "caf\xe9"}', "can't decode byte 0xe9 in position 10"),
        (b"[1]", "must hold a JSON object"),
        pytest.param(b"[" * 200_000, "JSON", id="deep"),
    ],
)
def test_unreadable_files_are_explained(file, content, message):
    file.write_bytes(content)
    with pytest.raises(SMDebugValueError, match=f"{re.escape(str(file))}.*{message}"):
        read_json_document(file)


def test_duplicate_key_warns_and_the_last_wins(file):
    file.write_text('{"x": {"a": 1, "a": 2}}')
    with pytest.warns(TeventWarning, match="hook.json: key 'a' appears 2 times"):
        assert read_json_document(file) == {"x": {"a": 2}}
