"""Decodes a YAML file."""

from __future__ import annotations

import os
import re
from typing import Any

import yaml

from tevent.config._spelling import quoted
from tevent.exceptions import SMDebugValueError

_TAG = "tag:yaml.org,2002:"
_DIGITS = r"(?:0|[1-9][0-9_]*)"


class _Loader(yaml.SafeLoader):
    """Reads numbers as people mean them.

    To YAML 1.1, 1e-3 is a string, 010 is 8, 1:30 is 90 and 2026-01-31 is a date. Here the first is
    a number, and the others stay text.
    """

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [entry for entry in entries if entry[0].endswith((":null", ":bool", ":merge"))]
        for first, entries in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """PyYAML would let the last of two equal keys win in silence."""
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    problem = f"the key {quoted(key.value)} appears twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return node


for _kind, _pattern in (
    ("int", _DIGITS),
    ("float", rf"(?:{_DIGITS}(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?|\.inf"),
):
    _Loader.add_implicit_resolver(
        _TAG + _kind, re.compile(rf"[-+]?(?:{_pattern})\Z"), list("-+.0123456789")
    )


def read_yaml_document(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The mapping in a UTF-8 file, or in a UTF-16 one with a byte-order mark."""
    try:
        # Given a stream, PyYAML's errors quote no line of the file, which might hold a secret.
        with open(path, "rb") as file:
            document = yaml.load(file, _Loader)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        problem = " ".join(str(error).split())
        raise SMDebugValueError(f"{path} is not valid YAML: {problem}") from None
    if not isinstance(document, dict):
        found = "nothing" if document is None else f"{quoted(document):.60}"
        raise SMDebugValueError(f"{path} must hold lines like `key: value`, but holds {found}")
    return document
