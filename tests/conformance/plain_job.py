"""The conformance job with no adapter: the script hands its arrays to `tevent.Hook`."""

import numpy as np

import tevent
from tests.conformance.suite import GRADIENTS, LEARNING_RATE, SHAPES, Job, by_formula
from tevent import modes


class NumPyJob(Job):
    hook_class = tevent.Hook
    finds_tensors = False

    def __init__(self, weights):
        self.parameters, self.hook = dict(weights), None

    def compute(self, x, y):
        return by_formula(self.parameters, x, y)

    def attach(self, hook):
        self.hook = hook

    def run(self, mode, batches):
        for batch in batches:
            values = self.compute(*batch)
            gradients = {name: values.pop(name) for name in GRADIENTS}
            if self.hook:
                self.hook.set_mode(mode)
                self.hook.begin_step()
                self.hook.save_tensors(values)
            if mode is modes.TRAIN:
                if self.hook:
                    self.hook.save_tensors(gradients)
                for path, gradient in zip(SHAPES, gradients.values(), strict=True):
                    self.parameters[path] = self.parameters[path] - LEARNING_RATE * gradient

    def observe(self, x, y):
        return {name: np.array(value) for name, value in self.compute(x, y).items()}

    def weights(self):
        return {path: np.array(value) for path, value in self.parameters.items()}

    def traces(self):
        return None
