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
