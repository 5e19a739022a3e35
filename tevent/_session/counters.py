"""A hook's step counters."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tevent.config._modes import ALLOWED_MODE_NAMES
from tevent.config._validators import step_number
from tevent.exceptions import SMDebugValueError

GLOBAL = "GLOBAL"


def counters_at(step: int, mode_steps: Mapping[str, int]) -> dict[str, int]:
    """The last step of each mode by its name, or -1. GLOBAL's is the global step."""
    return {**{mode: mode_steps.get(mode, -1) for mode in ALLOWED_MODE_NAMES}, GLOBAL: step}


def advanced(counters: dict[str, int], mode: str, step: int | None = None) -> dict[str, int]:
    """A new dict, since the writer may still hold the old one."""
    following = counters.copy()
    following[mode] += 1
    following[GLOBAL] = counters[GLOBAL] + 1 if step is None else step
    return following


def counters_before(step: int, counters: dict[str, int]) -> tuple[dict[str, int], bool]:
    """For a first step that the script chose, and whether they are exact. Going back, they are
    only known if every step was in one mode; else they are kept from repeating a number."""
    last = counters[GLOBAL]
    exact = step > last or step == 0 or all(count in (-1, last) for count in counters.values())
    earlier = {mode: min(count, step - 1) for mode, count in counters.items()}
    return {**earlier, GLOBAL: step - 1}, exact


def counters_of_state(state: Mapping[str, Any]) -> dict[str, int]:
    try:
        step, mode_steps = state["step"], dict(state["mode_steps"])
    except (KeyError, TypeError, ValueError):
        raise SMDebugValueError(
            f"expected what Hook.state_dict() returns, with 'step' and 'mode_steps', not {state!r}"
        ) from None
    return counters_at(
        step_number(step, "step", -1),
        {mode: step_number(count, f"the {mode} step", -1) for mode, count in mode_steps.items()},
    )
