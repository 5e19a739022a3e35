"""Takes the values out of a command line, since any of them may be a secret."""

from __future__ import annotations

import re
from collections.abc import Sequence

_MASK = "***"
_NAME = re.compile(
    r"""--[A-Za-z][\w.-]*(?:=|\Z)           # --name, or --name=value
      | -[A-Za-z]                           # -p, or -pvalue
      | [+~]*[A-Za-z_][\w.-]*=(?=[^=])      # name=value, but not the padding of Base64""",
    re.VERBOSE | re.ASCII,
)
# What follows an option may be its value, even if it starts with a dash. So the test for a name is
# stricter there: a mix of capitals and digits is taken for a random token.
_NAME_AFTER_OPTION = re.compile(r"--(?:[a-z][a-z0-9_.-]*|[A-Za-z][A-Za-z_.-]*)(?:=|\Z)|-[A-Za-z]\Z")


def without_values(command: Sequence[object]) -> list[str]:
    """The script and the names of its options.

    >>> without_values(["train.py", "data/", "--lr", "0.1", "model.depth=4", "-phunter2"])
    ['train.py', '***', '--lr', '***', 'model.depth=***', '-p***']
    """
    arguments = list(map(str, command))
    # The script's path may not be Unicode.
    kept = [script.encode(errors="backslashreplace").decode() for script in arguments[:1]]
    follows_option = False
    for at, argument in enumerate(arguments[1:], 1):
        if argument == "--":
            return [*kept, argument, *[_MASK] * len(arguments[at + 1 :])]
        match = (_NAME_AFTER_OPTION if follows_option else _NAME).match(argument)
        name = match[0] if match else ""
        kept.append(name if name and name == argument else name + _MASK)
        follows_option = bool(_NAME.match(argument)) and argument[0] == "-" and "=" not in argument
    return kept
