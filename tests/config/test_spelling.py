import pytest

from tevent.config._spelling import did_you_mean


@pytest.mark.parametrize(
    ("value", "valid", "expected"),
    [
        ("wieghts", ["weights", "biases"], "; did you mean 'weights'?"),
        ("LOCALPATH", iter(["LocalPath"]), "; did you mean 'LocalPath'?"),
        ("zzz", ["a", "b", "c"], "; valid: a, b, c"),
        (7, ["a"], "; valid: a"),
        ("zzz", [f"name{i}" for i in range(100)], ""),
        ("zzz", [], ""),
    ],
)
def test_hint(value, valid, expected):
    assert did_you_mean(value, valid) == expected
