"""A file in which a process that may be killed at any moment says how far it has come."""

import collections
import json
import os


class Journal:
    def __init__(self, path):
        self.path, self._position = path, 0
        self._entries = collections.defaultdict(list)
        path.write_bytes(b"")

    def add(self, kind, value=None):
        """By one write, so that threads need no lock."""
        with open(self.path, "ab", buffering=0) as file:
            file.write(json.dumps([kind, value]).encode() + b"\n")

    def __getitem__(self, kind):
        """The values of that kind so far."""
        if os.path.getsize(self.path) > self._position:
            with open(self.path, "rb") as file:
                file.seek(self._position)
                *lines, _ = file.read().split(b"\n")
            for line in lines:
                self._position += len(line) + 1
                entry = json.loads(line)
                self._entries[entry[0]].append(entry[1])
        return self._entries[kind]
