"""Which steps are saved."""

from __future__ import annotations

import copy
import json
import warnings
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, Generic, TypeVar, cast

from tevent.config import _validators
from tevent.config._modes import ModeKeys, checked_mode, str_to_mode_keys
from tevent.config._snapshot import Setting, WatchedDict, WatchedList
from tevent.exceptions import SMDebugTypeError, SMDebugValueError, TeventWarning

__all__ = ["DEFAULT_SAVE_INTERVAL", "SCHEDULE_FIELDS", "SaveConfig", "SaveConfigMode"]

DEFAULT_SAVE_INTERVAL = 500
SCHEDULE_FIELDS = ("save_interval", "start_step", "end_step", "save_steps")

_T = TypeVar("_T")


class _StepList(WatchedList[int]):
    """Listed steps, with a set of them for constant-time lookup."""

    @cached_property
    def members(self) -> frozenset[int]:
        return frozenset(self)

    def _edited(self) -> None:
        self.__dict__.pop("members", None)
        super()._edited()


def _interval(value: object, name: str) -> int:
    return (
        DEFAULT_SAVE_INTERVAL if value is None else _validators.whole_number(value, name, least=1)
    )


def _start(value: object, name: str) -> int:
    return 0 if value is None else _validators.whole_number(value, name)


def _end(value: object, name: str) -> int | None:
    return None if value is None else _validators.whole_number(value, name)


def _listed_step(value: object) -> int:
    return _validators.whole_number(value, "each of save_steps")


def _steps(value: object, name: str) -> _StepList:
    return _StepList(_validators.listed(value), _listed_step)


class SaveConfigMode:
    """The schedule of one mode.

    A step is due if it is in `save_steps`, or if it is a multiple of `save_interval` (default
    500) and `start_step <= step < end_step`.
    """

    save_interval = Setting(_interval)
    start_step = Setting(_start)
    end_step = Setting(_end)
    save_steps = Setting(_steps)

    def __init__(
        self,
        save_interval: int | str | None = None,
        start_step: int | str | None = None,
        end_step: int | str | None = None,
        save_steps: Iterable[int] | str | None = None,
    ) -> None:
        self.save_interval = save_interval
        self.start_step = start_step
        self.end_step = end_step
        self.save_steps = save_steps

    def should_save_step(self, step_num: int) -> bool:
        return step_num in self.save_steps.members or (
            step_num % self.save_interval == 0
            and step_num >= self.start_step
            and (self.end_step is None or step_num < self.end_step)
        )

    def to_json_dict(self) -> dict[str, Any]:
        return {
            "save_interval": self.save_interval,
            "start_step": self.start_step,
            "end_step": self.end_step,
            "save_steps": list(self.save_steps),
        }

    def to_json(self) -> str:
        return json.dumps(self.to_json_dict())

    @classmethod
    def from_dict(
        cls, params: Mapping[str, Any], default_values: Mapping[str, Any] | None = None
    ) -> SaveConfigMode:
        """Absent fields come from `default_values`. Unknown keys are ignored."""
        fields = {**(default_values or {}), **_validators.mapping(params, "a mode's schedule")}
        return cls(**{name: fields.get(name) for name in SCHEDULE_FIELDS})

    @classmethod
    def from_json(cls, json_str: str) -> SaveConfigMode:
        return cls.from_dict(json.loads(json_str))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, SaveConfigMode):
            return NotImplemented
        return self.to_json_dict() == other.to_json_dict()

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in self.to_json_dict().items())
        return f"SaveConfigMode({fields})"


_DEFAULT_SCHEDULE = SaveConfigMode()  # never handed out, so never edited


def _check_mode_entry(mode: object, schedule: object) -> None:
    name = checked_mode(mode).name
    if not isinstance(schedule, SaveConfigMode):
        raise SMDebugTypeError(f"the schedule of {name} must be a SaveConfigMode, not {schedule!r}")


def _mode_schedules(value: object, name: str) -> dict[ModeKeys, SaveConfigMode]:
    if value is None:
        value = {mode: SaveConfigMode() for mode in ModeKeys}
    if not isinstance(value, Mapping):
        raise SMDebugTypeError(
            f"{name} must be a dict from mode to SaveConfigMode, not {value!r}; "
            "give save_interval and the other fields by keyword"
        )
    given = {mode: schedule for mode, schedule in value.items() if schedule is not None}
    return WatchedDict(given, _check_mode_entry)


class _StepsOfAllModes(WatchedList[int]):
    """What `SaveConfig.save_steps` returns: editing it in place edits every mode."""

    config: SaveConfig | None = None

    def _edited(self) -> None:
        if self.config is not None:
            self.config.save_steps = self


