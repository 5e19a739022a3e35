"""Finds the models that a new optimizer trains, and watches them."""

from __future__ import annotations

import gc
import importlib
import os
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from tevent._session.listener import Listener
from tevent._warnings import say, warn_safely
from tevent.config._document import read_config
from tevent.config._options import HookSettings
from tevent.exceptions import SMDebugError
from tevent.hook import Hook, _folders
from tevent.hook._hook import checked_settings, del_hook
from tevent.hook._jobs import is_first_rank
from tevent.hook._lifecycle import Lifecycle, calling_line
from tevent.hook._watching import checked_budget, watching_hook
from tevent.hook._watching import is_disabled as is_disabled

_Parts = Callable[[Any], Iterable[Any]]
# Classes that may hold a model or its parameters, and are none.
_NO_MODELS = {"_Loss", "Loss", "LossBase", "Metric", "Optimizer"}


@dataclass(frozen=True)
class _Framework:
    package: str
    model_class: tuple[str, str]
    children: _Parts
    own_parameters: _Parts
    trained: _Parts
    """An optimizer's parameters."""

    def parameters(self, model: Any, known: dict[int, set[int]]) -> set[int]:
        """Their ids. `known` gains those of each part, by its id."""
        if id(model) not in known:
            found = known[id(model)] = set(map(id, self.own_parameters(model)))
            found.update(*(self.parameters(part, known) for part in self.children(model)))
        return known[id(model)]

    def models_holding(self, trained: set[int]) -> list[Any]:
        """The fewest outermost ones. Nothing links a parameter to them, so this reads the heap."""
        base = getattr(sys.modules[self.model_class[0]], self.model_class[1])
        known: dict[int, set[int]] = {}
        holders = [
            each
            for each in gc.get_objects()
            if issubclass(type(each), base)
            and _NO_MODELS.isdisjoint(kind.__name__ for kind in type(each).__mro__)
            and trained & self.parameters(each, known)
        ]
        inner = {id(part) for holder in holders for part in self.children(holder)}
        outer, chosen = [each for each in holders if id(each) not in inner], []
        while trained and outer:
            # Of two that hold as many, the larger is the one that the other's layers came from.
            best = max(outer, key=lambda m: (len(trained & known[id(m)]), -len(known[id(m)])))
            chosen.append(best)
            trained = trained - known[id(best)]
            outer = [each for each in outer if trained & known[id(each)]]
        return sorted(chosen, key=lambda model: list(map(id, holders)).index(id(model)))


def _values(name: str) -> _Parts:
    """A model may be half built, and so lack the attribute."""
    return lambda model: [part for part in vars(model).get(name, {}).values() if part is not None]


_FRAMEWORKS = {
    "torch": _Framework(
        "pytorch",
        ("torch.nn", "Module"),
        _values("_modules"),
        _values("_parameters"),
        lambda optimizer: (p for group in optimizer.param_groups for p in group["params"]),
    ),
    "mxnet": _Framework(
        "mxnet",
        ("mxnet.gluon", "Block"),
        _values("_children"),
        lambda block: [*_values("_params")(block), *_values("_reg_params")(block)],
        lambda trainer: trainer._params,
    ),
    "mindspore": _Framework(
        "mindspore",
        ("mindspore.nn", "Cell"),
        _values("_cells"),
        _values("_params"),
        lambda optimizer: optimizer.parameters,
    ),
}


def settings(budget: float | None, rules: list[str], config: str | None) -> HookSettings:
    """The hook's arguments, from the command's options. It raises if any is wrong."""
    found = read_config(config or {})
    arguments = found.arguments
    if rules:
        arguments["rules"] = rules
    checked_budget(budget)
    others = {name: value for name, value in arguments.items() if name != "out_dir"}
    checked_settings(Hook, os.environ.get("TEVENT_DIR") or _folders.RUNS, others)
    return found


class _FirstStep(Listener):
    def __init__(self, tell: Callable[[], object]) -> None:
        self._tell = tell

    def attempt_began(self) -> None:
        self._tell()


class Search:
    """Models whose optimizers are built before any of them trains share a run.

    It calls `on_answer` once something is recorded, or the user has been told why not.
    """

    def __init__(self, options: dict[str, Any], on_answer: Callable[[], object]) -> None:
        self._options, self._on_answer = options, on_answer
        self._hooks: list[Hook] = []
        self._folders: list[str] = []
        self._fruitless: set[object] = set()
        """The calls that build optimizers of other things than models, perhaps at every step."""
        self._is_building = self._has_recorded = self._stands_aside = False
        self._found_folder = os.path.isdir(named := os.environ.get("TEVENT_DIR", "")) and named

    def optimizer_built(self, name: str, optimizer: Any) -> None:
        if self._stands_aside:
            return
        self._is_building = True
        try:
            self._watch(_FRAMEWORKS[name], optimizer)
        except Exception as error:
            self._on_answer()
            if isinstance(error, SMDebugError) and not self._has_recorded:
                raise  # a refusal, before training starts
            warn_safely(f"what this {type(optimizer).__name__} trains is not recorded: {error!r}")
        finally:
            self._is_building = False

    def _watch(self, framework: _Framework, optimizer: Any) -> None:
        kind: type[Hook] = importlib.import_module(f"tevent.{framework.package}").Hook
        self._hooks = [hook for hook in self._hooks if not hook.session.clock.is_stopped]
        watched = [m for hook in self._hooks if type(hook) is kind for m in hook.session.models]
        known: dict[int, set[int]] = {}
        held = set().union(*(framework.parameters(model, known) for model in watched))
        trained = set(map(id, framework.trained(optimizer))) - held
        if not trained or (call := (calling_line()[0], len(trained))) in self._fruitless:
            return
        if not (models := framework.models_holding(trained)):
            self._fruitless.add(call)
            return
        kind.check_models(models, [])
        parts: dict[int, set[int]] = {}
        for model in models:
            framework.parameters(model, parts)
        enclosed = [model for model in watched if id(model) in parts]
        for hook in (each for each in self._hooks[-1:] if type(each) is kind):
            lifecycle, partners = hook.session.find(Lifecycle), list(hook.session.models)
            if lifecycle and partners and not lifecycle.has_trained:
                if not enclosed:
                    hook.watch_models(models, [])
                    return
                models = [*(each for each in partners if id(each) not in parts), *models]
        self._build(kind, [*models, *enclosed]).watch_models(models, [])

    def _build(self, kind: type[Hook], models: list[Any]) -> Hook:
        found = settings(**self._options)
        found.arguments.pop("out_dir", None)  # the command has made it TEVENT_DIR
        budget = self._options["budget"]
        hook = watching_hook(kind, None, budget, found.arguments, models, is_tentative=True)
        del_hook()  # a script that asked for one would register its models again
        found.apply_to(hook.collection_manager)
        hook.session.listen(_FirstStep(self._recording_began))
        self._hooks.append(hook)
        self._folders.append(hook.session.attempt.folder.root)
        return hook

    def _recording_began(self) -> None:
        self._has_recorded = True
        self._on_answer()

    def hook_is_built(self) -> None:
        if not (self._is_building or self._stands_aside):
            self._stands_aside = True
            self._on_answer()
            for hook in self._hooks:
                hook.session.end(None)
            if is_first_rank():
                say("the script builds its own hook, so `tevent run` leaves the recording to that")

    def tidy(self) -> None:
        for folder in set(self._folders) - {self._found_folder}:
            _folders.remove_if_empty(folder)
