"""What `tevent run` puts into a script's process: it waits for optimizers to be built.

That tells which models are trained, before their first step, and puts nothing in the way of any
step. Until then this imports no framework, nor NumPy, since scripts first set their variables.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import json
import os
import sys
import tempfile
from collections.abc import Callable
from typing import Any

import wrapt

from tevent._warnings import say

OPTIONS = "TEVENT_RUN_OPTIONS"
"""The variable with the command's process id, and the arguments for `finding.settings`."""
SITE = os.path.join(os.path.dirname(__file__), "site")
_UNTRAINED = "TEVENT_RUN_UNTRAINED"  # names a file, which the first process to train removes
_OPTIMIZERS = {
    "torch.optim.optimizer": "Optimizer",
    "mxnet.gluon.trainer": "Trainer",
    "mindspore.nn.optim.optimizer": "Optimizer",
    "mindspore.experimental.optim.optimizer": "Optimizer",
}


def _after_constructor(kind: Any, after: Callable[[Any], Any]) -> None:
    construct = kind.__init__

    @functools.wraps(construct)
    def __init__(self: object, *args: Any, **kwargs: Any) -> None:
        try:
            construct(self, *args, **kwargs)
        except BaseException as error:  # the script's traceback goes without this frame
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            raise
        after(self)

    kind.__init__ = __init__


class _Process:
    def __init__(self, options: dict[str, Any]) -> None:
        self._is_command, self._options = options.pop("pid") == os.getpid(), options
        self._marker = os.environ.get(_UNTRAINED, "")
        self._owner: int | None = None
        if not self._marker:
            with contextlib.suppress(OSError):
                descriptor, self._marker = tempfile.mkstemp(prefix="tevent-run-")
                os.close(descriptor)
                os.environ[_UNTRAINED], self._owner = self._marker, os.getpid()
        self._search: Any = None

    def _started_search(self) -> Any:
        if self._search is None:
            from tevent._autowatch.finding import Search

            self._search = Search(self._options, self._unmark)
        return self._search

    def _unmark(self) -> bool:
        with contextlib.suppress(OSError):
            os.remove(self._marker)
            return True
        return False

    def optimizers_loaded(self, module: Any) -> None:
        kind, framework = getattr(module, _OPTIMIZERS[module.__name__]), module.__name__.split(".")
        _after_constructor(
            kind, lambda built: self._started_search().optimizer_built(framework[0], built)
        )

    def hook_loaded(self, module: Any) -> None:
        module.before_building = lambda: self._started_search().hook_is_built()

    def exit(self) -> None:
        if self._search:
            self._search.tidy()
        may_have_trained = self._is_command or sys.modules.keys() & _OPTIMIZERS.keys()
        if self._owner == os.getpid() and self._unmark() and may_have_trained:
            say(
                "nothing was recorded, since no optimizer of PyTorch, MXNet Gluon or MindSpore "
                "trained a model; tevent.watch(model) in the script needs no optimizer"
            )


def install() -> None:
    if OPTIONS in os.environ:
        process = _Process(json.loads(os.environ[OPTIONS]))
        for name in _OPTIMIZERS:
            wrapt.register_post_import_hook(process.optimizers_loaded, name)
        wrapt.register_post_import_hook(process.hook_loaded, "tevent.hook._hook")
        atexit.register(process.exit)  # as the first, it runs after the hooks have closed
