"""The hook's inner half: it follows the steps, and records what is due at each."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

from tevent._core.recorder import Request
from tevent._devices.paths import wanted_path
from tevent._session import lifetime
from tevent._session.attempt import Attempt
from tevent._session.nested import leaves_of_type
from tevent._session.plan import Plan
from tevent._session.planner import Planner
from tevent._session.sagemaker import find_checkpoints
from tevent._session.sink import Handover
from tevent._session.steps import GLOBAL, advanced, counters_at, counters_before
from tevent._store.files.folder import RunFolder
from tevent._store.records import FAILED, FINISHED
from tevent._store.write.options import StoreOptions
from tevent._warnings import warn_safely
from tevent._watching.nonfinite import NonfiniteCapture
from tevent._watching.stops import Stop
from tevent.config import _validators
from tevent.config._collection import (
    LOSS_REGEX,
    OPT_IN_PATTERNS,
    CollectionKeys,
    CollectionManager,
    checked_reduction_config,
    collection_names,
)
from tevent.config._naming import names_a_loss
from tevent.config._schedule import as_save_config
from tevent.config._snapshot import Setting, Snapshot
from tevent.exceptions import SMDebugError, SMDebugValueError, StopTraining

if TYPE_CHECKING:
    from tevent._watching.runner import RuleRunner

_LAYER_TENSOR_NAME = re.compile(r"_(in|out)put_\d+$")
# How far a device may fall behind before an adapter drops what it holds of a step.
_MOST_STEPS_BEHIND = 2


class Capture(Handover):
    """An adapter overrides the methods under "Adapters provide", and calls those under "Adapters
    call", as well as `Handover`'s. While `_plan` is None, it has only losses to offer: see
    `_record_outputs`."""

    _LOSS_REGEX: ClassVar[str] = LOSS_REGEX
    _TENSOR_TYPES: ClassVar[type | tuple[type, ...]] = ()

    save_config = Setting(as_save_config)
    reduction_config = Setting(checked_reduction_config)
    include_collections = Setting(collection_names)
    save_all = Setting(_validators.flag)
    collection_manager = Setting[CollectionManager](lambda manager, name: manager)
    dry_run: bool
    tensorboard_dir: str | None
    _raises_stop = True
    """False where a trainer reads `should_stop` and ends its loop in its own way."""
    _rules: RuleRunner | None = None

    def _open(
        self,
        folder: RunFolder,
        options: StoreOptions,
        all_workers: bool,
        resume: bool,
        strict: bool,
        rules: list[object],
        sync_stop: bool,
        capture_on_nonfinite: bool,
    ) -> None:
        wanted_path()  # a wrong setting raises now, and not at each tensor
        if capture_on_nonfinite:
            self._nonfinite = NonfiniteCapture(self._record, self._skip)
        self._reset(strict)
        self._rule_specs = rules
        exported_to = None if self.dry_run else self.tensorboard_dir
        self._planner.histograms = exported_to is not None
        self._checkpoints = find_checkpoints(folder.root, exported_to)
        self._attempt = Attempt(folder, options, all_workers, resume, exported_to)
        self._stop = Stop(self._attempt, sync_stop)
        if self._checkpoints and self._checkpoints.counters:
            self._counters, self._counters_loaded = self._checkpoints.counters, True
        self._continue_earlier_attempt()
        lifetime.watch(self)

    def _reset(self, strict: bool) -> None:
        self._raises = strict
        self._planner = Planner(self._layer_names)
        self._snapshot = Snapshot()
        self._gives_loss: Callable[[str], bool] = lambda prefix: False
        """Whether a layer's outputs, `<prefix>_<k>`, may be losses."""
        self._names_added = self._has_own_patterns = False
        self._recorder = None
        self._step_plan: Plan | None = None
        """For whatever is saved by name. None where nothing is recorded."""
        self._plan: Plan | None = None
        """The same, but only within a step at which an active collection is due."""
        self._mode_name = GLOBAL
        self._step_mode_name = GLOBAL
        self._in_step = self._has_stepped = self._explicit_steps = False
        self._counters_loaded = self._closed = False
        self._layer_counts: dict[str, int] = {}
        self._warned = set()
        self._losses_raised = 0
        self._attach_nothing()
        self._last_saved_step = -1
        self._scalar_requests: dict[str, Request] = {}

    # Adapters provide

    def _attach_nothing(self) -> None:
        """Sets up the adapter's own state, so that it needs no constructor of its own."""

    def _layer_names(self, layer: Any) -> list[str]:
        """The names of a layer that was added to a collection."""
        return []

    def _replanned(self) -> None:
        """The collections have changed, so other layers may need watching."""

    def _step_began(self, plan: Plan) -> None:
        """Only for a step at which something is due."""

    def _step_ending(self, plan: Plan) -> None:
        """The last moment to record into such a step."""

    def _look_last(self) -> None:
        """In the last step of a job that has not failed, if nothing else would show a NaN."""

    def _detach(self) -> None:
        """Takes the hook off the framework's objects."""

    # Adapters call

    def _forward_began(self) -> None:
        if not (self._explicit_steps or self._closed):
            self._next_step(None)

    def _record_layer(self, plan: Plan, prefix: str, kind: str, nested: Any) -> None:
        """Offers each tensor in `nested` as `<prefix>_<k>`, where k counts on through the step."""
        first = self._layer_counts.get(prefix, 0)
        tensors = leaves_of_type(nested, self._TENSOR_TYPES)
        self._layer_counts[prefix] = first + len(tensors)
        for index, tensor in enumerate(tensors, first):
            if request := plan.request(f"{prefix}_{index}", kind):
                self._record(request, tensor)

    def _record_outputs(self, prefix: str, nested: Any) -> None:
        """For any step, since a loss is examined whether or not anything is due."""
        plan = self._plan or (self._in_step and self._gives_loss(prefix) and self._step_plan)
        if plan:
            self._record_layer(plan, prefix, "output", nested)

    def _may_want_layer(self, name: str) -> bool:
        """Whether any step may want an input or output of the layer. May err towards yes."""
        selection = self._planner.selection
        probes = f"{name}_input_0", f"{name}_output_0"
        return self._has_own_patterns or any(map(selection.holding, probes))

    # Collections

    def _replan(self) -> None:
        collections = self.collection_manager.collections
        active = collection_names([self.include_collections, CollectionKeys.LOSSES])
        for name in (*active, CollectionKeys.DEFAULT, CollectionKeys.ALL):
            self.collection_manager.get(name)
        if self.save_all or CollectionKeys.ALL in active:
            collections[CollectionKeys.ALL].include(".*")
        snapshot = Snapshot(self)
        self._planner.update(
            collections, active, self.save_all, self.save_config, self.reduction_config
        )
        selection = self._planner.selection
        self._gives_loss = functools.cache(selection.gives_loss)
        stock = CollectionManager(loss_regex=self._LOSS_REGEX).collections.values()
        stock_patterns = {pattern for collection in stock for pattern in collection.include_regex}
        stock_patterns.update(OPT_IN_PATTERNS.values())
        # The stock patterns treat all of a layer's inputs, and all its outputs, alike.
        self._has_own_patterns = any(
            not stock_patterns.issuperset(collections[collection.name].include_regex)
            or any(map(_LAYER_TENSOR_NAME.search, collection.tensor_names))
            for collection in selection.named_by(selection.active)
        )
        self._replanned()
        self._snapshot = snapshot
        self._publish_collections()

    def _publish_collections(self) -> None:
        self._names_added = False
        if writer := self._attempt.writer:
            writer.set_collections(self._planner.documents())

    def _enrol(self, tensor_name: str, collections: tuple[str, ...]) -> None:
        if self._planner.enrol(tensor_name, collections):
            self._names_added = True
            for name in collections:
                self.collection_manager.get(name)

    # Steps

    def _continue_earlier_attempt(self, step: int | None = None) -> None:
        """Unless it is told a step, it goes on after all that is stored, and so hides nothing."""
        if not self._counters_loaded:
            earlier = self._attempt.continuation
            self._counters = counters_at(earlier.reached.get(GLOBAL, -1), earlier.reached)
            if step is not None and step <= self._counters[GLOBAL]:
                self._counters = counters_at(earlier.last_step, earlier.mode_steps)

    def _begin_attempt(self, step: int | None) -> None:
        self._attempt.settle()
        lifetime.catch_sigterm()  # the script may have set a handler of its own by now
        self._continue_earlier_attempt(step)
        if step is not None:
            self._counters, exact = counters_before(step, self._counters)
            if not exact:
                self._warn_once(
                    "mode steps",
                    f"the run goes back to step {step}, where its modes' own step numbers are not "
                    "known, so they may skip some; load_state_dict() restores them",
                )
        first_step = self._counters[GLOBAL] + 1
        was_told = self._counters_loaded or step is not None
        collections = self._planner.documents()
        recorder = self._attempt.begin(first_step, self._counters, collections, was_told)
        self._recorder = None if self.dry_run else recorder
        if self._recorder and self._nonfinite:
            self._recorder.on_nonfinite = self._nonfinite.seen
        if self._recorder and self._rule_specs and (writer := self._attempt.writer):
            from tevent._watching.runner import RuleRunner

            self._rules = RuleRunner(
                self._rule_specs, writer, self._recorder, self._stop.request, self._raises
            )

    def _restart_attempt(self) -> None:
        """Steps only move forward within an attempt, so going back begins another."""
        self._finish_watching()
        self._stop.forget()
        if self._nonfinite:
            self._nonfinite.rearm()
        self._recorder = self._step_plan = self._plan = None
        self._losses_raised = 0
        self._attempt.restart()

    def _next_step(self, step: int | None) -> None:
        if step is not None and self._attempt.begun and step <= self._counters[GLOBAL]:
            if self._has_stepped:
                raise SMDebugValueError(
                    f"step {step} does not come after step {self._counters[GLOBAL]}; "
                    "load_state_dict() goes back to a checkpoint"
                )
            self._warn_once(
                "early saves",
                f"what was saved before begin_step({step}) was filed under step "
                f"{self._counters[GLOBAL] + 1}, which going back to step {step} hides",
            )
            self._restart_attempt()
        self._end_step()
        if self._snapshot.has_changed() or not self._has_stepped:
            self._replan()
            self._planner.check(self.collection_manager.collections, strict=not self._has_stepped)
        elif self._names_added:
            self._publish_collections()
        if not self._attempt.begun:
            self._begin_attempt(step)
        writer = self._attempt.writer
        if writer and writer.stopped:
            self._recorder = None
        self._watch()

        self._step_mode_name = self._mode_name
        self._counters = advanced(self._counters, self._mode_name, step)
        self._in_step = self._has_stepped = True
        self._move_to(self._counters)
        if self._plan:
            self._step_began(self._plan)
        if self._raises and writer and writer.loss_count > self._losses_raised:
            self._losses_raised = writer.loss_count
            writer.raise_losses()

    def _watch(self) -> None:
        """Between two steps. An evaluation may run on one rank alone, so ranks agree only before
        a training step."""
        if self._rules:
            self._rules.check()
        reason = self._stop.at_boundary(self._mode_name in (GLOBAL, "TRAIN"))
        if reason is not None and self._raises_stop:
            self._flush_within(math.inf)
            raise StopTraining(reason, self._counters[GLOBAL])

    def _finish_watching(self, failed: bool = False) -> None:
        self._finish_devices(failed)
        if rules := self._rules:
            self._rules = None
            rules.finish()

    def _move_to(self, counters: dict[str, int]) -> None:
        self._step_plan = self._plan = None
        if self._recorder:
            mode = self._step_mode_name
            self._recorder.move_to(counters[GLOBAL], mode, counters[mode])
            if self._nonfinite:
                self._nonfinite.step = counters[GLOBAL]
            plan = self._step_plan = self._planner.plan(mode, counters[mode])
            if self._in_step and plan.due & self._planner.selection.active:
                self._plan = plan

    def _end_step(self) -> None:
        if not self._in_step:
            return
        if plan := self._plan:
            self._step_ending(plan)
            if self._recorder:
                self._recorder.settle()
        if self._nonfinite and (writer := self._attempt.writer):
            if self._scheduler and self._nonfinite.captured_step is None:
                self._scheduler.await_step(self._counters[GLOBAL] - _MOST_STEPS_BEHIND)
            self._nonfinite.catch_up(writer.ended[0])
            self._nonfinite.step = None
        self._layer_counts.clear()
        self._in_step, self._plan = False, None
        if writer := self._attempt.writer:
            (self._scheduler or writer).end_step(self._counters[GLOBAL], self._counters)
        if plan:
            self._last_saved_step = self._counters[GLOBAL]
        if self._checkpoints and not self._attempt.rank.index:
            self._checkpoints.step_ended(self._counters, self._last_saved_step)
        if plan:
            self._planner.review(plan)

    def _plan_for_saving(self) -> Plan | None:
        """Between steps, what is saved belongs to the coming one."""
        if self._in_step and not self._snapshot.has_changed():
            return self._step_plan
        if self._closed:
            self._warn_closed()
            return None
        if self._snapshot.has_changed():
            self._replan()
        if self._in_step and self._recorder:
            mode = self._step_mode_name
            self._step_plan = self._planner.plan(mode, self._counters[mode])
        elif not self._in_step:
            if not self._attempt.begun:
                self._begin_attempt(None)
            self._step_mode_name = self._mode_name
            self._move_to(advanced(self._counters, self._mode_name))
        return self._step_plan

    def _load_counters(self, counters: dict[str, int]) -> None:
        self._end_step()
        if self._attempt.begun and counters[GLOBAL] < self._counters[GLOBAL]:
            self._restart_attempt()
        self._counters, self._counters_loaded = counters, True

    # Ending

    def _warn_closed(self) -> None:
        self._warn_once("closed", "this hook is closed, so it records nothing more")

    def _end(self, error: str | None) -> None:
        """Never raises: it also runs at exit, and while another exception is on its way."""
        was_open, error = not self._closed, error or self._stop.notice.cause()
        try:
            if was_open:  # else a signal may have cut the closing short, and it goes on below
                try:
                    if error is None and self._in_step and not self._would_show_nan():
                        self._look_last()
                    self._end_last_step()
                finally:
                    self._finish_watching(failed=error is not None)
            else:
                self._finish_devices(failed=True)
        except Exception as problem:
            warn_safely(f"while closing the hook: {problem}")
        finally:
            self._closed, self._in_step = True, False
            self._recorder = self._step_plan = self._plan = None
            self._stop.close()
            self._attempt.close(FINISHED if error is None else FAILED, error)
            lifetime.release(self)
        self._detach()
        self._planner.forget_plans()
        writer = self._attempt.writer
        recorded_nothing = writer and writer.is_empty and self._has_stepped and not self.dry_run
        if was_open and writer and recorded_nothing:
            warn_safely(
                f"{writer.folder.url} is empty: in {self._counters[GLOBAL] + 1} steps, no tensor "
                f"was due in the collections {list(self.include_collections)}"
            )

    def _would_show_nan(self) -> bool:
        """Whether this step is saved, or a loss or a capture speaks for those that are not."""
        if self._plan or self._nonfinite or self._planner.has_matched(CollectionKeys.LOSSES):
            return True
        return any(names_a_loss(request.name) for request in self._scalar_requests.values())

    def _end_last_step(self) -> None:
        if self._snapshot.has_changed() or self._names_added:
            try:
                self._replan()
            except SMDebugError as error:  # a bad edit in place must not cost the last step
                warn_safely(f"while closing the hook: {error}")
        writer = self._attempt.writer
        # A restart that did nothing leaves the earlier attempt as it is.
        if writer and not self._attempt.begun and not self._attempt.continuation.attempt:
            self._begin_attempt(None)
        if self._in_step:
            self._end_step()
        elif writer and self._step_plan:  # saved after the last step, or without any
            coming = advanced(self._counters, self._step_mode_name)
            (self._scheduler or writer).end_step(coming[GLOBAL], coming)
        self._planner.check(self.collection_manager.collections, strict=False)

    def _flush_within(self, seconds: float) -> None:
        if self._names_added:
            self._publish_collections()
        self._attempt.flush(seconds)

    def _disown(self) -> None:
        self._closed, self._in_step = True, False
        self._warned.add("closed")
        self._recorder = self._step_plan = self._plan = self._rules = self._scheduler = None
        if self._nonfinite:
            self._nonfinite.step = None
        self._stop.close()
        if writer := self._attempt.writer:
            writer.disown()
        self._attempt.writer = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy, such as a spawned DataLoader worker gets with its dataset, records nothing."""
        return _inert_copy, (type(self), {k: v for k, v in vars(self).items() if k in _COPIED})


_COPIED = {
    *("out_dir", "tensorboard_dir", "dry_run", "include_workers", "_counters", "_mode_name"),
    *("save_all", "include_collections", "save_config", "reduction_config", "collection_manager"),
}


def _inert_copy(kind: type[Capture], state: dict[str, Any]) -> Capture:
    copy = kind.__new__(kind)
    copy._reset(strict=False)
    copy._attempt = Attempt.absent()
    copy._stop = Stop(copy._attempt, synchronised=False)
    vars(copy).update(state)
    copy._disown()
    return copy