class _FieldOfAllModes(Generic[_T]):
    """A schedule field that is set in all four modes, and can be read while they agree."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, config: SaveConfig | None, owner: type | None = None) -> _T:
        return cast("_T", self if config is None else self._shared_value(config))

    def _shared_value(self, config: SaveConfig) -> object:
        first, *others = (getattr(config.get_save_config(mode), self._name) for mode in ModeKeys)
        if any(other != first for other in others):
            raise SMDebugValueError(
                f"{self._name} differs between modes; use get_save_config(mode).{self._name}"
            )
        if not isinstance(first, list):
            return first
        steps = _StepsOfAllModes(first, _listed_step)
        steps.config = config
        return steps

    def __set__(self, config: SaveConfig, value: object) -> None:
        # Read once, first: a refused value must add no mode, and a generator runs only once.
        checked = getattr(SaveConfigMode.from_dict({self._name: value}), self._name)
        for mode in ModeKeys:
            schedule = config.mode_save_configs.setdefault(mode, SaveConfigMode())
            setattr(schedule, self._name, checked)


class SaveConfig:
    """A schedule for each mode: one for all, from the flat arguments, or a dict of them.

    `mode_save_configs` holds only the modes that were given. A collection takes the others from
    its hook, and a hook from the library's default.
    """

    mode_save_configs = Setting(_mode_schedules)
    save_interval = _FieldOfAllModes[int]()
    start_step = _FieldOfAllModes[int]()
    end_step = _FieldOfAllModes[int | None]()
    save_steps = _FieldOfAllModes[list[int]]()

    def __init__(
        self,
        mode_save_configs: Mapping[ModeKeys, SaveConfigMode | None] | None = None,
        save_interval: int | str | None = None,
        start_step: int | str | None = None,
        end_step: int | str | None = None,
        save_steps: Iterable[int] | str | None = None,
    ) -> None:
        flat = (save_interval, start_step, end_step, save_steps)
        if mode_save_configs is None:
            schedule = SaveConfigMode(*flat)
            self.mode_save_configs = {mode: copy.deepcopy(schedule) for mode in ModeKeys}
            return
        self.mode_save_configs = mode_save_configs
        ignored = [n for n, value in zip(SCHEDULE_FIELDS, flat, strict=True) if value is not None]
        if ignored:
            warnings.warn(
                f"SaveConfig ignores {', '.join(ignored)} when mode_save_configs is given",
                TeventWarning,
                stacklevel=2,
            )

    @classmethod
    def coerce(cls, value: object) -> SaveConfig:
        """A SaveConfig from itself, a mode dict, or one SaveConfigMode for all modes.

        The objects given are used, not copied, so that later edits to them count.
        """
        if isinstance(value, SaveConfig):
            return value
        if isinstance(value, SaveConfigMode):
            return cls(dict.fromkeys(ModeKeys, value))
        if isinstance(value, Mapping):
            return cls(value)
        raise SMDebugTypeError(
            "save_config must be a SaveConfig, a SaveConfigMode or a dict from mode to "
            f"SaveConfigMode, not {value!r}"
        )

    @classmethod
    def parse(cls, obj: object) -> SaveConfig:
        """Like `coerce`, and None gives the default schedule."""
        return cls() if obj is None else cls.coerce(obj)

    def should_save_step(self, mode: ModeKeys, step_num: int) -> bool:
        """Whether step `step_num`, counted within `mode`, is due."""
        schedule = self.mode_save_configs.get(mode)
        if schedule is None:
            checked_mode(mode)
            schedule = _DEFAULT_SCHEDULE
        return schedule.should_save_step(step_num)

    def get_save_config(self, mode: ModeKeys) -> SaveConfigMode:
        """The mode's schedule; for a mode that was not given, a detached default one."""
        return self.mode_save_configs.get(checked_mode(mode)) or SaveConfigMode()

    def set_save_config(self, mode: ModeKeys, save_config_mode: SaveConfigMode) -> None:
        self.mode_save_configs[mode] = save_config_mode

    def filled_from(self, parent: SaveConfig) -> SaveConfig:
        """An independent copy whose missing modes come from `parent`."""
        schedules = {**parent.mode_save_configs, **self.mode_save_configs}
        return SaveConfig({mode: copy.deepcopy(schedule) for mode, schedule in schedules.items()})

    def to_json_dict(self) -> dict[str, Any]:
        given = self.mode_save_configs
        return {mode.name: given[mode].to_json_dict() for mode in ModeKeys if mode in given}

    def to_json(self) -> str:
        return json.dumps(self.to_json_dict())

    @classmethod
    def from_dict(
        cls, params: Mapping[Any, Any], default_values: Mapping[str, Any] | None = None
    ) -> SaveConfig:
        """`params` maps modes, or their names, to what `SaveConfigMode.from_dict` takes."""
        schedules = {}
        for key, fields in _validators.mapping(params, "save_config").items():
            mode = key if isinstance(key, ModeKeys) else str_to_mode_keys(key)
            if fields is not None:
                schedules[mode] = SaveConfigMode.from_dict(fields, default_values)
        return cls(schedules)

    @classmethod
    def from_json(cls, json_str: str) -> SaveConfig:
        return cls.from_dict(json.loads(json_str))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, SaveConfig):
            return NotImplemented
        return self.mode_save_configs == other.mode_save_configs

    def __repr__(self) -> str:
        modes = ", ".join(f"{mode}: {given!r}" for mode, given in self.mode_save_configs.items())
        return f"SaveConfig({{{modes}}})"
