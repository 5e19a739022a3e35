"""Reads a Parameter's value and gradient, however many contexts hold it."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
from mxnet.gluon import Parameter
from mxnet.ndarray import NDArray

from tevent.mxnet._arrays import numpy_copy


def is_initialized(parameter: Parameter) -> bool:
    return parameter._data is not None


def value_of(parameter: Parameter) -> NDArray:
    """The first context's replica."""
    trainer = parameter._trainer
    if (
        parameter._stype == "row_sparse"
        and trainer
        and trainer._kv_initialized
        and parameter not in trainer._params_to_init
    ):
        return parameter._reduce()  # the key-value store holds it; a replica has only some rows
    return parameter._data[0]


def gradient_of(parameter: Parameter, replicas: Iterable[int]) -> object:
    """The sum over those replicas, which is what the Trainer forms, without AMP's loss scale."""
    arrays = [parameter._grad[replica] for replica in replicas]
    scale = _loss_scale(parameter)
    if len(arrays) == 1 and scale == 1:
        return arrays[0]
    total = numpy_copy(arrays[0])
    with np.errstate(all="ignore"):
        for array in arrays[1:]:
            total += numpy_copy(array)
        if scale == 1:
            return total
        return total.astype(np.promote_types(total.dtype, np.float32)) / scale


def _loss_scale(parameter: Parameter) -> float:
    trainer = parameter._trainer
    original = getattr(trainer, "_amp_original_scale", None)
    return float(original / trainer._scale) if original else 1.0
