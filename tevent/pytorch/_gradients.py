"""Records the parameters' gradients as training applies them, before any clipping.

They are read when a backward pass ends. Before they are clipped or applied, those that the script
has changed or assigned since are read again.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import distributed

from tevent.adapter import Listener, Plan, Request, Session
from tevent.exceptions import SMDebugTypeError
from tevent.pytorch._edits import Way, kind_of_change, sample_of
from tevent.pytorch._models import Models
from tevent.pytorch._optimizers import Optimizers, OptimizerWatch, Scale, UpdateListener
from tevent.pytorch._raw_gradients import RawGradients
from tevent.pytorch._shards import is_distributed
from tevent.pytorch._sink import (
    TEMPORARY_BYTES,
    Compute,
    Offer,
    TorchSink,
    copies,
    size_in_bytes,
    unscaled,
)
from tevent.pytorch._tensors import is_capturing

# A change through `.data` leaves no trace, so at every so many due updates all are read again.
_UPDATES_PER_SURVEY = 64
# In place of a version, so that the second look judges what the script's hooks have done.
_RAW = -1


class _Seen(NamedTuple):
    """A gradient as it was when it was last read, or found to be left over from earlier steps."""

    gradient: torch.Tensor
    version: int
    scale: Scale
    sample: torch.Tensor | None = None


@functools.lru_cache(1 << 14)
def _second_look(request: Request, unless: str) -> Request:
    return request.changed(unless=unless)


def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


class Gradients(Listener, UpdateListener):
    def __init__(
        self, session: Session, sink: TorchSink, models: Models, optimizers: Optimizers
    ) -> None:
        self._session, self._clock, self._sink = session, session.clock, sink
        self._models, self._optimizers = models, optimizers
        self._passed_over: dict[int, torch.Tensor] = {}
        """The parameters of passes that only accumulate, which the last pass may not reach."""
        self._held: dict[str, Offer] = {}
        """Copies of gradients that a later pass will probably replace."""
        self._seen: dict[int, _Seen] = {}
        self._left_over: set[int] = set()
        """The ids of the parameters in `_seen` whose gradients this step has not written."""
        self._clipped: set[int] = set()
        self._applied: set[int] = set()
        self._due_updates, self._passes_since_update, self._passes_summed = 0, 0, 1
        self._is_edited = False
        """Whether the script has been seen to change gradients by hand."""
        self._await_update = False
        """Whether the recorder holds rows that count only if this step has an update."""
        self._raw = RawGradients(session)
        optimizers.listeners.append(self)
        models.on_forget += self.round_began, self._raw.unwatch_all

    def _due(self) -> dict[int, list[Request]]:
        """By the id of the parameter."""
        plan = self._optimizers.plan
        due = self._models.due(plan).gradients if plan else {}
        if due and self._optimizers.hide_gradients():
            assert plan
            plan.excuse("gradients")
            return {}
        return due

    def step_began(self, plan: Plan) -> None:
        if not self._models.replicated:  # else only the average over the ranks is of use
            self._raw.watch(self._models.due(plan).differentiated)

    def step_widened(self, earlier: Plan, plan: Plan) -> None:
        self.step_began(plan)

    def routine_began(self) -> None:
        self._raw.unwatch_all()

    def round_began(self) -> None:
        if self._seen or self._passed_over or self._applied:
            self._passed_over, self._seen = {}, {}
            self._left_over, self._clipped, self._applied = set(), set(), set()

    def detach(self) -> None:
        self.round_began()
        self._raw.unwatch_all()
        self._held = {}

    # Backward passes

    def backward_ended(self, parameters: list[torch.Tensor]) -> bool:
        """Returns whether any gradient is due."""
        optimizers, is_replicated = self._optimizers, bool(self._models.replicated)
        self._passes_summed = self._passes_since_update = self._passes_since_update + 1
        may_be_owed = optimizers.watches or optimizers.must_await_update
        if not ((self._session.plan or may_be_owed) and (due := self._due())):
            self._raw.unwatch_all()
            return False
        expects_more = self._clock.expects_more_passes
        if self._more_passes_follow(expects_more):
            for parameter in parameters:
                self._raw.take(parameter)
            self._passed_over.update((id(parameter), parameter) for parameter in parameters)
            return True
        if self._passed_over or is_replicated:
            parameters = parameters + self._written_elsewhere(parameters)
        # In a GAN, the generator's loss also reaches the discriminator, which has been updated.
        applied = set(self._applied)
        for watch in optimizers.watches:
            if self._clock.has_had_turn(watch.turn):
                applied.update(map(id, watch.parameters()))
        offers, scale, raw_sums = (
            [],
            optimizers.scale_of_pass(),
            not is_replicated and self._raw.sums,
        )
        takes_samples = (self._is_edited or not self._due_updates) and not is_capturing()
        for parameter in parameters:
            if (key := id(parameter)) in due and key not in applied:
                if (gradient := parameter.grad) is None:
                    cause = "another hook cleared it before the backward pass ended"
                    self._sink.skip(due[key][0].name, SMDebugTypeError(cause))
                    continue
                raw = self._raw.take(parameter) if raw_sums else None
                read, version = (gradient, gradient._version) if raw is None else (raw, _RAW)
                sample = sample_of(read, scale) if takes_samples else None
                self._seen[key] = _Seen(gradient, version, scale, sample)
                for request in due[key]:
                    offers.append((request, read))
                if raw is not None and not expects_more:
                    offers += [(_second_look(r, "finite"), gradient) for r in due[key]]
        if self._clipped or self._left_over:
            self._clipped.clear()
            self._left_over.difference_update(map(id, parameters))
        if len(self._seen) < len(due):
            self._note_left_over(applied)
        if optimizers.must_await_update and (recorder := self._sink.recorder):
            self._await_update = True
            recorder.hold(True)
        try:
            self._record(offers, scale, expects_more)
        finally:
            if self._await_update and (recorder := self._sink.recorder):
                recorder.hold(False)
        return True

    def _note_left_over(self, applied: set[int]) -> None:
        assert self._optimizers.plan
        for parameter in self._models.due(self._optimizers.plan).differentiated:
            key, gradient = id(parameter), parameter.grad
            if not (gradient is None or key in self._seen or key in applied):
                self._seen[key] = _Seen(gradient, _version(gradient), None)
                self._left_over.add(key)

    def _written_elsewhere(self, parameters: list[torch.Tensor]) -> list[torch.Tensor]:
        """The parameters that this pass has not reached, but an earlier one or another rank has."""
        others, self._passed_over = self._passed_over, {}
        for model in self._models.replicated:
            if model.find_unused_parameters or model.static_graph:
                own = {id(parameter): parameter for parameter in model.parameters()}
                if not own.keys().isdisjoint(map(id, parameters)):
                    others |= own
        for parameter in parameters if others else ():
            others.pop(id(parameter), None)
        return [p for p in others.values() if p.requires_grad and p.grad is not None]

    def _more_passes_follow(self, are_expected: bool) -> bool:
        if self._clock.is_accumulating:
            return self._clock.is_accumulating()
        models = self._models.replicated
        return are_expected and any(not model.require_backward_grad_sync for model in models)

    # The second look

    def unscaling(self, watch: OptimizerWatch, scale: Scale) -> None:
        self._look_again(self._unapplied(watch), scale, is_last_look=False)

    def unscaled(self, watch: OptimizerWatch) -> None:
        for key in self._seen.keys() & map(id, watch.parameters()) if self._seen else ():
            seen = self._seen[key]
            self._seen[key] = seen._replace(version=_version(seen.gradient), scale=None)

    def clipping(self) -> None:
        if not (self._due() and (plan := self._optimizers.plan)):
            return
        due = self._models.due(plan).differentiated
        if len(self._clipped) < len(due):
            by_scale: dict[Scale, list[torch.Tensor]] = {}
            for parameter in due:
                if id(parameter) not in self._applied:
                    seen = self._seen.get(id(parameter))
                    by_scale.setdefault(seen.scale if seen else None, []).append(parameter)
            for scale, parameters in by_scale.items():
                self._look_again(parameters, scale)
            self._clipped.update(id(p) for p in due if p.grad is not None)

    def update_began(self, watch: OptimizerWatch, scale: Scale) -> None:
        if not watch.has_closure or self._seen:  # else the gradients are yet to come
            self._look_again(self._unapplied(watch), scale)
        self._passes_since_update = 0

    def wrapper_began(self, watch: OptimizerWatch) -> None:
        """What a wrapper does to gradients, as LARC does, is part of the update."""
        if not self._is_exchanged_by_hand():
            self.clipping()

    def update_ended(self, watch: OptimizerWatch) -> None:
        if self._optimizers.plan:
            self.record_held()  # a closure's backward passes ran inside the update
            if watch.has_closure and not self._clock.passes:
                self._look_again(watch.parameters(), None)
            self._due_updates += 1
            own = set(map(id, watch.parameters()))
            self._applied |= own
            self._clipped -= own
            self._seen = {key: self._seen[key] for key in self._seen.keys() - own}

    def _unapplied(self, watch: OptimizerWatch) -> list[torch.Tensor]:
        """Where a step holds several updates by one optimizer, it has the first one's gradients."""
        return watch.parameters() if self._optimizers.plan and not watch.turn.updates else []

    def _look_again(
        self, parameters: Iterable[torch.Tensor], scale: Scale, is_last_look: bool = True
    ) -> None:
        self.record_held()
        if not (parameters and (due := self._due()) and (recorder := self._sink.recorder)):
            return
        is_exchanged = is_last_look and self._is_exchanged_by_hand()
        is_survey = recorder.revisions or self._due_updates % _UPDATES_PER_SURVEY == 0
        offers = []
        for parameter in parameters:
            key, gradient = id(parameter), parameter.grad
            if gradient is None or key not in due or key in self._clipped:
                continue
            seen, version, unless = self._seen.get(key), _version(gradient), None
            if seen is None or (is_exchanged and not is_distributed(gradient)):
                pass
            elif key in self._left_over:
                if seen.gradient is gradient and seen.version == version:
                    continue
            elif seen.scale is not scale:
                pass
            elif seen.gradient is not gradient:
                unless = "clamped"
            elif seen.version != version or (is_survey and is_last_look):
                unless = "clipped"
            else:
                continue
            if seen and unless and (seen.gradient is not gradient or seen.version != version):
                self._is_edited = True
                if (change := self._kind_of_change(seen, gradient, scale)) == "clipping":
                    self._clipped.add(key)
                unless = {"clipping": "finite", "edit": None}.get(change, unless)
            self._seen[key] = _Seen(gradient, version, scale)
            self._left_over.discard(key)
            offers += [(_second_look(r, unless) if unless else r, gradient) for r in due[key]]
        if offers:
            self._record(offers, scale, may_be_replaced=False)

    def _kind_of_change(self, seen: _Seen, gradient: torch.Tensor, scale: Scale) -> str:
        if seen.sample is None or (sample := sample_of(gradient, scale)) is None:
            return "unknown"
        way: Way = "hooked" if seen.version == _RAW else "in place"
        way = way if seen.gradient is gradient else "assigned"
        return kind_of_change(seen.sample, sample, self._passes_summed, way, gradient.itemsize == 2)

    def _is_exchanged_by_hand(self) -> bool:
        """Whether there are other ranks, and no wrapper averages the gradients with theirs."""
        is_joined = distributed.is_available() and distributed.is_initialized()
        return is_joined and distributed.get_world_size() > 1 and not self._models.replicated

    # Recording

    def _record(self, offers: list[Offer], scale: Scale, may_be_replaced: bool) -> None:
        sink = self._sink
        offers = sink.localised(offers)
        for request, _ in offers if self._held else ():
            self._held.pop(request.name, None)
        compute = copies if scale is None else functools.partial(unscaled, scale)
        if may_be_replaced:
            offers = self._hold(offers, compute)
        if scale is None:
            sink.record_all(offers)
        else:
            sink.record_unscaled(offers, scale)

    def _hold(self, offers: list[Offer], compute: Compute) -> list[Offer]:
        """Copies the gradients whose values are kept, and returns the others to be recorded now.

        If this pass turns out to be the last, only a copy survives clipping. Statistics alone
        cost no more than that copy.
        """
        room = TEMPORARY_BYTES - sum(size_in_bytes(tensor) for _, tensor in self._held.values())
        held, rest = [], []
        for request, tensor in offers:
            if request.keep and size_in_bytes(tensor) <= room:
                room -= size_in_bytes(tensor)
                held.append((request, tensor))
            else:
                rest.append((request, tensor))
        if held:
            self._held.update((o[0].name, o) for o in self._sink.computed(held, compute))
        return rest

    def record_held(self) -> None:
        if self._await_update and (recorder := self._sink.recorder):
            self._await_update = False
            recorder.release(gradients_only=True)
        if held := self._held:
            self._held = {}
            self._sink.record_all(held.values())

    def any_step_ending(self) -> None:
        if (
            self._await_update
            and not self._session.is_failing
            and (recorder := self._sink.recorder)
        ):
            self._await_update, self._held = False, {}
            # The script may have left out the update for a NaN. A scaler's overflow is no fault.
            is_scaled = any(seen.scale is not None for seen in self._seen.values())
            recorder.release(keep=False, keep_nonfinite=not is_scaled)
        self.record_held()

    def flushing(self) -> None:
        if not self._await_update:
            self.record_held()
