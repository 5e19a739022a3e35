"""Every error and warning that tevent raises. All errors derive from `SMDebugError`.

Example:
    >>> try:
    ...     raise TensorUnavailable("loss")
    ... except SMDebugError as error:
    ...     print(error)
    no tensor named 'loss' has been saved
"""

from __future__ import annotations

from typing import Any

from tevent._modes import ModeKeys, step_words


class TeventWarning(UserWarning):
    """Something was skipped, ignored or lost, and the program goes on.

    Example:
        >>> warnings.simplefilter("error", TeventWarning)
    """


class SMDebugError(Exception):
    """The base of all of tevent's errors. It keeps smdebug's name so that handlers keep working.

    Every subclass can be pickled, and keeps its constructor's arguments, other than `hint`, as
    attributes of the same names.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        # Subclasses have their own signatures, so unpickling must not call __init__.
        base = OSError if isinstance(self, OSError) else Exception  # they differ in memory layout
        return base.__new__, (type(self),), {**vars(self), "args": self.args}


def _at(step: int, mode: ModeKeys) -> str:
    return f"step {step} of mode {getattr(mode, 'name', mode)}"


class SMDebugTypeError(SMDebugError, TypeError):
    """An argument or a tensor has a type that tevent cannot use."""


class SMDebugValueError(SMDebugError, ValueError):
    """An argument has a value that tevent cannot use."""


class SMDebugRuntimeError(SMDebugError, RuntimeError):
    """The call is not possible in the present state of the hook or the run."""


class SMDebugNotImplementedError(SMDebugError, NotImplementedError):
    """smdebug has this operation, and tevent does not."""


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
    """The step was not saved, and never will be.

    Args:
        step: The step that was asked for.
        mode: The mode that counts `step`.

    Example:
        >>> print(StepUnavailable(3, tevent.modes.TRAIN))
        nothing was saved at step 3 of mode TRAIN
    """

    def __init__(self, step: int, mode: ModeKeys) -> None:
        super().__init__(f"nothing was saved at {_at(step, mode)}")
        self.step, self.mode = step, mode


class StepNotYetAvailable(SMDebugError):
    """The job may still save the step. `Trial.wait_for_steps` waits for it.

    Args:
        step: The step that was asked for.
        mode: The mode that counts `step`.

    Example:
        >>> print(StepNotYetAvailable(3, tevent.modes.TRAIN))
        step 3 of mode TRAIN has not arrived yet
    """

    def __init__(self, step: int, mode: ModeKeys) -> None:
        super().__init__(f"{_at(step, mode)} has not arrived yet")
        self.step, self.mode = step, mode


class NoMoreData(SMDebugError):
    """The job is over, and saved nothing at or after the step.

    This is how `invoke_rule` ends when it has no `end_step`. `msg` holds the message.

    Args:
        step: The step that was asked for.
        mode: The mode that counts `step` and `last_step`.
        last_step: The last saved step, or -1.

    Example:
        >>> print(NoMoreData(9, tevent.modes.GLOBAL, 8))
        the run is over before step 9 of mode GLOBAL; its last saved step is 8
    """

    def __init__(self, step: int, mode: ModeKeys, last_step: int) -> None:
        self.step, self.mode, self.last_step = step, mode, last_step
        self.msg = f"the run is over before {_at(step, mode)}; its last saved step is {last_step}"
        super().__init__(self.msg)


class TensorUnavailable(SMDebugError):
    """The run has no tensor of this name.

    Args:
        tname: The name that was asked for.
        hint: Text to add to the message, such as a similar name.

    Example:
        >>> TensorUnavailable("loss").tname
        'loss'
    """

    def __init__(self, tname: str, hint: str = "") -> None:
        super().__init__(f"no tensor named {tname!r} has been saved{hint}")
        self.tname = tname


class TensorUnavailableForStep(SMDebugError):
    """The step was saved without this tensor, or without its values.

    Args:
        tname: The tensor's name.
        step: The step that was asked for.
        mode: The mode that counts `step`. None means GLOBAL.
        has_reductions: Whether the tensor's statistics were saved, so only its values are missing.

    Example:
        >>> print(TensorUnavailableForStep("fc.weight", 3))
        'fc.weight' was not saved at step 3 of mode GLOBAL
    """

    def __init__(
        self, tname: str, step: int, mode: ModeKeys | None = None, has_reductions: bool = False
    ) -> None:
        self.tname, self.step, self.mode = tname, step, mode or ModeKeys.GLOBAL
        self.has_reductions = has_reductions
        where = _at(step, self.mode)
        super().__init__(
            f"only statistics of {tname!r} were kept at {where}; "
            "ReductionConfig(save_raw_tensor=True) keeps its values too"
            if has_reductions
            else f"{tname!r} was not saved at {where}"
        )


class ShardsMissing(TensorUnavailableForStep):
    """The saved parts of a distributed tensor do not cover it.

    Args:
        tname: The tensor's name.
        step: The step that was asked for.
        mode: The mode that counts `step`. None means GLOBAL.

    Example:
        >>> isinstance(ShardsMissing("fc.weight", 3), TensorUnavailableForStep)
        True
    """

    def __init__(self, tname: str, step: int, mode: ModeKeys | None = None) -> None:
        super().__init__(tname, step, mode)
        self.args = (
            f"only some shards of {tname!r} were saved at {_at(step, self.mode)}; "
            "every rank needs a hook on the same out_dir, and worker= reads one shard",
        )


class ShapeUnavailableForStep(SMDebugError):
    """A shape was asked for, and the step was saved without this tensor.

    Args:
        tname: The tensor's name.
        step: The step that was asked for.
        mode: The mode that counts `step`. None means GLOBAL.

    Example:
        >>> print(ShapeUnavailableForStep("fc.weight", 3))
        no shape of 'fc.weight' was saved at step 3 of mode GLOBAL
    """

    def __init__(self, tname: str, step: int, mode: ModeKeys | None = None) -> None:
        self.tname, self.step, self.mode = tname, step, mode or ModeKeys.GLOBAL
        super().__init__(f"no shape of {tname!r} was saved at {_at(step, self.mode)}")


class InvalidWorker(SMDebugError):
    """The worker did not save what was asked for.

    Args:
        worker: The worker's name.
        hint: Text to add to the message, such as the workers that did.

    Example:
        >>> print(InvalidWorker("worker_3"))
        worker 'worker_3' has no data here
    """

    def __init__(self, worker: str, hint: str = "") -> None:
        super().__init__(f"worker {worker!r} has no data here{hint}")
        self.worker = worker


class InvalidCollectionConfiguration(SMDebugError):
    """A collection selects nothing, which most often means that its name is misspelt.

    Args:
        c_name: The collection's name.
        hint: Text to add to the message, such as a similar name.

    Example:
        >>> InvalidCollectionConfiguration("wieghts").c_name
        'wieghts'
    """

    def __init__(self, c_name: str, hint: str = "") -> None:
        super().__init__(
            f"collection {c_name!r} is not built in, and has no include_regex or tensor names{hint}"
        )
        self.c_name = c_name


class MissingCollectionFiles(SMDebugError):
    """For handlers written against smdebug. tevent never raises it: a run holds its collections."""

    def __init__(self) -> None:
        super().__init__("the run ended without writing its collections")


class IndexReaderException(SMDebugError):
    """For handlers written against smdebug. tevent never raises it: a run has no index files.

    Args:
        message: What went wrong.
    """

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.message = message


class NoMoreProfilerData(SMDebugError):
    """For handlers written against smdebug. tevent has no profiler, and never raises it. A rule
    that does so ends `invoke_rule` without an error.

    Args:
        timestamp: The time from which there is no data.
    """

    def __init__(self, timestamp: float) -> None:
        super().__init__(f"there is no profiler data from the time {timestamp} on")
        self.timestamp = timestamp


class SMDebugCustomerError(SMDebugError):
    """For handlers written against smdebug. tevent never raises it."""


class RuleEvaluationConditionMet(SMDebugError):
    """A rule fired. `Rule.invoke` raises it, and so does `invoke_rule` with `raise_eval_cond`.

    Args:
        rule_name: The rule's name.
        step: The global step at which it fired.
        end_of_rule: Whether the rule is done. A custom rule sets it to be given no more steps.
        train_step: The training iterations that were complete when that step began, if known.

    Example:
        >>> print(RuleEvaluationConditionMet("LossSpike", 30))
        rule LossSpike fired at step 30
    """

    def __init__(
        self, rule_name: str, step: int, end_of_rule: bool = False, train_step: int | None = None
    ) -> None:
        super().__init__(f"rule {rule_name} fired at {step_words(step, train_step)}")
        self.train_step = train_step
        self.rule_name, self.step, self.end_of_rule = rule_name, step, end_of_rule


class StopTraining(SMDebugError):
    """A rule has asked the job to stop. A callable action may raise it to ask for that.

    Args:
        reason: Why the job stops.
        step: The job's last global step, all of which is stored.
        train_step: The training iterations that were complete when that step began, if known.

    Example:
        >>> print(StopTraining("the loss is NaN", 20))
        training was stopped after step 20: the loss is NaN
    """

    def __init__(self, reason: str, step: int, train_step: int | None = None) -> None:
        super().__init__(f"training was stopped after {step_words(step, train_step)}: {reason}")
        self.reason, self.step, self.train_step = reason, step, train_step


class InsufficientInformationForRuleInvocation(SMDebugError):
    """A rule could judge nothing, because the run lacks the data that it needs.

    Args:
        rule_name: The rule's name.
        message: What is missing, and how to save it.

    Example:
        >>> print(InsufficientInformationForRuleInvocation("Overfit", "no loss was saved"))
        rule Overfit cannot be evaluated: no loss was saved
    """

    def __init__(self, rule_name: str, message: str) -> None:
        super().__init__(f"rule {rule_name} cannot be evaluated: {message}")
        self.rule_name, self.message = rule_name, message
