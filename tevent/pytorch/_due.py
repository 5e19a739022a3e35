"""What one plan wants of the registered models' parameters."""

from __future__ import annotations

import torch

from tevent.adapter import Plan, Request
from tevent.pytorch._models import Models
from tevent.pytorch._names import Root
from tevent.pytorch._tensors import is_plain

_HAS_EXCHANGE_API = hasattr(torch.Tensor, "__dlpack_c_exchange_api__")


class DueParameters:
    def __init__(self, plan: Plan, roots: list[Root]) -> None:
        self.requests: list[Request] = []
        self.parameters: list[torch.Tensor] = []
        self.gradients: dict[int, list[Request]] = {}
        """By the id of the parameter."""
        self.differentiated: list[torch.Tensor] = []
        self.names: dict[int, str] = {}
        """Of all parameters, by id."""
        self._plain_at: tuple[list[int], list[int]] | None = None
        for root in roots:
            for name, parameter in root.parameters.items():
                self.names.setdefault(id(parameter), name)
                if request := plan.request(name, "parameter"):
                    self.requests.append(request)
                    self.parameters.append(parameter)
                if request := plan.request(f"gradient/{name}", "gradient"):
                    self.gradients.setdefault(id(parameter), []).append(request)
                    self.differentiated.append(parameter)

    def can_be_read_directly(self) -> bool:
        """Whether the core may take the parameters as they are. Checking each costs more than
        reducing a small one, so that is repeated only when one of them has moved in memory,
        or its storage has been resized."""
        if self._plain_at is None or self._places() != self._plain_at:
            plain = _HAS_EXCHANGE_API and all(map(is_plain, self.parameters))
            self._plain_at = self._places() if plain else None
        return self._plain_at is not None

    def _places(self) -> tuple[list[int], list[int]] | None:
        try:
            storages = map(torch.Tensor.untyped_storage, self.parameters)
            sizes = list(map(torch.UntypedStorage.nbytes, storages))
            return list(map(torch.Tensor.data_ptr, self.parameters)), sizes
        except RuntimeError:
            return None


def due_parameters(plan: Plan, models: Models) -> DueParameters:
    return plan.derived(models.version, lambda: DueParameters(plan, models.roots))
