"""Checks the docstrings of the public names, and their examples."""

import ast
import doctest
import inspect
import re
import socket
import sys
import warnings

import numpy as np

import tevent
from tests.api.surface import parameters_of, public_modules, public_names


def _docstring(thing):
    """A method may inherit it. A class's also covers its constructor."""
    if not inspect.isclass(thing):
        return inspect.getdoc(thing) or ""
    own = vars(thing).get("__doc__") or ""
    if not own or own.startswith(f"{thing.__name__}("):  # which a dataclass makes up
        return ""
    bases = [base for base in thing.__mro__ if base.__module__.startswith("tevent")]
    parts = [text for base in bases for text in (base.__doc__, base.__init__.__doc__) if text]
    return "\n".join(parts)


def _distinct(environment):
    return {thing: path for path, thing in reversed([*public_names(environment)])}


def lacks(thing):
    if not (text := _docstring(thing)):
        return ["a docstring"]
    return [p.name for p in parameters_of(thing) if not re.search(rf"\b{p.name}\b", text)]


def undocumented(environment):
    found = {path: lacks(thing) for thing, path in _distinct(environment).items()}
    return sorted(f"{path} lacks {', '.join(words)}" for path, words in found.items() if words)


def _examples(environment):
    things = {**{m: m.__name__ for m in public_modules(environment)}, **_distinct(environment)}
    for thing, path in things.items():
        home = thing if inspect.ismodule(thing) else sys.modules[thing.__module__]
        names = {**vars(home), "np": np, "tevent": tevent}
        test = doctest.DocTestParser().get_doctest(thing.__doc__ or "", names, path, None, None)
        if test.examples:
            yield test


def parse_examples(environment):
    for test in _examples(environment):
        for example in test.examples:
            ast.parse(example.source, test.name)


def failing_examples(environment, folder, monkeypatch):
    """Each runs in an empty folder, without a network. One that uses a variable of the reader's,
    such as `trial` or `model`, runs as far as that."""

    def refuse(*_, **__):
        raise PermissionError("an example must not use the network; mark it `# doctest: +SKIP`")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    runner = doctest.DebugRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    for test in _examples(environment):
        (folder / test.name).mkdir()
        monkeypatch.chdir(folder / test.name)
        try:
            with warnings.catch_warnings():  # which an example may change
                runner.run(test)
        except doctest.DocTestFailure as failure:
            yield f"{test.name}: {failure.example.source.strip()} gives {failure.got.strip()}"
        except doctest.UnexpectedException as failure:
            if not isinstance(error := failure.exc_info[1], NameError):
                yield f"{test.name}: {failure.example.source.strip()} raises {error!r}"
