"""The enum of modes. It stands alone because both `exceptions` and `config` need it."""

from enum import Enum


class ModeKeys(Enum):
    """A phase of the job. GLOBAL is the mode until one is set, and means "any" in queries.

    Example:
        >>> tevent.modes.TRAIN.name
        'TRAIN'
    """

    TRAIN = 1
    EVAL = 2
    PREDICT = 3
    GLOBAL = 4


def step_words(step: int, train_step: int | None) -> str:
    """A global step for a message. It leads with the number that the user's own log prints."""
    if train_step is None or train_step == step:
        return f"step {step}"
    return f"train step {train_step} (global step {step})"
