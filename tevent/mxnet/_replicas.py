"""Reads a Parameter's value and gradient, however many contexts hold it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
from mxnet import autograd
from mxnet.gluon import Parameter, Trainer
from mxnet.ndarray import NDArray, sparse

from tevent.mxnet._arrays import numpy_copy, sample_of_array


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
    scale = loss_scale_of(parameter)
    if len(arrays) == 1 and scale == 1:
        return arrays[0]
    if arrays[0].stype == "row_sparse":
        with autograd.pause():
            rows = sparse.add_n(*(array.as_in_context(arrays[0].ctx) for array in arrays))
            return rows if scale == 1 else rows.astype(_wide(rows.dtype)) / scale
    total = numpy_copy(arrays[0])
    with np.errstate(all="ignore"):
        for array in arrays[1:]:
            total += numpy_copy(array)
        return total if scale == 1 else total.astype(_wide(total.dtype)) / scale


def _wide(dtype: Any) -> Any:
    return np.promote_types(dtype, np.float32).type


def sample_of(parameter: Parameter, replicas: Iterable[int]) -> Any:
    """Some elements of `gradient_of`. A sparse gradient gives none."""
    if parameter._grad_stype != "default":
        return np.zeros(0)
    with np.errstate(all="ignore"):
        total = sum(sample_of_array(parameter._grad[replica]) for replica in replicas)
        return total / loss_scale_of(parameter)


def is_summed_across_machines(trainer: Trainer | None) -> bool:
    """By a key-value store, or by a subclass such as Horovod's. An asynchronous store sums none."""
    if trainer is None:
        return False
    store = trainer._kvstore_params["kvstore"]
    kind = str(getattr(store, "type", store)).lower()
    is_shared = kind in ("horovod", "byteps") or ("dist" in kind and "async" not in kind)
    return is_shared or type(trainer)._allreduce_grads is not Trainer._allreduce_grads


def loss_scale_of(parameter: Parameter) -> float:
    trainer = parameter._trainer
    original = getattr(trainer, "_amp_original_scale", None)
    return float(original / trainer._scale) if original else 1.0
