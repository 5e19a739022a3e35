"""Which tensors a built-in rule looks at, and what to tell a user who saved none of them."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tevent.analysis._names import RELU_CLASSES, SQUASHING_CLASSES, STEP_SKIPPED
from tevent.config._membership import Membership
from tevent.config._naming import HAND_SAVED_KINDS, is_loss
from tevent.config._patterns import Patterns
from tevent.config._spelling import did_you_mean
from tevent.trials import Trial
from tevent.trials._descriptions import some
from tevent.trials._rows import Mask, Rows
from tevent.trials._run import CAPTURE
from tevent.trials.trial import run_of


@dataclass(frozen=True)
class Role:
    """A rule's default tensors.

    A tensor belongs if it is of one of `kinds`, was saved by hand into `collection`, or has a name
    and kind that `also` accepts; but not if `without` is in its name. `advice` tells the user how
    to save such tensors.
    """

    advice: str
    kinds: tuple[str, ...] = ()
    collection: str | None = None
    also: Callable[[str, str], bool] = lambda name, kind: False
    without: str | None = None
    if_included: str | None = None
    """The advice for a run that includes `collection` already."""


EVERYTHING = Role("no tensor has been saved", also=lambda name, kind: True)
GRADIENTS = Role(
    'no gradient has been saved; add "gradients" to include_collections',
    ("gradient",),
    "gradients",
    if_included='"gradients" is included, but no gradient came at a step at which it was due',
)
WEIGHT_GRADIENTS = replace(GRADIENTS, without="bias")
UPDATES = Role("no update has been saved", ("update",))
PARAMETERS = Role(
    'no weight has been saved; add "weights" to include_collections',
    ("parameter",),
    "weights",
    if_included='"weights" is included, but no weight came at a step at which it was due',
)
WEIGHTS = replace(PARAMETERS, without="bias")
LOSSES = Role(
    'the collection "losses" is empty; register the loss, or call save_scalar("loss", value)',
    ("loss",),
    "losses",
    is_loss,
)


class ByClass(str):
    """A rule's default pattern, which applies only to tensors whose layer's class is not known.

    Otherwise it stands for the tensors of one `kind` whose layer's class matches `classes`.
    """

    kind: str
    classes: str

    @classmethod
    def of(cls, kind: str, classes: str, pattern: str) -> ByClass:
        made = cls(pattern)
        made.kind, made.classes = kind, classes
        return made

    def or_named(self, pattern: str) -> ByClass:
        return self.of(self.kind, self.classes, pattern)

    def _takes_name(self, name: str, kind: str) -> bool:
        return kind != CAPTURE and bool(re.search(self, name))

    def mask(self, rows: Rows) -> Mask:
        by_class = rows.map("layer_type", lambda text: bool(re.search(self.classes, text)))
        by_class &= rows.of_kind(self.kind)
        is_vague = rows.map("layer_type", lambda text: bool(_VAGUE_CLASS.search(text)))
        return by_class | (is_vague & rows.where(self._takes_name))


# No class, or one that may apply any function, such as Gluon's `Activation`.
_VAGUE_CLASS = re.compile(r"^$|^(Activation|(Hybrid)?Lambda)$|Act$")
RELU_OUTPUTS = ByClass.of("output", RELU_CLASSES, ".*relu_output")
RELU_INPUTS = ByClass.of("input", r"(?i)^(leaky|p|r)?relu6?$", ".*relu_input")
SQUASHED_INPUTS = ByClass.of("input", SQUASHING_CLASSES, ".*tanh_input|.*sigmoid_input")


@dataclass(eq=False)
class Selection:
    """The union of a role, collections and patterns. Each name is tested once.

    A row that was imported without its values is taken only if it has all that `needs` names.
    """

    trial: Trial
    role: Role | None
    collections: Sequence[str]
    patterns: Sequence[str]
    needs: Sequence[str]

    def __post_init__(self) -> None:
        self._chosen = np.zeros(0, bool)
        self._revisions: object = None
        self._by_class = [pattern for pattern in self.patterns if isinstance(pattern, ByClass)]
        self._by_name = Patterns(p for p in self.patterns if not isinstance(p, ByClass))
        self._first: str | None = None
        """The first name that was selected, even if its row could not be used."""
        self.matched = False
        self.left_out: dict[str, None] = {}
        """The imported tensors that lacked what is needed, at some step."""

    def mask(self, rows: Rows) -> Mask:
        """Marks the selected rows. Rows without statistics or without elements are never taken."""
        codes, source = rows["name"], rows.source
        if needs_collections := self.collections or (self.role and self.role.collection):
            writers = run_of(self.trial).writers.values()
            revisions = [writer.head.collections_revision for writer in writers]
            if revisions != self._revisions:
                self._chosen, self._revisions = self._chosen[:0], revisions
        if (known := len(self._chosen)) < len(source.names):
            stored = run_of(self.trial).source.membership() if needs_collections else Membership()
            new = zip(source.names[known:], source.kinds[known:], strict=True)
            self._chosen = np.append(self._chosen, [self._takes(*pair, stored) for pair in new])
        mask: Mask = self._chosen[codes]
        for pattern in self._by_class:
            mask |= pattern.mask(rows)
        if self._first is None and mask.any():
            self._first = rows.text("name", int(mask.argmax()))
        mask &= rows["numel"] > 0
        if not (usable := rows["counted"]).all():
            imported = mask & ~usable & (rows["digest"] == 0)  # strings have a digest
            if self.needs and imported.any():
                has = np.all([rows[f"has {need}"] for need in self.needs], axis=0)
                usable = usable | (imported & has)
            lacking = np.unique(codes[imported & ~usable])
            self.left_out.update(dict.fromkeys(source.names[code] for code in lacking))
            mask &= usable
        self.matched = self.matched or bool(mask.any())
        return mask

    def __call__(self, rows: Rows) -> Rows:
        return rows.take(self.mask(rows))

    def _takes(self, name: str, kind: str, stored: Membership) -> bool:
        role = self.role
        if kind == CAPTURE or (role and role.without and role.without in name):
            return False
        if role and (kind in role.kinds or role.also(name, kind)):
            return True
        groups = {*self.collections, role and kind in HAND_SAVED_KINDS and role.collection}
        if "all" in groups and "all" in stored.names:
            return True
        return not groups.isdisjoint(stored.holders(name)) or self._by_name.match(name)

    def advice(self) -> str:
        """What to save, if the selection has matched nothing."""
        if self.left_out:
            return self.imported_lack()
        if self._first is not None:
            return "the tensors that it selects are empty, or hold no numbers"
        run, parts = run_of(self.trial), []
        stored = run.collections()
        if role := self.role:
            included = run.includes(role.collection, "all")
            parts.append(role.if_included if included and role.if_included else role.advice)
        for name in self.collections:
            if name not in stored:
                parts.append(f'the run has no collection "{name}"{did_you_mean(name, stored)}')
            elif run.includes(name):
                parts.append(f'"{name}" is included, but nothing of it came when it was due')
            else:
                parts.append(
                    f'nothing in the collection "{name}" has been saved; add it to '
                    "include_collections"
                )
        if self._by_class and run.layers():
            parts.append(
                f"no {self._by_class[0].kind} of such a layer has been saved, and among those of "
                f"no known class, no saved tensor matches '{self._by_class[0]}'; save them with "
                "save_all=True or an include_regex"
            )
        elif self.patterns:
            parts.append(
                f"no saved tensor matches '{'|'.join(self.patterns)}'; save a collection with "
                "that include_regex, or give the rule a pattern that fits your names"
            )
        return "; ".join(parts)

    def imported_lack(self) -> str:
        needs = " and ".join(self.needs).replace("finiteness", "a finite mean, sum or norm")
        lack = f"values or {needs}" if needs else "values"
        return f"{some(list(self.left_out), 1)} came from smdebug without {lack}"

    def more_steps(self) -> str:
        """How to get more steps of the selected tensors."""
        run = run_of(self.trial)
        rows = run.read(["step", "kind"], [self._first or ""])
        if not rows.distinct("kind").isdisjoint(run.budget_strides()):
            return "the budget thinned them, so raise it"
        steps = np.unique(rows["step"])
        is_dense = np.median(np.diff(steps, prepend=-1, append=run.last_step() + 1)) <= 1
        return "the run is too short" if is_dense else "lower save_interval"


def skipped_steps(rows: Rows) -> list[int]:
    """The steps whose update a loss scaler left out."""
    flags = rows.named(STEP_SKIPPED)
    return list(flags["step"][flags["mean"] > 0].tolist()) if len(flags) else []
