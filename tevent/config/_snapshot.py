"""Notices edits to configuration objects, so that a hook can poll one number for them.

Building, copying or reading an object is not an edit. The clock moves after an edit has been
made, so a reader that notes `clock.count` before it reads the objects misses nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Generic, SupportsIndex, TypeVar

__all__ = ["Setting", "WatchedDict", "WatchedList", "WatchedSet", "clock"]

_T = TypeVar("_T")
_K = TypeVar("_K")
_Class = TypeVar("_Class", bound=type)


class _Clock:
    __slots__ = ("count",)

    def __init__(self) -> None:
        self.count = 0


clock = _Clock()


class Setting(Generic[_T]):
    """An attribute that holds `convert(value, attribute_name)` of whatever is assigned to it."""

    def __init__(self, convert: Callable[[Any, str], _T]) -> None:
        self._convert = convert

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __set__(self, instance: object, value: object) -> None:
        attributes = instance.__dict__
        is_edit = self._name in attributes
        attributes[self._name] = self._convert(value, self._name)
        if is_edit:
            clock.count += 1

    if TYPE_CHECKING:
        # Without __get__, Python reads the instance's dict directly, which is much faster.
        def __get__(self, instance: object, owner: type | None = None) -> _T: ...


def _edited_by(*method_names: str) -> Callable[[_Class], _Class]:
    """Makes each named method of the class call `_edited` when it is done."""

    def reporting(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            try:
                return method(self, *args, **kwargs)
            finally:  # a failed sort may have moved items
                self._edited()

        return call

    def decorate(cls: _Class) -> _Class:
        for name in method_names:
            setattr(cls, name, reporting(getattr(cls, name)))
        return cls

    return decorate


class _Watched:
    def _edited(self) -> None:
        clock.count += 1


def _unchecked(item: Any) -> Any:
    return item


def _checked_items(items: Iterable[Any], check: Callable[[Any], _T]) -> list[_T]:
    """A bare string is one item, never its letters."""
    return [check(items)] if isinstance(items, str) else [check(item) for item in items]


@_edited_by("append", "extend", "insert", "__setitem__", "__iadd__")
@_edited_by("clear", "pop", "remove", "reverse", "sort", "__delitem__", "__imul__")
class WatchedList(_Watched, list[_T]):
    """A list whose edits move the clock. Every new item passes through `check`."""

    def __init__(self, items: Iterable[Any] = (), check: Callable[[Any], _T] = _unchecked) -> None:
        super().__init__(_checked_items(items, check))
        self._check = check

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (list(self), self._check)

    def append(self, item: _T, /) -> None:
        super().append(self._check(item))

    def extend(self, items: Iterable[_T], /) -> None:
        super().extend(_checked_items(items, self._check))

    def insert(self, index: SupportsIndex, item: _T, /) -> None:
        super().insert(index, self._check(item))

    def __setitem__(self, index: SupportsIndex | slice, value: Any, /) -> None:
        if isinstance(index, slice):
            super().__setitem__(index, _checked_items(value, self._check))
        else:
            super().__setitem__(index, self._check(value))

    if not TYPE_CHECKING:  # keeps the signature of list's own

        def __iadd__(self, items):
            return super().__iadd__(_checked_items(items, self._check))


@_edited_by("add", "update", "symmetric_difference_update", "__ior__", "__ixor__")
@_edited_by("clear", "discard", "pop", "remove")
@_edited_by("difference_update", "intersection_update", "__iand__", "__isub__")
class WatchedSet(_Watched, set[_T]):
    """A set whose edits move the clock. Every new item passes through `check`."""

    def __init__(self, items: Iterable[Any] = (), check: Callable[[Any], _T] = _unchecked) -> None:
        super().__init__(_checked_items(items, check))
        self._check = check

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (list(self), self._check)

    def __repr__(self) -> str:
        return repr(set(self))

    def add(self, item: _T, /) -> None:
        super().add(self._check(item))

    def update(self, *groups: Iterable[_T]) -> None:
        super().update(*[_checked_items(items, self._check) for items in groups])

    def symmetric_difference_update(self, items: Iterable[_T], /) -> None:
        super().symmetric_difference_update(_checked_items(items, self._check))

    if not TYPE_CHECKING:  # keeps the signatures of set's own

        def __ior__(self, items):
            return super().__ior__(set(_checked_items(items, self._check)))

        def __ixor__(self, items):
            return super().__ixor__(set(_checked_items(items, self._check)))


def _unchecked_entry(key: Any, value: Any) -> None:
    pass


@_edited_by("__setitem__", "update", "__ior__", "clear", "pop", "popitem", "__delitem__")
class WatchedDict(_Watched, dict[_K, _T]):
    """A dict whose edits move the clock. `check(key, value)` raises to refuse an entry."""

    def __init__(
        self,
        entries: Mapping[_K, _T] | Iterable[tuple[_K, _T]] = (),
        check: Callable[[Any, Any], None] = _unchecked_entry,
    ) -> None:
        self._check = check
        super().__init__(self._checked(dict(entries)))

    def _checked(self, entries: dict[_K, _T]) -> dict[_K, _T]:
        for key, value in entries.items():
            self._check(key, value)
        return entries

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (dict(self), self._check)

    def __setitem__(self, key: _K, value: _T, /) -> None:
        self._check(key, value)
        super().__setitem__(key, value)

    if not TYPE_CHECKING:  # keeps the signatures of dict's own

        def setdefault(self, key, default=None, /):
            if key not in self:
                self[key] = default
            return self[key]

        def update(self, entries=(), /, **named):
            super().update(self._checked(dict(entries, **named)))

        def __ior__(self, entries):
            return super().__ior__(self._checked(dict(entries)))
