"""Configuration objects, and the snapshot by which a hook notices that a script edited them."""

from __future__ import annotations

import json
import warnings
import weakref
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast

from tevent.config._spelling import did_you_mean
from tevent.exceptions import TeventWarning

_T = TypeVar("_T")
_Given = TypeVar("_Given")
_C = TypeVar("_C", bound="Config")

_WATCHERS = "_watchers"  # under this key, an object keeps the snapshots that hold it


class Setting(Generic[_T]):
    """An attribute that validates whatever is assigned to it."""

    def __init__(self, validate: Callable[[Any, str], _T], default: object = None) -> None:
        self.validate, self._default = validate, default

    def __set_name__(self, owner: Any, name: str) -> None:
        self._name = name
        owner._setting_by_name = {**_settings(owner), name: self}

    def __set__(self, instance: object, value: object) -> None:
        vars(instance)[self._name] = self.validate(value, self._name)
        mark_edited(instance)

    if TYPE_CHECKING:
        # Without __get__, Python reads the instance's dict directly, which is much faster.
        def __get__(self, instance: object, owner: type | None = None) -> _T: ...


class Field(Setting[_T], Generic[_T, _Given]):
    """A setting that is a field of a dataclass, whose constructor takes a `_Given` for it."""

    if TYPE_CHECKING:

        def __set__(self, instance: object, value: _Given) -> None: ...  # type: ignore[override]

    def __get__(self, instance: object, owner: type | None = None) -> _T:
        # A dataclass reads the default from the class.
        return cast("_T", self._default if instance is None else vars(instance)[self._name])


class _Watchers(weakref.WeakSet["Snapshot"]):
    """No snapshot holds a copy of the object, so a copy starts without any."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _Watchers, ()


class _Reporting:
    """A container that tells snapshots of its edits, and is printed and copied as a plain one."""

    def edited(self) -> None:
        mark_edited(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (cast(Any, self).copy(),)

    def __repr__(self) -> str:
        return repr(cast(Any, self).copy())


class SettingList(_Reporting, list[_T]):
    """`+=` and `extend` take a string as one item."""


class SettingSet(_Reporting, set[_T]):
    pass


class SettingDict(_Reporting, dict[_T, _Given]):
    pass


def _report(kind: type, always: str, if_resized: str) -> None:
    """Has the methods of these names tell of an edit: always, or if they change the length."""

    def reporting(name: str) -> Callable[..., Any]:
        method, extends = getattr(kind, name), name in ("extend", "__iadd__")
        is_always = name in always.split()

        def edit(items: Any, /, *args: Any, **kwargs: Any) -> Any:
            size = len(items)
            try:
                given = ([a] if extends and isinstance(a, str) else a for a in args)
                return method(items, *given, **kwargs)
            finally:
                if is_always or len(items) != size:
                    items.edited()

        return edit

    for name in f"{always} {if_resized}".split():
        setattr(kind, name, reporting(name))


_report(
    SettingList,
    "sort reverse __setitem__",
    "append extend insert pop remove clear __delitem__ __iadd__ __imul__",
)
_report(
    SettingSet,
    "symmetric_difference_update __ixor__",
    "add update pop remove discard clear difference_update intersection_update "
    "__ior__ __iand__ __isub__",
)
_report(SettingDict, "__setitem__ update __ior__", "setdefault pop popitem clear __delitem__")


def mark_edited(instance: object) -> None:
    """Makes every snapshot that holds `instance` report a change."""
    for snapshot in list(vars(instance).pop(_WATCHERS, ())):
        snapshot.was_edited = True


def _settings(holder: object) -> dict[str, Setting[Any]]:
    return getattr(holder, "_setting_by_name", {})


def _public(holder: object) -> list[str]:
    return [name for name in _settings(holder) if not name.startswith("_")]


class Config:
    """The base of the configuration classes, which are compared and printed by their settings."""

    def to_json_dict(self) -> dict[str, Any]:
        """Returns the settings as plain dicts, lists and numbers, which `from_dict` reads back."""
        return {name: getattr(self, name) for name in _settings(self)}

    def to_json(self) -> str:
        """Returns the settings as JSON text, which `from_json` reads back."""
        return json.dumps(self.to_json_dict())

    @classmethod
    def from_json(cls: type[_C], json_str: str) -> _C:
        """Builds an object from JSON text.

        Args:
            json_str: What `to_json` returned.

        Example:
            >>> from tevent import SaveConfig
            >>> SaveConfig.from_json(SaveConfig(save_interval=5).to_json()).save_interval
            5
        """
        return cls.from_dict(json.loads(json_str))

    if TYPE_CHECKING:

        @classmethod
        def from_dict(cls: type[_C], params: Mapping[str, Any]) -> _C: ...

    def __setattr__(self, name: str, value: object) -> None:
        kind = type(self)
        if (
            not (name.startswith("_") or name in _settings(self) or hasattr(kind, name))
            and kind.__module__[:7] == "tevent."
        ):
            message = f"a {kind.__name__} has no setting {name!r}, so assigning it has no effect"
            warnings.warn(message + did_you_mean(name, _public(self)), TeventWarning, stacklevel=2)
        super().__setattr__(name, value)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, type(self)):
            return NotImplemented
        return all(getattr(self, name) == getattr(other, name) for name in _settings(self))

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={getattr(self, name)!r}" for name in _public(self))
        return f"{type(self).__name__}({fields})"


class Snapshot:
    """The state of the settings of `root`, and of all the configuration objects that they hold.

    An assignment, or an edit of a list, set or dict that a setting holds, tells the snapshot.
    Taking a snapshot validates all containers, since such an edit is not checked when it is made. A
    snapshot without a root always reports a change.
    """

    def __init__(self, root: object = None) -> None:
        self.was_edited = root is None
        self._plain: list[Any] = []
        """The containers that tell of no edit, which a subclass may hold in place of a setting."""
        self._copies: list[Any] = []
        if root is not None:
            self._add(root)

    @property
    def tells_of_all(self) -> bool:
        """Whether `was_edited` alone shows every change."""
        return not self._plain

    def has_changed(self) -> bool:
        return self.was_edited or self._plain != self._copies

    def _add(self, instance: object) -> None:
        if _WATCHERS not in vars(instance):
            vars(instance)[_WATCHERS] = _Watchers()
        elif self in vars(instance)[_WATCHERS]:
            return
        vars(instance)[_WATCHERS].add(self)
        for name, setting in _settings(instance).items():
            value = getattr(instance, name)
            if isinstance(value, list | set | dict):
                valid = setting.validate(value.copy(), name)
                if valid != value:  # such as "MAX" for "max"; the script may still hold `value`
                    value.clear()
                    (value.extend if isinstance(value, list) else value.update)(valid)
                if isinstance(value, _Reporting):
                    self._add(value)
                else:
                    self._plain.append(value)
                    self._copies.append(value.copy())
            for item in list(value.values()) if isinstance(value, dict) else [value]:
                if _settings(item):
                    self._add(item)
