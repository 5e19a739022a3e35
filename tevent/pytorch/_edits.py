"""Tells clipping from other changes that a script makes to a gradient, by a sample of it."""

from __future__ import annotations

from typing import Literal

import numpy as np
import torch

from tevent.adapter import GradientChange
from tevent.pytorch._optimizers import Scale

_SAMPLE_SIZE = 256
Way = Literal["in place", "assigned", "hooked"]


def sample_of(gradient: torch.Tensor, scale: Scale) -> torch.Tensor | None:
    """An unscaled copy of evenly spaced elements, on the gradient's device."""
    is_ordinary = type(gradient) is torch.Tensor and gradient.layout is torch.strided
    if not (is_ordinary and gradient.is_floating_point() and gradient.numel()):
        return None
    every = gradient.numel() // _SAMPLE_SIZE | 1
    places = torch.arange(0, gradient.numel(), every, device=gradient.device)
    sample = gradient.detach().take(places).float()
    return sample if scale is None else sample / scale.to(sample.device)


def kind_of_change(
    before: torch.Tensor, after: torch.Tensor, passes: int, way: Way, is_coarse: bool
) -> Literal["clipping", "edit", "unknown"]:
    """Waits for the device, so ask only about a gradient that is known to have changed.

    Args:
        before: The sample as the backward pass left it.
        after: The sample now.
        passes: How many passes the gradient is the sum of. The script may have taken the mean.
        way: How it was changed.
        is_coarse: Whether it has 16 bits.
    """
    old, new = (sample.cpu().double().numpy() for sample in (before, after))
    if not np.isfinite(old).all():
        return "unknown"
    change = GradientChange([old], [new], is_coarse)
    if change.is_uniform and (change.divisor(passes) or 1) > 1:
        return "edit"
    is_scaled = change.is_uniform and change.ratio > 0
    if way == "hooked" and passes > 1 and not is_scaled:  # clipped parts can sum to anything
        is_masked = (np.isclose(new, old, atol=0) | (new == 0)).all()
        keeps_size = abs(new).max() > abs(old).max() / 20  # else clipped parts have cancelled
        return "edit" if is_masked and keeps_size else "clipping"
    # Any smaller value would pass for a clipped one where all elements are alike.
    if not (change.is_shrunk and abs(old).min() < abs(old).max() and (old != new).any()):
        return "unknown"
    if is_scaled and way == "assigned":
        divisor = 1 / change.ratio
        return "edit" if abs(divisor - round(divisor)) < 1e-5 * divisor < 1e-3 else "clipping"
    return "edit" if ((new == 0) & (old != 0)).any() else "clipping"
