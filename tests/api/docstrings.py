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
from tests.api.surface import environment_of, parameters_of, public_modules, public_names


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
    """The docstrings that have examples, by module and in the order of its source."""
    homes = {module: [module] for module in public_modules(environment)}
    for thing in dict.fromkeys(map(inspect.unwrap, _distinct(environment))):
        home = sys.modules[thing.__module__]
        if environment_of(home.__name__) == environment:
            homes.setdefault(home, [home]).append(thing)
    for home, things in homes.items():
        texts = {thing: thing.__doc__ for thing in things if ">>>" in (thing.__doc__ or "")}
        ordered = sorted(texts, key=lambda thing: inspect.getsourcelines(thing)[1])
        yield home, [(getattr(t, "__qualname__", "__doc__"), texts[t]) for t in ordered]


def parse_examples(environment):
    for home, texts in _examples(environment):
        for name, text in texts:
            for example in doctest.DocTestParser().get_examples(text):
                ast.parse(example.source, f"{home.__name__}.{name}")


def failing_examples(environment, folder, monkeypatch):
    """The examples of one module share their variables and an empty folder, and have no network.
    One that uses a variable of the reader's, such as `model`, runs only as far as that."""

    def refuse(*_, **__):
        raise PermissionError("an example must not use the network; mark it `# doctest: +SKIP`")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    runner = doctest.DebugRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    for home, texts in _examples(environment):
        (folder / home.__name__).mkdir()
        monkeypatch.chdir(folder / home.__name__)
        variables = {**vars(home), "__name__": "__main__", "np": np, "tevent": tevent}
        for name, text in texts:
            where = f"{home.__name__}.{name}"
            test = doctest.DocTestParser().get_doctest(text, variables, where, None, None)
            try:
                with warnings.catch_warnings():  # which an example may change
                    runner.run(test, clear_globs=False)
            except doctest.DocTestFailure as failure:
                yield f"{where}: {failure.example.source.strip()} gives {failure.got.strip()}"
            except doctest.UnexpectedException as failure:
                if not isinstance(error := failure.exc_info[1], NameError):
                    yield f"{where}: {failure.example.source.strip()} raises {error!r}"
            variables = test.globs
