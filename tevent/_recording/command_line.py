"""Masks what looks secret in a command line. In doubt, it masks."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Sequence

from tevent.store.redaction import redacted

_MASK = "***"
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
# Matched against each word of a name, so that `tokenizer` and `max_tokens` stay readable.
_SECRET_WORD = re.compile(
    r"\w*(pass(word|wd|phrase|code)|secret|key|credential|signature|cookie|webhook)s?|\w*token"
    r"|(db|user|admin)?pass|pwd|pw|o?auth|authorization|bearer|jwt|sig|sas|pat|creds"
)
_LONE_NAME = re.compile(r"[\w.-]+[=:]?")
# A name and its separator anywhere in an argument: a query, JSON, a header or a shell command.
_NAME = re.compile(r"""(?<![\w.-])(?:([\w.-]+)\\?["']?]?\s*(?:=|:(?!//))|(-[\w.-]+|Bearer)\s)\s*""")
_USER_INFO = re.compile(r"(?<=://)\S+@|(?<![^\s=])[^\s/:=@]+:(?!//)[^\s@]+@")
_TOKEN = re.compile(
    r"(?<![A-Za-z0-9])(?:hf_|gh[pousr]_|github_pat_|glpat-|sk-|xox[a-z]-|AIza|eyJ)"
    r"(?=[\w.-]*[A-Z0-9])[\w.-]{16,}"
    r"|(?<![A-Za-z0-9])(?=[A-Za-z]*[0-9])[A-Za-z0-9]{32,}"  # a hexadecimal or random key
    r"|(?<![^\s=])(?=\S*[A-Z])(?=\S*[0-9])[A-Za-z0-9+][A-Za-z0-9/+]{39}(?!\S)"  # an AWS one
    r"|-----BEGIN [\s\S]*"
)


def _is_secret_name(name: str) -> bool:
    return any(_SECRET_WORD.fullmatch(word.lower()) for word in _WORD.findall(name))


def _secrets_after(argument: str) -> float:
    """How many: `--api-key`, `--api-keys`, or `DB.PASSWORD` in a list of names and values."""
    words = _WORD.findall(argument) if _LONE_NAME.fullmatch(argument) else []
    if not _is_secret_name(" ".join(words if argument.startswith("-") else words[-1:])):
        return 0
    return math.inf if argument.startswith("-") and argument.endswith("s") else 1


def _masked(argument: str) -> str:
    argument = _USER_INFO.sub(f"{_MASK}@", argument)
    for match in _NAME.finditer(argument):
        if _is_secret_name(match[1] or match[2]):  # where its value ends cannot be told
            argument = argument[: match.end()] + _MASK
            break
    return _TOKEN.sub(_MASK, argument)


def masked_arguments(arguments: Sequence[object]) -> list[str]:
    # The shell may have put one of these anywhere. PWD is a folder.
    variables = {
        f"secret {name}": value
        for name, value in os.environ.items()
        if name != "PWD" and _is_secret_name(name)
    }
    masked, secrets_to_come = [], 0.0
    for given in map(str, arguments):
        argument = given.encode(errors="backslashreplace").decode()  # it may not be Unicode
        is_secret = secrets_to_come > 0 and not argument.startswith("--")
        masked.append(_MASK if is_secret else redacted(_masked(argument), "", variables))
        secrets_to_come = max(secrets_to_come - 1 if is_secret else 0, _secrets_after(argument))
    return masked
