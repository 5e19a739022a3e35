"""A hook's step counters."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tevent.config._modes import ALLOWED_MODE_NAMES
from tevent.config._validators import step_number
from tevent.exceptions import SMDebugValueError

GLOBAL, TRAIN, EVAL = "GLOBAL", "TRAIN", "EVAL"
TRAIN_STEP = "train_step"
"""The key, among the counters, of the number of training iterations that have updated."""


def counters_at(step: int, mode_steps: Mapping[str, int]) -> dict[str, int]:
    """The last step of each mode by its name, or -1. GLOBAL's is the global step.

    Where `mode_steps` has no count of iterations, each step that was no evaluation counts as one.
    """
    counters = {mode: mode_steps.get(mode, -1) for mode in ALLOWED_MODE_NAMES}
    trained = max(0, step - counters[EVAL] - counters["PREDICT"] - 1)
    return {**counters, GLOBAL: step, TRAIN_STEP: mode_steps.get(TRAIN_STEP, trained)}


def advanced(counters: dict[str, int], mode: str, step: int | None = None) -> dict[str, int]:
    """A new dict, since the writer may still hold the old one."""
    following = counters.copy()
    following[mode] += 1
    following[GLOBAL] = counters[GLOBAL] + 1 if step is None else step
    return following


def counters_before(step: int, counters: dict[str, int]) -> tuple[dict[str, int], bool]:
    """For a first step that the script chose, and whether they are exact. Going back, they are
    only known if every step was in one mode; else they are kept from repeating a number."""
    counters = counters.copy()
    last, trained = counters[GLOBAL], counters.pop(TRAIN_STEP)
    exact = step > last or step == 0 or all(count in (-1, last) for count in counters.values())
    earlier = {mode: min(count, step - 1) for mode, count in counters.items()}
    return {**earlier, GLOBAL: step - 1, TRAIN_STEP: max(0, trained + step - 1 - last)}, exact


def counters_of_state(state: Mapping[str, Any]) -> dict[str, int]:
    try:
        step, mode_steps = state["step"], dict(state["mode_steps"])
    except (KeyError, TypeError, ValueError):
        raise SMDebugValueError(
            f"expected what Hook.state_dict() returns, with 'step' and 'mode_steps', not {state!r}"
        ) from None
    if state.get(TRAIN_STEP) is not None:
        mode_steps[TRAIN_STEP] = state[TRAIN_STEP]
    return counters_at(
        step_number(step, "step", -1),
        {mode: step_number(count, f"the {mode} step", -1) for mode, count in mode_steps.items()},
    )
