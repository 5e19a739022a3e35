"""Which steps are saved."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from tevent.config import _validators
from tevent.config._modes import ModeKeys, checked_mode
from tevent.config._snapshot import Config, Setting, SettingDict, SettingList
from tevent.config._validators import Validator, count, listed, mapping, whole_number
from tevent.exceptions import SMDebugTypeError, SMDebugValueError, TeventWarning

DEFAULT_SAVE_INTERVAL = 500


class _StepList(SettingList[int]):
    """The list `save_steps`, which may be too long to search at each step."""

    config: SaveConfig | SaveConfigMode | None = None
    """The config that must be assigned this list again if it is edited."""

    @functools.cached_property
    def members(self) -> frozenset[int]:
        return frozenset(_steps(self, "save_steps"))

    def edited(self) -> None:
        vars(self).pop("members", None)
        super().edited()
        if self.config:
            self.config.save_steps = self


def _steps(value: object, name: str) -> _StepList:
    return _StepList(
        step if type(step) is int and step >= 0 else whole_number(step, f"each of {name}")
        for step in listed(value)
    )


def _or(default: int | None, validate: Validator) -> Validator:
    return lambda value, name: default if value is None else validate(value, name)


SCHEDULE_FIELDS: dict[str, Validator] = {
    "save_interval": _or(DEFAULT_SAVE_INTERVAL, count),
    "start_step": _or(0, whole_number),
    "end_step": _or(None, whole_number),
    "save_steps": _steps,
}


class SaveConfigMode(Config):
    """The steps to save in one mode.

    A step is due if it is in `save_steps`, or if it is a multiple of `save_interval` and
    `start_step <= step < end_step`. Each argument is also an attribute, which may be edited at any
    time.

    Args:
        save_interval: 1 or more. None means 500.
        start_step: The first step that the interval may select. None means 0.
        end_step: The interval selects only steps below it, so 0 switches it off. None means no end.
        save_steps: Further steps to save.

    Raises:
        SMDebugValueError: A value is no whole number, or is too small.

    Example:
        >>> schedule = SaveConfigMode(save_interval=4, end_step=9, save_steps=[1])
        >>> [step for step in range(20) if schedule.should_save_step(step)]
        [0, 1, 4, 8]
    """

    save_interval = Setting[int](SCHEDULE_FIELDS["save_interval"])
    start_step = Setting[int](SCHEDULE_FIELDS["start_step"])
    end_step = Setting[int | None](SCHEDULE_FIELDS["end_step"])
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

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        if place := vars(self).pop("_place", None):  # see SaveConfig.get_save_config
            config, mode = place
            config.set_save_config(mode, self)

    def should_save_step(self, step_num: int) -> bool:
        """Returns whether a step is due.

        Args:
            step_num: The step, counted within its mode.
        """
        return step_num in self.save_steps.members or (
            step_num % self.save_interval == 0
            and step_num >= self.start_step
            and (self.end_step is None or step_num < self.end_step)
        )

    def to_json_dict(self) -> dict[str, Any]:
        """Returns the four fields as a dict, which `from_dict` reads back."""
        return {**super().to_json_dict(), "save_steps": list(self.save_steps)}

    @classmethod
    def from_dict(
        cls, params: Mapping[str, Any], default_values: Mapping[str, Any] | None = None
    ) -> SaveConfigMode:
        """Builds one from a dict.

        Args:
            params: The constructor's arguments. Unknown keys are ignored.
            default_values: The same, for those that `params` lacks.

        Example:
            >>> SaveConfigMode.from_dict({"start_step": "2"}, {"save_interval": 10})
            SaveConfigMode(save_interval=10, start_step=2, end_step=None, save_steps=[])
        """
        fields = {**(default_values or {}), **mapping(params, "a mode's schedule")}
        return cls(**{name: fields.get(name) for name in SCHEDULE_FIELDS})


def _mode_schedule(mode: object, schedule: object) -> SaveConfigMode:
    name = checked_mode(mode).name
    if not isinstance(schedule, SaveConfigMode):
        raise SMDebugTypeError(f"the schedule of {name} must be a SaveConfigMode, not {schedule!r}")
    return schedule


def _mode_schedules(value: object, name: str) -> dict[ModeKeys, SaveConfigMode]:
    if value is None:
        return SettingDict({mode: SaveConfigMode() for mode in ModeKeys})
    if not isinstance(value, Mapping):
        raise SMDebugTypeError(
            f"{name} must be a dict from mode to SaveConfigMode, not {value!r}; "
            "give save_interval and the other fields by keyword"
        )
    given = {mode: _mode_schedule(mode, own) for mode, own in value.items() if own is not None}
    return SettingDict(given)


def _field_of_all_modes(name: str) -> Any:
    """A property that sets a field in all four modes, and can be read while they agree."""

    def read(self: SaveConfig) -> Any:
        """The value that all four modes have. Setting it sets it in each of them."""
        value, *others = (getattr(self.get_save_config(mode), name) for mode in ModeKeys)
        if any(other != value for other in others):
            raise SMDebugValueError(
                f"{name} differs between modes; use get_save_config(mode).{name}"
            )
        if isinstance(value, _StepList):
            value = _StepList(value)
            value.config = self
        return value

    def write(self: SaveConfig, value: object) -> None:
        # Validate first and once: a refused value must add no mode, and a generator runs only once.
        value = SCHEDULE_FIELDS[name](value, name)
        for mode in ModeKeys:
            setattr(self.mode_save_configs.setdefault(mode, SaveConfigMode()), name, value)

    return property(read, write)


class SaveConfig(Config):
    """The steps to save, with a schedule for each mode.

    Each argument is also an attribute, which may be edited at any time. Setting one of the last
    four sets it in all modes. Reading one raises `SMDebugValueError` if the modes differ in it.

    Args:
        mode_save_configs: A `SaveConfigMode` for each mode. A collection takes the missing modes
            from its hook, and a hook saves every 500th step in them. If this is given, the other
            arguments are ignored with a warning.
        save_interval: As in `SaveConfigMode`, for all modes.
        start_step: As in `SaveConfigMode`, for all modes.
        end_step: As in `SaveConfigMode`, for all modes.
        save_steps: As in `SaveConfigMode`, for all modes.

    Example:
        >>> config = SaveConfig(save_interval=100)
        >>> config.get_save_config(ModeKeys.EVAL).save_interval = 10
        >>> config.should_save_step(ModeKeys.EVAL, 20), config.should_save_step(ModeKeys.TRAIN, 20)
        (True, False)
    """

    mode_save_configs = Setting(_mode_schedules)
    save_interval: int = _field_of_all_modes("save_interval")
    start_step: int = _field_of_all_modes("start_step")
    end_step: int | None = _field_of_all_modes("end_step")
    save_steps: list[int] = _field_of_all_modes("save_steps")

    def __init__(
        self,
        mode_save_configs: Mapping[ModeKeys, SaveConfigMode | None] | None = None,
        save_interval: int | str | None = None,
        start_step: int | str | None = None,
        end_step: int | str | None = None,
        save_steps: Iterable[int] | str | None = None,
    ) -> None:
        self.mode_save_configs = mode_save_configs
        flat = zip(SCHEDULE_FIELDS, (save_interval, start_step, end_step, save_steps), strict=True)
        given = {name: value for name, value in flat if value is not None}
        if mode_save_configs is None:
            for name, value in given.items():
                setattr(self, name, value)
        elif given:
            message = f"SaveConfig ignores {', '.join(given)} when mode_save_configs is given"
            warnings.warn(message, TeventWarning, stacklevel=2)

    def should_save_step(self, mode: ModeKeys, step_num: int) -> bool:
        """Returns whether a step is due.

        Args:
            mode: The step's mode.
            step_num: The step, counted within that mode.
        """
        return self.get_save_config(mode).should_save_step(step_num)

    def get_save_config(self, mode: ModeKeys) -> SaveConfigMode:
        """Returns a mode's schedule.

        Args:
            mode: The mode. If it has no schedule here, the result is a new default one, which
                becomes the mode's own once it is edited.
        """
        schedule = self.mode_save_configs.get(checked_mode(mode))
        if schedule is None:
            schedule = SaveConfigMode()
            schedule.save_steps.config = schedule
            vars(schedule)["_place"] = self, mode
        return schedule

    def set_save_config(self, mode: ModeKeys, save_config_mode: SaveConfigMode) -> None:
        """Adds or replaces a mode's schedule.

        Args:
            mode: The mode.
            save_config_mode: Its schedule. It is not copied, so later edits to it count.
        """
        self.mode_save_configs[mode] = _mode_schedule(mode, save_config_mode)

    def to_json_dict(self) -> dict[str, Any]:
        """Returns each mode's schedule under the mode's name, which `from_dict` reads back."""
        given = self.mode_save_configs
        return {mode.name: given[mode].to_json_dict() for mode in ModeKeys if mode in given}

    @classmethod
    def from_dict(
        cls, params: Mapping[Any, Any], default_values: Mapping[str, Any] | None = None
    ) -> SaveConfig:
        """Builds one from a dict.

        Args:
            params: For each mode, or its name, the arguments of a `SaveConfigMode`.
            default_values: Arguments for those modes of `params` that lack them.

        Example:
            >>> config = SaveConfig.from_dict({"eval": {"save_interval": 10}})
            >>> config.get_save_config(ModeKeys.EVAL).save_interval
            10
        """
        schedules = {
            _validators.mode(key, "a mode"): SaveConfigMode.from_dict(fields, default_values)
            for key, fields in mapping(params, "save_config").items()
            if fields is not None
        }
        return cls(schedules)

    @classmethod
    def parse(cls, obj: object) -> SaveConfig:
        """Builds one from any of the forms that a hook takes.

        Args:
            obj: A `SaveConfig`, a `SaveConfigMode`, a dict by mode, or None.

        Example:
            >>> SaveConfig.parse(SaveConfigMode(save_interval=10)).save_interval
            10
        """
        return as_save_config(obj, "obj")


def as_save_config(value: object, name: str) -> SaveConfig:
    """A SaveConfig from itself, a dict by mode, one SaveConfigMode for all modes, or None.

    The objects given are used, not copied, so that later edits to them count.
    """
    if isinstance(value, SaveConfig):
        return value
    if isinstance(value, SaveConfigMode):
        return SaveConfig(dict.fromkeys(ModeKeys, value))
    if isinstance(value, Mapping) and value and all(isinstance(v, Mapping) for v in value.values()):
        return SaveConfig.from_dict(value)
    if isinstance(value, Mapping | None):
        return SaveConfig(value)
    raise SMDebugTypeError(
        f"{name} must be a SaveConfig, a SaveConfigMode or a dict from mode to "
        f"SaveConfigMode, not {value!r}"
    )


class _OwnSchedule(SaveConfigMode):
    """Stands for a schedule whose `should_save_step` a script has replaced."""

    def __init__(self, fields: SaveConfigMode, is_due: Callable[[int], bool]) -> None:
        super().__init__(*(getattr(fields, name) for name in SCHEDULE_FIELDS))
        self._is_due = is_due

    def should_save_step(self, step_num: int) -> bool:
        return self._is_due(step_num)

    def __eq__(self, other: object) -> bool:
        return self is other


def schedule_key(schedule: SaveConfigMode) -> object:
    """A hashable value that is equal only for schedules that select the same steps."""
    if isinstance(schedule, _OwnSchedule):
        return id(schedule)
    steps = schedule.save_steps.members
    return schedule.save_interval, schedule.start_step, schedule.end_step, steps


def _is_replaced(config: SaveConfig | SaveConfigMode, kind: type[Any]) -> bool:
    return getattr(config.should_save_step, "__func__", None) is not kind.should_save_step


def _copy_of_mode(config: SaveConfig, mode: ModeKeys) -> SaveConfigMode:
    schedule = config.get_save_config(mode)
    if _is_replaced(config, SaveConfig):
        return _OwnSchedule(schedule, functools.partial(config.should_save_step, mode))
    if _is_replaced(schedule, SaveConfigMode):
        return _OwnSchedule(schedule, schedule.should_save_step)
    return SaveConfigMode(*(getattr(schedule, name) for name in SCHEDULE_FIELDS))


def filled_from(own: SaveConfig | None, parent: SaveConfig) -> SaveConfig:
    """An independent copy of `own`, whose missing modes come from `parent`. Without `own` it may
    be `parent` itself, since a long `save_steps` is slow to copy."""
    if own is None:
        is_plain = not any(
            _is_replaced(m, SaveConfigMode) for m in parent.mode_save_configs.values()
        )
        if is_plain and not _is_replaced(parent, SaveConfig):
            return parent
        own = parent
    sources = {
        mode: config
        for config in (parent, own)
        for mode in (ModeKeys if _is_replaced(config, SaveConfig) else config.mode_save_configs)
    }
    return SaveConfig({mode: _copy_of_mode(config, mode) for mode, config in sources.items()})
