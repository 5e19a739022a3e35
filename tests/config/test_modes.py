import pytest

from tevent.config._modes import ALLOWED_MODE_NAMES, ModeKeys, checked_mode, str_to_mode_keys
from tevent.exceptions import SMDebugValueError


def test_names_and_numbers_are_smdebugs():
    assert ALLOWED_MODE_NAMES == ["TRAIN", "EVAL", "PREDICT", "GLOBAL"]
    assert [ModeKeys[name].value for name in ALLOWED_MODE_NAMES] == [1, 2, 3, 4]


@pytest.mark.parametrize("name", ["eval", "EVAL", " Eval "])
def test_mode_from_its_name(name):
    assert checked_mode(str_to_mode_keys(name)) is ModeKeys.EVAL


def test_misspelt_name():
    with pytest.raises(SMDebugValueError, match="'trian'.*did you mean 'TRAIN'"):
        str_to_mode_keys("trian")


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("train", "'train'; did you mean 'TRAIN'"),
        (1, "not 1; valid: TRAIN, EVAL"),
        (None, "not None"),
        ([], r"not \[\]"),
    ],
)
def test_only_members_are_modes(value, message):
    with pytest.raises(SMDebugValueError, match=message):
        checked_mode(value)
