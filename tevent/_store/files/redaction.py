"""Keeps credentials out of messages and out of meta/."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

_SECRET_NAME = re.compile("key|secret|token|pass|credential|auth|connection_string", re.IGNORECASE)
_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
_USER_INFO = re.compile(r"(?<=://)[^/:@\s]*:([^@\s]*(?:@[^@/\s]*)*)@")
# What a server may quote of credentials that came from a profile or a role, which are unknown here.
_QUOTED = re.compile(
    r"(?:(?<=Credential=)|(?<=Signature=)|(?<=Token=)|(?<=[?&]sig=))[^\s,&]+|\bA[KS]IA\w{16}\b"
)
_SHORTEST_SECRET = 6  # masking a shorter one, such as "test", would garble the message


def _secrets(options: Mapping[str, Any], secret: bool = False) -> Iterator[str]:
    for name, value in options.items():
        hidden = secret or bool(_SECRET_NAME.search(str(name)))
        if isinstance(value, Mapping):
            yield from _secrets(value, hidden)
        elif hidden and isinstance(value, str):
            yield value


def redacted(text: str, url: str, storage_options: Mapping[str, Any]) -> str:
    """The text with every credential of the URL, the options and the AWS variables masked."""
    secrets = [*_secrets(storage_options), *_USER_INFO.findall(url)]
    secrets += (os.environ.get(variable, "") for variable in _VARIABLES)
    text = _USER_INFO.sub("", text)
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, "***")
    return _QUOTED.sub("***", text)


def has_user_info(url: str) -> bool:
    return bool(_USER_INFO.search(url))
