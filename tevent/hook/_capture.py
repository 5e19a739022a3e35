"""Keeps what is needed to repeat the first step that held NaN or Inf."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Iterator
from typing import Any

from tevent._core.recorder import Request
from tevent._store.format import CAPTURE
from tevent.config._naming import GRADIENT_KINDS, HAND_SAVED_KINDS, names_a_loss

_MAY_BE_MASKED = ("input", "output", "buffer", "custom")


class NonfiniteCapture:
    """`record` and `skip` are the hook's. An adapter sets `keep_step` to add its part."""

    def __init__(
        self, record: Callable[[Request, Any], None], skip: Callable[[str, Exception], None]
    ) -> None:
        self._record, self._skip = record, skip
        self.keep_step: Callable[[int], None] = lambda step: None
        self.scales_loss = False
        """If so, gradients overflow now and then by design, and so does a norm saved by hand."""
        self.rearm()

    def rearm(self) -> None:
        """Each attempt makes a capture of its own, since it may hide an earlier one's."""
        self.step: int | None = None
        """The step that is being recorded, if one is."""
        self.settled_step = -1
        """Nothing more will be learnt of this step or an earlier one."""
        self.captured_step: int | None = None
        self._late: tuple[Request, int, bool] | None = None
        self.watched_since: dict[str, int] = {}
        """The first step of each result that an adapter looks at in every step."""
        self._masked: set[str] = set()

    def examine(self, name: str, kind: str, value: Any) -> None:
        """Makes no row, but leads to `seen` or `seen_late` if the tensor holds NaN or Inf."""
        self._record(Request(name, kind, due=False), value)

    def keep(self, name: str, value: Any) -> None:
        self._record(Request(f"{CAPTURE}/{name}", CAPTURE, keep=True), value)

    def keep_document(self, name: str, document: dict[str, Any]) -> None:
        self.keep(name, json.dumps(document))

    @contextlib.contextmanager
    def failures_reported(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._skip(f"{CAPTURE}/{name}", error)

    def _may_be_mask(self, name: str, step: int) -> bool:
        """A model's result is masked from its first step on, or not at all. Elsewhere, a -inf that
        is no mask soon spoils that result."""
        if step <= self.watched_since.get(name, step):
            self._masked.add(name)
        return name in self._masked

    def _is_first_fault(self, request: Request, step: int, nans: int, posinfs: int) -> bool:
        kind = request.kind
        by_hand = kind in HAND_SAVED_KINDS and not names_a_loss(request.name)
        return not (
            self.captured_step is not None
            or (self.scales_loss and (kind in GRADIENT_KINDS or by_hand))
            or (
                kind in _MAY_BE_MASKED
                and not (nans or posinfs)
                and self._may_be_mask(request.name, step)
            )
        )

    def seen(self, request: Request, value: Any, nans: int, posinfs: int, neginfs: int) -> None:
        if self.step is not None and self._is_first_fault(request, self.step, nans, posinfs):
            self._capture(request, self.step, not (nans or posinfs))
            self.keep("offender", value)

    def seen_late(self, request: Request, step: int, nans: int, posinfs: int) -> None:
        """From any thread, for a tensor that was reduced on a device. Its values are gone."""
        if self._late is None and self._is_first_fault(request, step, nans, posinfs):
            self._late = request, step, not (nans or posinfs)

    def catch_up(self, settled_step: int) -> None:
        if self._late and self.captured_step is None:
            self._capture(*self._late)
        self.settled_step = settled_step

    def _capture(self, request: Request, step: int, only_neginf: bool) -> None:
        self.captured_step = step
        cause = {"tensor": request.name, "step": step}
        if only_neginf and request.kind in _MAY_BE_MASKED:
            cause["may_be_mask"] = True  # worth a capture, but no rule should stop a job for it
        self.keep_document("cause", cause)
        with self.failures_reported("call"):
            self.keep_step(step)
