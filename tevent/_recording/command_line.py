"""Masks what looks secret in a command line. In doubt, it masks."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

from tevent.store.redaction import redacted

_MASK = "***"
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
# Matched against each word of a name, so that `tokenizer` and `max_tokens` stay readable.
_SECRET_WORD = re.compile(
    r"\w*(password|passwd|passphrase|secret|token|credential|signature|cookie)"
    r"|(api|access|secret|private|account|auth|license)?key"
    r"|pass|pwd|pw|o?auth|authorization|bearer|sig|sas|pat|creds|credentials|secrets"
)
_OPTION = re.compile(r"--?[\w.-]+")
# A name and its separator anywhere in an argument: a query, JSON, a header or a shell command.
_NAME = re.compile(r"""(?<![\w.-])(?:([\w.-]+)\\?["']?\s*(?:=|:(?!//))|(--[\w.-]+)\s)\s*""")
_USER_INFO = re.compile(r"(?<=://)\S+@|(?<![^\s=])[^\s/:=@]+:(?!//)[^\s@]+@")
_TOKEN = re.compile(
    r"(?<![A-Za-z0-9])(?:hf_|gh[pousr]_|github_pat_|glpat-|sk-|xox[a-z]-|AIza|eyJ)"
    r"(?=[\w.-]*[A-Z0-9])[\w.-]{16,}"
    r"|(?=[A-Za-z]*[0-9])[A-Za-z0-9]{32,}"  # a hexadecimal or random key
    r"|(?<![^\s=])(?=\S*[A-Z])(?=\S*[0-9])[A-Za-z0-9+][A-Za-z0-9/+]{39}(?!\S)"  # an AWS one
    r"|-----BEGIN [\s\S]*"
)


def _is_secret_name(name: str) -> bool:
    return any(_SECRET_WORD.fullmatch(word.lower()) for word in _WORD.findall(name))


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
    masked, follows_secret_option = [], False
    for given in map(str, arguments):
        argument = given.encode(errors="backslashreplace").decode()  # it may not be Unicode
        is_option = bool(_OPTION.fullmatch(argument))
        if follows_secret_option and not argument.startswith("--"):
            masked.append(_MASK)
        else:
            masked.append(redacted(_masked(argument), "", variables))
        follows_secret_option = is_option and _is_secret_name(argument)
    return masked
