"""NumPy arrays of any dtype as PyTorch tensors, and back."""

import numpy as np
import torch

from tests.core.reference import dtype_of


def as_tensor(values, device="cpu"):
    """It keeps the array's place within 16 bytes."""
    start = values.ctypes.data % 16
    memory = torch.zeros(start + values.nbytes + 16, dtype=torch.uint8, device=device)
    part = memory[start : start + values.nbytes]
    part.copy_(torch.from_numpy(np.frombuffer(bytearray(values.tobytes()), np.uint8)))
    return part.view(getattr(torch, values.dtype.name)).view(values.shape)


def as_array(tensor):
    flat = tensor.detach().cpu().resolve_conj().resolve_neg().flatten()
    raw = torch.empty(flat.shape, dtype=flat.dtype).copy_(flat).view(torch.uint8).numpy()
    return raw.view(dtype_of(str(tensor.dtype).removeprefix("torch."))).reshape(tensor.shape)
