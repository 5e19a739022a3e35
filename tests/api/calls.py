"""Holds the calls that the docs write in `code spans` to the code's signatures.

In any call, each keyword must exist. A *signature* is a call in a heading or in the first cell of a
table's row, or one with `*` or `=None`, that passes no string. Readers take its words for keywords,
so they must be the parameters' real names, in their order and with their defaults.
"""

import ast
import contextlib
import re
from collections import defaultdict

from tests.api.surface import OWN_ENVIRONMENT, parameters_of, public_names
from tests.test_docs import PAGES

_CALL = re.compile(r"([A-Za-z_][\w.]*)\((.+)\)")
_ARGUMENT = re.compile(r"""(?:"[^"]*"|'[^']*'|\([^)]*\)|\[[^]]*\]|\{[^}]*\}|[^,])+""")


def _calls(text):
    for line in re.sub(r"(?ms)^```.*?^```", "", text).splitlines():
        lead = re.match(r"#+ .*|\| `[^|]*|", line).end()
        for span in re.finditer(r"`([^`]+)`", line):
            if call := _CALL.fullmatch(span[1]):
                arguments = [found.strip() for found in _ARGUMENT.findall(call[2])]
                is_signature = span.start() < lead or "*" in arguments or "=None" in call[2]
                is_signature &= not any(a[0] in "\"'" for a in arguments)
                yield span[1], call[1], arguments, is_signature


def _fault(arguments, is_signature, parameters):
    named = {p.name: p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    positional = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
    is_by_position = True
    for at, argument in enumerate(arguments):
        word = re.fullmatch(r"([a-z_][a-z_\d]*)(?:=(.+))?", argument)
        is_by_position &= argument not in ("*", "...")
        if not word or not (is_signature or word[2]):
            continue
        name, default = word.groups()
        if name not in named:
            if not (default and takes_any):
                return f"there is no parameter {name}"
        elif is_signature:
            if is_by_position and not default and positional[at : at + 1] != [name]:
                return f"{name} is not at that position"
            with contextlib.suppress(ValueError, SyntaxError):
                if default and ast.literal_eval(default) not in (..., named[name].default):
                    return f"the default of {name} is {named[name].default!r}"
    return None


def untrue_calls(text, names):
    """A call that no public name has is another library's."""
    by_name = defaultdict(dict)
    for path, thing in names:
        by_name[path.rpartition(".")[2]][path] = thing
    for span, path, arguments, is_signature in _calls(text):
        known = by_name[path.rpartition(".")[2]]
        meant = [known[path]] if path in known else known.values()
        faults = [_fault(arguments, is_signature, parameters_of(thing)) for thing in meant]
        if faults and all(faults):
            yield f"{span}: {faults[0]}"


def untrue_calls_in_docs(environment):
    names = [*public_names(environment)]
    if environment != "main":  # its page also shows the names at the top of tevent
        names += public_names("main", depth=0)
    return [
        f"{page.name}: {fault}"
        for page in PAGES
        if environment == (page.stem if page.stem in OWN_ENVIRONMENT else "main")
        for fault in untrue_calls(page.read_text(), names)
    ]
