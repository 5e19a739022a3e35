"""Registers the optimizers of `tevent.watch` before the first of them has updated."""

from __future__ import annotations

import gc
import itertools
from typing import Any

import torch

from tevent.adapter import Clock, Listener
from tevent.pytorch._models import Models
from tevent.pytorch._optimizers import Optimizers, parameters_of

_MOST_OPTIMIZERS = 8  # more are one for each parameter, which update within the backward pass


def _subclasses(kind: type) -> set[type]:
    return {kind}.union(*map(_subclasses, kind.__subclasses__()))


class OptimizerSearch(Listener):
    """The first step must already know which updates end it: a GAN's two, or one after several
    micro-batches. Nothing links a parameter to its optimizer, so this looks through the heap, once.
    """

    def __init__(self, models: Models, optimizers: Optimizers, clock: Clock) -> None:
        self._models, self._optimizers, self._clock = models, optimizers, clock
        self._has_searched, optimizers.registers_found = False, True

    def between_steps(self) -> None:
        if self._has_searched or self._clock.mode in ("EVAL", "PREDICT"):
            return
        self._has_searched = True
        found = [] if self._clock.optimizers else self._search()
        self._optimizers.registers_found = are_few = len(found) <= _MOST_OPTIMIZERS
        for optimizer in found if are_few else ():
            self._optimizers.register(optimizer, None)

    def _search(self) -> list[Any]:
        """In the order of the models' parameters, and without those that another holds."""
        self._models.resurvey(self._models.roots)  # they may have been sharded since
        parameters = (p for root in self._models.roots for p in root.parameters.values())
        places = {id(parameter): place for place, parameter in enumerate(parameters)}
        kinds, found = _subclasses(torch.optim.Optimizer), {}
        objects = gc.get_objects()
        for each in itertools.compress(objects, map(kinds.__contains__, map(type, objects))):
            if "_optimizer_step_pre_hooks" in vars(each):
                own = [places[key] for key in map(id, parameters_of(each)) if key in places]
                if own:
                    found[each] = min(own)
        held = {id(part) for optimizer in found for part in vars(optimizer).values()}
        return sorted((each for each in found if id(each) not in held), key=found.__getitem__)
