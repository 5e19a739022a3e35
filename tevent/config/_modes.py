"""Reads and checks modes."""

from __future__ import annotations

from tevent._modes import ModeKeys
from tevent.config._spelling import did_you_mean, quoted
from tevent.exceptions import SMDebugValueError

__all__ = ["ALLOWED_MODES", "ALLOWED_MODE_NAMES", "ModeKeys", "checked_mode", "str_to_mode_keys"]

ALLOWED_MODES = list(ModeKeys)
ALLOWED_MODE_NAMES = [mode.name for mode in ModeKeys]


def str_to_mode_keys(s: str) -> ModeKeys:
    """Returns the mode of a name.

    Args:
        s: The name, in any letter case.

    Raises:
        SMDebugValueError: No mode has that name.

    Example:
        >>> str_to_mode_keys("train")
        <ModeKeys.TRAIN: 1>
    """
    mode = ModeKeys.__members__.get(str(s).strip().upper())
    if mode is None:
        raise SMDebugValueError(f"{quoted(s)} is not a mode{did_you_mean(s, ALLOWED_MODE_NAMES)}")
    return mode


def checked_mode(value: object) -> ModeKeys:
    """`value`, if it is a member of ModeKeys."""
    if isinstance(value, ModeKeys):
        return value
    hint = did_you_mean(getattr(value, "name", value), ALLOWED_MODE_NAMES)
    raise SMDebugValueError(
        f"a mode must be a member of tevent.modes, such as modes.TRAIN, not {value!r}{hint}"
    )
