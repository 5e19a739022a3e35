"""The states of the global random generators that a forward pass may draw from."""

from __future__ import annotations

import random
from typing import Any

import numpy as np
import torch

from tevent.pytorch._batches import tensor_of


class GeneratorStates:
    """Cheap to take. `arrays` makes them storable."""

    def __init__(self, device: torch.device) -> None:
        self._python, self._numpy = random.getstate(), np.random.get_state(legacy=False)
        self._torch = {"cpu": torch.get_rng_state()}
        if device.type not in ("cpu", "meta"):
            self._torch[device.type] = torch.get_device_module(device).get_rng_state(device)

    def arrays(self) -> dict[str, Any]:
        _, words, gaussian = self._python
        arrays: dict[str, Any] = {name: state.numpy() for name, state in self._torch.items()}
        arrays["python"] = np.array([*words, *([] if gaussian is None else [gaussian])], float)
        numpy: Any = self._numpy
        if numpy["bit_generator"] == "MT19937":
            rest = numpy["state"]["pos"], numpy["has_gauss"], numpy["gauss"]
            arrays["numpy"] = np.array([*numpy["state"]["key"], *rest], float)
        return arrays


def restore(arrays: dict[str, Any], device: torch.device) -> None:
    torch.set_rng_state(tensor_of(arrays["cpu"]))
    if device.type != "cpu" and device.type in arrays:
        torch.get_device_module(device).set_rng_state(tensor_of(arrays[device.type]), device)
    version, words, _ = random.getstate()
    stored, count = arrays["python"].tolist(), len(words)
    random.setstate((version, tuple(map(int, stored[:count])), next(iter(stored[count:]), None)))
    if "numpy" in arrays:
        *key, position, has_gaussian, gaussian = arrays["numpy"].tolist()
        state = np.array(key, np.uint32), int(position), int(has_gaussian), gaussian
        np.random.set_state(("MT19937", *state))
