"""Holds the code to released.txt."""

import functools
import importlib
import inspect
from pathlib import Path

from tests.api.surface import environment_of

LINES = Path(__file__).with_suffix(".txt").read_text().splitlines()
COMMANDS = {words[1]: words[2:] for words in map(str.split, LINES) if words[0] == "$"}


def _signature_breaks(old, new):
    positional = [p.name for p in new.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
    for at, (name, was) in enumerate(old.items()):
        if was.kind is was.POSITIONAL_ONLY:
            name = positional[at] if at < len(positional) else name
        if (now := new.get(name)) is None:
            yield f"has lost {name}"
        elif was.kind is not was.KEYWORD_ONLY and positional[at : at + 1] != [name]:
            yield f"has moved {name}"
        elif now.kind is now.POSITIONAL_ONLY and was.kind is not now.kind:
            yield f"no longer takes {name} as a keyword"
        elif was.default is not was.empty and (
            now.default is now.empty or was.default not in (..., now.default)
        ):
            yield f"has changed the default of {name}"
    for name, now in list(new.items())[len(old) :]:
        is_variadic = now.kind in (now.VAR_POSITIONAL, now.VAR_KEYWORD)
        if name not in old and now.default is now.empty and not is_variadic:
            yield f"now requires {name}"


def line_breaks(line):
    path, _, parameters = line.removesuffix(")").partition("(")
    module, names = path.split(":")
    *owners, name = names.split(".")
    owner = functools.reduce(getattr, owners, importlib.import_module(module))
    if not hasattr(owner, name):
        fields = getattr(owner, "__dataclass_fields__", ())
        return [] if name in fields else [f"{path} is gone"]
    if not parameters:
        return []
    old = inspect.signature(eval(f"lambda {parameters}: None")).parameters
    new = inspect.signature(getattr(owner, name)).parameters
    return [f"{path} {fault}" for fault in _signature_breaks(old, new)]


def breaks(environment):
    names = (line for line in LINES if line[0] not in "#$")
    lines = [line for line in names if environment_of(line.split(":")[0]) == environment]
    assert lines
    return [fault for line in lines for fault in line_breaks(line)]
