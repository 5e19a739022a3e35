import argparse
import dataclasses
import datetime
import enum
import json
import pathlib
import types

import numpy as np
import pytest

from tevent.config._hyperparameters import MOST_BYTES, checked_config, storable_config
from tevent.exceptions import SMDebugTypeError, SMDebugValueError


class Schedule(enum.Enum):
    COSINE = "cosine"
    STEP = 2


@dataclasses.dataclass
class Settings:
    lr: float = 0.1


class Constants:
    lr = 0.1

    def method(self): ...


@dataclasses.dataclass
class Guarded:
    token: str = "secret"

    def to_dict(self):
        return {"lr": 0.1}


@pytest.mark.parametrize(
    "given",
    [
        *({"lr": 0.1}, types.MappingProxyType({"lr": 0.1}), argparse.Namespace(lr=0.1)),
        *(types.SimpleNamespace(lr=0.1), Settings(), Constants, Constants(), Guarded()),
    ],
    ids=lambda given: type(given).__name__,
)
def test_every_holder_of_settings_gives_a_dict(given):
    assert checked_config(given, "config") == {"lr": 0.1}


def test_values_become_plain_json():
    pairs = [
        (Settings(), {"lr": 0.1}),
        ({1: (2, range(2)), None: {"b", "a"}}, {"1": [2, [0, 1]], "null": ["a", "b"]}),
        ([pathlib.PurePosixPath("a/b"), b"c", "\udc80"], ["a/b", "c", "\\udc80"]),
        (list(Schedule), ["cosine", "STEP"]),
        ([np.float32(0.5), np.int8(3), np.True_, np.str_("x")], [0.5, 3, True, "x"]),
        ([np.eye(2, dtype=int), np.zeros((50, 50))], [[[1, 0], [0, 1]], "ndarray(50, 50)"]),
        ([np.nan, np.float16("inf"), -np.inf], ["NaN", "Infinity", "-Infinity"]),
        ([np.dtype("f4"), np.float32, datetime.date(2020, 1, 2)], ["float32"] * 2 + ["2020-01-02"]),
        ([Settings, len, object(), iter([1])], ["Settings", "len", "object", "list_iterator"]),
    ]
    for given, expected in pairs:
        plain = checked_config({"key": given}, "config")
        assert repr(plain) == repr({"key": expected})
        assert checked_config(plain, "config") == json.loads(json.dumps(plain, allow_nan=False))


class Broken:
    def __str__(self):
        raise KeyError("why")


def looped():
    items = []
    items.append(items)
    return items


@pytest.mark.slow
@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (looped(), "holds itself"),
        (range(10**12), "256 KiB"),
        ("x" * MOST_BYTES, "256 KiB"),
        ({1: 0, "1": 0}, "another key has the same text"),
        ([Broken()], "raised KeyError: 'why'"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_cannot_be_stored_is_named(value, cause):
    config, said = {"before": 1, "bad": value, "after": 2}, []
    with pytest.raises(SMDebugValueError, match=f"config.bad.* cannot be stored: .*{cause}"):
        checked_config(config, "config")
    plain = storable_config(config, lambda key, message: said.append(message))
    assert plain == {"before": 1, "after": 2}
    assert len(said) == 1 and cause in said[0]


@pytest.mark.parametrize("given", ["hook.yaml", 5, [1], np.ones(2), object(), len])
def test_anything_else_is_refused(given):
    with pytest.raises(SMDebugTypeError, match="config must be a dict"):
        checked_config(given, "config")
