"""Every error and warning that tevent raises."""

from __future__ import annotations

from enum import Enum
from typing import Any

__all__ = [
    "DamagedRunError",
    "DataLossError",
    "IndexReaderException",
    "InsufficientInformationForRuleInvocation",
    "InvalidCollectionConfiguration",
    "InvalidWorker",
    "MissingCollectionFiles",
    "NoMoreData",
    "NoMoreProfilerData",
    "RuleEvaluationConditionMet",
    "RunNotFound",
    "SMDebugCustomerError",
    "SMDebugError",
    "SMDebugNotImplementedError",
    "SMDebugRuntimeError",
    "SMDebugTypeError",
    "SMDebugValueError",
    "ShapeUnavailableForStep",
    "ShardsMissing",
    "StepNotYetAvailable",
    "StepUnavailable",
    "StopTraining",
    "StoreUnavailable",
    "TensorUnavailable",
    "TensorUnavailableForStep",
    "TeventWarning",
    "UnsupportedFormatVersion",
    "WaitTimeout",
]


class TeventWarning(UserWarning):
    """Something was skipped, ignored or lost, and the program goes on."""


class SMDebugError(Exception):
    """The base of all of tevent's errors. It keeps smdebug's name so that handlers keep working."""

    def __reduce__(self) -> tuple[Any, ...]:
        # Subclasses have their own signatures, so unpickling must not call __init__.
        return _rebuild, (type(self), self.args), self.__dict__


def _rebuild(cls: type[SMDebugError], args: tuple[Any, ...]) -> SMDebugError:
    error = cls.__new__(cls)
    error.args = args
    return error


def _at(step: int, mode: Enum) -> str:
    return f"step {step} of mode {getattr(mode, 'name', mode)}"


def _or_global(mode: Enum | None) -> Enum:
    from tevent.config._modes import ModeKeys  # config imports this module

    return ModeKeys.GLOBAL if mode is None else mode


class SMDebugCustomerError(SMDebugError):
    """For a user's own code to raise."""


class SMDebugTypeError(SMDebugError, TypeError):
    """An argument or a tensor has a type that tevent cannot use."""


class SMDebugValueError(SMDebugError, ValueError):
    """An argument has a value that tevent cannot use."""


class SMDebugRuntimeError(SMDebugError, RuntimeError):
    """The call is not possible in the present state of the hook or the run."""


class SMDebugNotImplementedError(SMDebugError, NotImplementedError):
    """The operation does not exist."""


class DataLossError(SMDebugRuntimeError):
    """Rows or values were recorded but could not be stored."""


class DamagedRunError(SMDebugRuntimeError):
    """Stored data is missing or differs from what was recorded."""


class StoreUnavailable(SMDebugRuntimeError, OSError):
    """The store cannot be reached, lacks the bucket, or refuses the credentials."""


class UnsupportedFormatVersion(SMDebugRuntimeError):
    """The run was written in a newer format than this tevent reads."""


class RunNotFound(SMDebugError, FileNotFoundError):
    """The path holds no run."""


class WaitTimeout(SMDebugError, TimeoutError):
    """A wait for steps ran out of time."""


class StepUnavailable(SMDebugError):
    """The step was not saved, and never will be."""

    def __init__(self, step: int, mode: Enum) -> None:
        super().__init__(f"nothing was saved at {_at(step, mode)}")
        self.step, self.mode = step, mode


class StepNotYetAvailable(SMDebugError):
    """The job may still save the step."""

    def __init__(self, step: int, mode: Enum) -> None:
        super().__init__(f"{_at(step, mode)} has not arrived yet")
        self.step, self.mode = step, mode


class NoMoreData(SMDebugError):
    """The job is over, and saved nothing at or after the step."""

    def __init__(self, step: int, mode: Enum, last_step: int) -> None:
        self.step, self.mode, self.last_step = step, mode, last_step
        self.msg = f"the run is over before {_at(step, mode)}; its last saved step is {last_step}"
        super().__init__(self.msg)


class NoMoreProfilerData(SMDebugError):
    """For rules written against smdebug's profiler; tevent itself never raises it."""

    def __init__(self, timestamp: float) -> None:
        self.timestamp = timestamp
        self.msg = f"there is no profiler data after {timestamp}"
        super().__init__(self.msg)


class TensorUnavailable(SMDebugError):
    """The run has no tensor of this name."""

    def __init__(self, tname: str, hint: str = "") -> None:
        super().__init__(f"no tensor named {tname!r} has been saved{hint}")
        self.tname = tname


class TensorUnavailableForStep(SMDebugError):
    """The step was saved without this tensor, or without its values (`has_reductions`)."""

    def __init__(
        self, tname: str, step: int, mode: Enum | None = None, has_reductions: bool = False
    ) -> None:
        self.tname, self.step, self.mode = tname, step, _or_global(mode)
        self.has_reductions = has_reductions
        where = _at(step, self.mode)
        super().__init__(
            f"only statistics of {tname!r} were kept at {where}; "
            "ReductionConfig(save_raw_tensor=True) keeps its values too"
            if has_reductions
            else f"{tname!r} was not saved at {where}"
        )


class ShardsMissing(TensorUnavailableForStep):
    """The saved parts of a distributed tensor do not cover it."""

    def __init__(self, tname: str, step: int, mode: Enum | None = None) -> None:
        super().__init__(tname, step, mode)
        self.args = (
            f"only some shards of {tname!r} were saved at {_at(step, self.mode)}; "
            "include_workers='all' saves every rank's, and worker= reads one",
        )


class ShapeUnavailableForStep(SMDebugError):
    """The step was saved without this tensor."""

    def __init__(self, tname: str, step: int, mode: Enum | None = None) -> None:
        self.tname, self.step, self.mode = tname, step, _or_global(mode)
        super().__init__(f"no shape of {tname!r} was saved at {_at(step, self.mode)}")


class InvalidWorker(SMDebugError):
    """The worker did not save what was asked for."""

    def __init__(self, worker: str, hint: str = "") -> None:
        super().__init__(f"worker {worker!r} has no data here{hint}")
        self.worker = worker


class InvalidCollectionConfiguration(SMDebugError):
    """A collection selects nothing, which most often means that its name is misspelt."""

    def __init__(self, c_name: str, hint: str = "") -> None:
        super().__init__(
            f"collection {c_name!r} is not built in, and has no include_regex or tensor names{hint}"
        )
        self.c_name = c_name


class MissingCollectionFiles(SMDebugError):
    """For handlers written against smdebug; a tevent run always holds its collections."""

    def __init__(self) -> None:
        super().__init__("the run ended without writing its collections")


class IndexReaderException(SMDebugError):
    """For handlers written against smdebug; tevent has no index files."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.message = message


class RuleEvaluationConditionMet(SMDebugError):
    """A rule fired."""

    def __init__(self, rule_name: str, step: int, end_of_rule: bool = False) -> None:
        super().__init__(f"rule {rule_name} fired at step {step}")
        self.rule_name, self.step, self.end_of_rule = rule_name, step, end_of_rule


class StopTraining(SMDebugError):
    """A rule has asked the job to stop. `step` is the last one, and all of it is stored."""

    def __init__(self, reason: str, step: int) -> None:
        super().__init__(f"training was stopped after step {step}: {reason}")
        self.reason, self.step = reason, step


class InsufficientInformationForRuleInvocation(SMDebugError):
    """A rule lacks the data that it needs."""

    def __init__(self, rule_name: str, message: str) -> None:
        super().__init__(f"rule {rule_name} cannot be evaluated: {message}")
        self.rule_name, self.message = rule_name, message
