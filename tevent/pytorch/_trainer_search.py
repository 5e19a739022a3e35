"""Hands a hook of `tevent.watch` to the adapter of the trainer that runs its model.

Each adapter has `join(hook, trainer, method, args, kwargs)`. It is called as a trainer's method is
entered, and without a method's name just before that trainer first calls the model. It may return
a function that takes the trainer, and undoes its work, or NotImplemented to be asked again.
It may also have `abandon(hook, trainer, method)`, for a method that an exception has ended.
"""

from __future__ import annotations

import functools
import importlib
import sys
import weakref
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

import torch

from tevent.adapter import Hook, Listener, Patch, callers
from tevent.pytorch._compiling import never_compiled
from tevent.pytorch._models import Models
from tevent.pytorch._names import Root
from tevent.pytorch._optimizers import Optimizers

_LIGHTNING = "Trainer", "fit validate test predict", "lightning._callback"
# By a library's module: its class, the methods that are heard, and the module that has `join`.
_TRAINERS = {
    "transformers.trainer": ("Trainer", "train evaluate predict", "huggingface._callback"),
    "lightning.pytorch.trainer.trainer": _LIGHTNING,
    "pytorch_lightning.trainer.trainer": _LIGHTNING,
    "ignite.engine.engine": ("Engine", "run", "ignite._engines"),
}
_HELPERS = {
    "accelerate.accelerator": (
        *("Accelerator", "backward log init_trackers save_state load_state"),
        "accelerate._joining",
    ),
    "peft.peft_model": ("PeftModel", "__init__", ""),
}


@never_compiled
def _tell(searches: tuple[TrainerSearch, ...], event: str, *arguments: object) -> None:
    for search in searches:
        if not search.session.clock.is_stopped:  # as in a forked child
            search.session.guarded(getattr(search, event))(*arguments)


@functools.cache
def _patch(module: str, kind: type, method: str) -> Patch:
    def around(searches: Any, run: Any, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return run(owner, *args, **kwargs)
        _tell(searches, "entered", module, owner, method, args, kwargs)
        try:
            result = run(owner, *args, **kwargs)
        except BaseException:
            _tell(searches if module in _TRAINERS else (), "raised", module, owner, method)
            raise
        if module != "accelerate.accelerator":
            _tell(searches, "left", module, owner)
        return result

    return Patch(kind, method, around)


def _execute(patches: Any, execute: Any, module: Any) -> None:
    patches[0].discard(patches[0])
    execute(module)
    _tell(tuple(each for each in sys.meta_path if isinstance(each, TrainerSearch)), "patch")


class TrainerSearch(Listener):
    """It imports no library. As a finder of modules, it hears of those that the script imports."""

    def __init__(
        self, hook: Hook, models: Models, optimizers: Optimizers, unregister: Callable[[Root], None]
    ) -> None:
        self._hook, self.session, self._models = hook, hook.session, models
        self._interception, self._unregister = optimizers.interception, unregister
        self._patches: set[Patch] = set()
        self._classes: dict[str, type] = {}
        self._undoings: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        finders: list[Any] = sys.meta_path
        finders.insert(finders.index(PathFinder) if PathFinder in finders else 0, self)
        self.patch()
        self._await_call()  # a trainer may be running already

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in _TRAINERS or name in _HELPERS else None
        if spec and spec.loader:
            (patch := Patch(spec.loader, "exec_module", _execute)).add(patch)
        return spec

    def patch(self) -> None:
        for module, (name, methods, _) in (_TRAINERS | _HELPERS).items():
            if kind := getattr(sys.modules.get(module), name, None):
                self._classes[module] = kind
                self._patches.update(_patch(module, kind, method) for method in methods.split())
        for patch in self._patches:
            patch.add(self)

    def entered(self, module: str, trainer: Any, method: str, args: Any, kwargs: Any) -> None:
        if method and module in _TRAINERS:
            self._await_call()
        if adapter := (_TRAINERS.get(module) or _HELPERS[module])[2]:
            join = importlib.import_module(f"tevent.{adapter}").join
            if (undo := join(self._hook, trainer, method, args, kwargs)) is NotImplemented:
                self._await_call()
            elif undo:
                self._undoings[trainer] = undo

    def replanned(self) -> None:
        """For a model that is watched from Lightning's `configure_optimizers`. Its first update
        would begin a step before its first call."""
        is_waiting = self.session.clock.before_call and self._models.roots
        if is_waiting and any(f.f_code.co_name == "setup_optimizers" for f in callers()):
            self.session.clock.before_call = None
            self._look()

    def left(self, module: str, owner: Any) -> None:
        if module in _TRAINERS:
            self._await_call()  # another may have run this one
        else:
            self._adopt(owner)

    def raised(self, module: str, trainer: Any, method: str) -> None:
        """The script may go on, as a notebook does after an interrupt."""
        adapter = sys.modules.get(f"tevent.{_TRAINERS[module][2]}")
        if abandon := getattr(adapter, "abandon", None):
            abandon(self._hook, trainer, method)
        self._await_call()

    def _await_call(self) -> None:
        self.session.clock.before_call = self._look
        if routine := self.session.routine:
            routine.stop()

    def _look(self) -> None:
        """Joins the innermost trainer that is running."""
        classes = [(module, kind) for module, kind in self._classes.items() if module in _TRAINERS]
        for frame in callers() if classes else ():
            for module, kind in classes:
                if frame.f_globals.get("__name__") == module and isinstance(
                    trainer := frame.f_locals.get("self"), kind
                ):
                    self.entered(module, trainer, "", (), {})
                    self._interception.catch_up(callers())
                    return

    def _adopt(self, wrapper: Any) -> None:
        """Watches PEFT's wrapper in its model's place, if it holds the trained parameters itself,
        as for prompt tuning, or passes the model's hooks by, as older releases do."""
        is_needed = wrapper.active_peft_config.is_prompt_learning
        is_needed = is_needed or "forward" in type(wrapper.base_model).forward.__code__.co_names
        for root in self._models.roots if is_needed else ():
            if root.module is wrapper.get_base_model():
                self._unregister(root)
                self._hook.watch_models([wrapper], [])

    def detach(self) -> None:
        self.session.clock.before_call = None
        sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not self]
        while self._patches:
            self._patches.pop().discard(self)
        while self._undoings:
            trainer, undo = self._undoings.popitem()
            undo(trainer)
