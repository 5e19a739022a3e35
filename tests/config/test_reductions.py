import re

import pytest

from tevent.config._reductions import (
    ALLOWED_NORMS,
    ALLOWED_REDUCTIONS,
    ReductionConfig,
    get_reduction_tensor_name,
)
from tevent.exceptions import SMDebugValueError

EVERYTHING = ReductionConfig(
    ALLOWED_REDUCTIONS, ALLOWED_REDUCTIONS, ALLOWED_NORMS, ALLOWED_NORMS, True, True, True, True
)


@pytest.mark.parametrize(
    ("config", "names"),
    [
        (ReductionConfig(), ()),
        (ReductionConfig("median"), ("median",)),
        (
            ReductionConfig(["max", "max"], ("max",), "l1", {"l2"}),
            ("max", "abs_max", "l1", "abs_l2"),
        ),
    ],
)
def test_names(config, names):
    assert config.names() == names


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("reductions", ["meen"], "'meen'; did you mean 'mean'?"),
        ("reductions", "abs_max", "did you mean abs_reductions=['max']?"),
        ("abs_reductions", "l2", "did you mean norms=['l2']?"),
        ("norms", ["l3"], "'l3'; valid: l1, l2"),
        ("abs_norms", [2], "abs_norms cannot hold 2"),
        ("save_raw_tensor", "true", "save_raw_tensor must be True or False"),
        ("save_shape", 1, "save_shape"),
        ("histogram", None, "histogram"),
        ("digest", [], "digest"),
    ],
)
def test_bad_values(field, value, message):
    with pytest.raises(SMDebugValueError, match=re.escape(message)):
        ReductionConfig(**{field: value})
    with pytest.raises(SMDebugValueError, match=re.escape(message)):
        setattr(ReductionConfig(), field, value)


@pytest.mark.parametrize("config", [ReductionConfig(), ReductionConfig(abs_norms="l1"), EVERYTHING])
def test_json_round_trip(config):
    assert ReductionConfig.from_json(config.to_json()).to_json() == config.to_json()


def test_from_dict_reads_the_files_spellings():
    params = {"reductions": "min, abs_max,l1_norm,abs_l2", "save_shape": "True", "new": 1}
    expected = ReductionConfig("min", "max", "l1", "l2", save_shape=True)
    assert ReductionConfig.from_dict(params) == expected


def test_equality_ignores_order_only():
    assert ReductionConfig(["min", "max"]) == ReductionConfig(["max", "min"])
    assert ReductionConfig("max") != ReductionConfig(abs_reductions="max")
    assert ReductionConfig("max") != ReductionConfig("max", digest=True)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (("w:0", "max", True), "smdebug/reductions/abs_max/w"),
        (("w:0", "l1", False, False), "smdebug/reductions/l1/w:0"),
    ],
)
def test_reduction_tensor_name(arguments, expected):
    assert get_reduction_tensor_name(*arguments) == expected
