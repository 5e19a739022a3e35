"""What each recorded name is to the diagnosis: its role, its layer and its shape."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tevent.analysis._names import is_setting, layer_of
from tevent.config._naming import FINAL, HAND_SAVED_KINDS, is_loss
from tevent.trials._rows import Column, Rows
from tevent.trials._run import Run

UNUSED, PARAMETER, GRADIENT, UPDATE, OUTPUT, INPUT, LOSS_INPUT, LOSS, SETTING = range(9)
"""An INPUT is a model's own. A SETTING is a learning rate, or what a loss scaler reports."""
_BY_KIND = {"parameter": PARAMETER, "gradient": GRADIENT, "update": UPDATE, "output": OUTPUT}
_BY_COLLECTION = {"gradients": GRADIENT, "weights": PARAMETER, "losses": LOSS}
_LOSS_INPUT = re.compile(r"(?i)(loss|criterion)\w*_input_\d+$")
_MULTIPLIES = re.compile(r"Linear|Conv|Dense|RNN|LSTM|GRU|Attention|^$")
_DETAILS = ("name", "kind", "step", "seq", "layer", "layer_type", "dtype", "shape", "shard")


@dataclass(frozen=True)
class Tensor:
    """As its first row describes it."""

    name: str
    role: int
    layer: str | None
    layer_type: str
    dtype: str
    shape: tuple[int, ...]
    order: tuple[int, int]
    """Its first step, and its place in that step."""
    is_by_hand: bool

    @cached_property
    def stem(self) -> str:
        """For a gradient or an update, the name of its parameter."""
        return self.name.partition("/")[2] if self.role in (GRADIENT, UPDATE) else self.name

    @cached_property
    def owner(self) -> str:
        """Its layer, going by its name where the run has no layers."""
        if self.layer is not None:
            return self.layer
        return layer_of(self.name) or re.sub(r"[._/][^._/]*$", "", self.stem or self.name)

    @property
    def is_matrix(self) -> bool:
        """Whether it is a weight that multiplies a layer's input, unlike an embedding table."""
        return len(self.shape) > 1 and bool(_MULTIPLIES.search(self.layer_type))

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype

    @cached_property
    def size(self) -> int:
        return math.prod(self.shape)


class Tensors:
    """The tensors by the numbers that `run.source` gives their names."""

    def __init__(self, run: Run, is_chosen: Callable[[str], bool]) -> None:
        self._run, self._is_chosen = run, is_chosen
        self.by_number: dict[int, Tensor] = {}
        self._roles = np.zeros(0, np.int8)
        """-1 for a name of which no row has come."""

    def roles(self, rows: Rows) -> Column:
        """Each row's role. It reads the details of the names that are new."""
        numbers, names = rows["name"], rows.source.names
        self._roles = np.append(self._roles, np.full(len(names) - len(self._roles), -1, np.int8))
        if len(new := rows.take(self._roles[numbers] < 0)):
            new = new.sorted(-new["step"]).last_of_each("name")
            kinds = (new.text("kind", at) for at in range(len(new)))
            self._roles[new["name"]] = list(map(self._role, new.map("name", str, object), kinds))
            self._describe(new.take(self._roles[new["name"]] != UNUSED))
        return self._roles[numbers]

    def _role(self, name: str, kind: str) -> int:
        if not self._is_chosen(name) or name.startswith(FINAL):
            return UNUSED
        if is_loss(name, kind):
            return LOSS
        if is_setting(name):
            return SETTING
        if kind == "input":
            return LOSS_INPUT if _LOSS_INPUT.search(name) else INPUT
        if kind in HAND_SAVED_KINDS:
            holders = self._run.source.membership().holders(name)
            return next((role for key, role in _BY_COLLECTION.items() if key in holders), UNUSED)
        return _BY_KIND.get(kind, UNUSED)

    def _describe(self, new: Rows) -> None:
        numbers = {new.text("name", at): int(new["name"][at]) for at in range(len(new))}
        self._roles[new["name"]], roles = UNUSED, self._roles.copy()  # if its row is unreadable
        steps = (int(new["step"].min()), int(new["step"].max())) if numbers else (0, -1)
        rows = self._run.read(_DETAILS, list(numbers), steps)
        rows = rows.sorted(-rows["step"], -rows["seq"]).last_of_each("name")
        has_input = any(tensor.role == INPUT for tensor in self.by_number.values())
        for row in reversed(rows.arrow().to_pylist()):
            role = int(roles[number := numbers[row["name"]]])
            # Where no layer is known, the first input is the model's.
            if role == INPUT and (row["layer"] or (row["layer"] is None and has_input)):
                continue
            has_input |= role == INPUT
            shape = row["shard"]["global_shape"] if row["shard"] else row["shape"]
            self._roles[number] = role
            self.by_number[number] = Tensor(
                name=row["name"],
                role=role,
                layer=row["layer"],
                layer_type=row["layer_type"] or "",
                dtype=row["dtype"],
                shape=tuple(shape),
                order=(row["step"], row["seq"]),
                is_by_hand=row["kind"] in HAND_SAVED_KINDS,
            )
