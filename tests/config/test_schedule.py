import numpy as np
import pytest

from tevent.config._modes import ModeKeys
from tevent.config._schedule import SaveConfig, SaveConfigMode, as_save_config, filled_from
from tevent.exceptions import SMDebugTypeError, SMDebugValueError, TeventWarning

TRAIN, EVAL, PREDICT, GLOBAL = ModeKeys


def due(config, mode=GLOBAL, steps=1001):
    return [step for step in range(steps) if config.should_save_step(mode, step)]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, [0, 500, 1000]),
        ({"save_steps": [4, 5, 6]}, [0, 4, 5, 6, 500, 1000]),
        ({"save_interval": 3, "start_step": 4, "end_step": 12}, [6, 9]),
        ({"save_interval": 3, "start_step": 3, "end_step": 7, "save_steps": [1, 9]}, [1, 3, 6, 9]),
        ({"end_step": 0, "save_steps": [7]}, [7]),
    ],
)
@pytest.mark.parametrize("mode", ModeKeys)
def test_due_steps(fields, expected, mode):
    assert due(SaveConfig(**fields), mode) == expected


@pytest.mark.parametrize("five", [5, 5.0, " 5 ", "5.0", np.int64(5), np.uint8(5), np.float32(5)])
@pytest.mark.parametrize("field", ["save_interval", "start_step", "end_step"])
def test_spellings_of_a_number(field, five):
    value = getattr(SaveConfigMode(**{field: five}), field)
    assert (value, type(value)) == (5, int)


@pytest.mark.parametrize(
    "steps", [[1, 2], (1, 2), {1, 2}, range(1, 3), np.array([1, 2]), "1, 2,", ["1", 2.0]]
)
def test_spellings_of_listed_steps(steps):
    assert '"save_steps": [1, 2]' in SaveConfigMode(save_steps=steps).to_json()


def test_large_steps_stay_exact():
    assert SaveConfigMode(end_step=str(2**53 + 1)).end_step == 2**53 + 1


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *[("save_interval", v) for v in (0, -1, 2.5, True, np.True_, "", "five", "nan", [5])],
        *[("start_step", v) for v in (-1, "0.5", False)],
        *[("end_step", v) for v in (-1, float("inf"))],
        *[("save_steps", v) for v in ([-1], [1.5], [True], [None], "1;2", b"12", {1: 2}, [[1]])],
    ],
)
def test_d15_bad_values_are_refused_at_once(field, value):
    for cls in (SaveConfig, SaveConfigMode):
        with pytest.raises(SMDebugValueError, match=field):
            cls(**{field: value})
        config = cls()
        with pytest.raises(SMDebugValueError, match=field):
            setattr(config, field, value)
        assert config == cls()


def test_d15_missing_modes_take_the_default():
    config = SaveConfig({TRAIN: SaveConfigMode(2), PREDICT: None})
    assert due(config, TRAIN, 5) == [0, 2, 4]
    assert due(config, EVAL) == [0, 500, 1000]
    assert config.get_save_config(EVAL) == SaveConfigMode()
    assert list(config.mode_save_configs) == [TRAIN]


def test_the_default_cannot_be_edited_through_a_missing_mode():
    SaveConfig({}).get_save_config(EVAL).save_interval = 1
    assert due(SaveConfig({}), EVAL) == [0, 500, 1000]


def test_flat_arguments_give_four_independent_modes():
    config = SaveConfig(save_interval=2, save_steps=iter([3]))
    config.get_save_config(TRAIN).save_steps.append(1)
    assert due(config, TRAIN, 4) == [0, 1, 2, 3]
    assert due(config, GLOBAL, 4) == [0, 2, 3]


def test_flat_arguments_beside_a_mode_dict_warn():
    with pytest.warns(TeventWarning, match="ignores save_interval"):
        config = SaveConfig({TRAIN: SaveConfigMode(2)}, save_interval=7)
    assert config == SaveConfig({TRAIN: SaveConfigMode(2)})


def test_flat_fields_apply_to_all_modes():
    config = SaveConfig({TRAIN: SaveConfigMode(2)})
    with pytest.raises(SMDebugValueError, match="differs between modes"):
        _ = config.save_interval
    config.save_interval = 5
    config.start_step = 1
    config.end_step = 11
    config.save_steps = iter([1])
    config.save_steps.append(2)
    config.save_steps += [3]
    assert config == SaveConfig(None, 5, 1, 11, [1, 2, 3])
    assert (config.save_interval, config.save_steps) == (5, [1, 2, 3])


def test_listed_steps_follow_edits():
    schedule = SaveConfigMode(save_steps=[1])
    assert not schedule.should_save_step(2)
    schedule.save_steps[0] = "2"
    assert schedule.should_save_step(2)
    assert not schedule.should_save_step(1)


def test_filled_from_takes_modes_but_not_fields():
    own, parent = SaveConfig({TRAIN: SaveConfigMode(start_step=1)}), SaveConfig(save_interval=3)
    filled = filled_from(own, parent)
    assert due(filled, TRAIN) == [500, 1000]
    assert due(filled, EVAL, 7) == [0, 3, 6]
    filled.save_interval = 1
    assert own == SaveConfig({TRAIN: SaveConfigMode(start_step=1)})
    assert parent == SaveConfig(save_interval=3)


def test_conversion_keeps_the_given_objects():
    config, schedule = SaveConfig(), SaveConfigMode()
    lone, by_mode = as_save_config(schedule, "own"), as_save_config({EVAL: schedule}, "own")
    schedule.save_interval = 2
    assert as_save_config(config, "own") is config
    assert lone == SaveConfig(save_interval=2)
    assert by_mode == SaveConfig({EVAL: SaveConfigMode(2)})
    assert as_save_config(None, "own") == SaveConfig()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: SaveConfig(100), SMDebugTypeError, "by keyword"),
        (lambda: as_save_config(100, "own"), SMDebugTypeError, "not 100"),
        (lambda: SaveConfig({TRAIN: 5}), SMDebugTypeError, "TRAIN must be a SaveConfigMode"),
        (lambda: SaveConfig({"train": SaveConfigMode()}), SMDebugValueError, "mean 'TRAIN'"),
        (lambda: SaveConfig().set_save_config(EVAL, 5), SMDebugTypeError, "not 5"),
        (lambda: SaveConfig().should_save_step("eval", 0), SMDebugValueError, "mean 'EVAL'"),
        (lambda: SaveConfig.from_json("[]"), SMDebugTypeError, "must be a dict"),
    ],
)
def test_wrong_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(
    "config",
    [
        SaveConfigMode(2, 1, 9, [4]),
        SaveConfig(),
        SaveConfig({}),
        SaveConfig({EVAL: SaveConfigMode(3)}),
    ],
)
def test_json_round_trip(config):
    assert type(config).from_json(config.to_json()) == config


def test_from_dict_fills_fields_from_default_values():
    config = SaveConfig.from_dict({TRAIN: {"start_step": 1}, "EVAL": None}, {"save_interval": 7})
    assert config == SaveConfig({TRAIN: SaveConfigMode(7, 1)})
