"""A few numbers a channel, as arrays on the host and as tensors on a device.

A layer does dozens of operations on them, each of which costs NumPy a fraction of PyTorch's time.
Callers use only operators and indexing, which mean the same for both.

The BatchNorm modules of this package call it for their per-channel statistics. All of it is local.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

Vectors = Any  # an array or a tensor


def stacked(tensors: Sequence[torch.Tensor], on_device: bool) -> Vectors:
    """Return a row of float64 for each tensor."""
    if on_device:
        return torch.stack(list(tensors)).double()
    if tensors[0].is_cpu:
        return np.array([each.numpy() for each in tensors], np.float64)
    return torch.stack(list(tensors)).cpu().numpy().astype(np.float64)


def tensors(values: Vectors, like: torch.Tensor, dtype: torch.dtype) -> Sequence[torch.Tensor]:
    """Return the rows of `values` on the device of `like`."""
    if isinstance(values, np.ndarray):
        values = torch.from_numpy(values)
    rows: Sequence[torch.Tensor] = values.to(like.device, dtype).unbind()
    return rows


def blend(buffer: torch.Tensor, kept: float, added: Vectors) -> None:
    """Set `buffer` to `kept` times itself, plus `added`.

    Like PyTorch's kernels, this leaves its version alone, since a graph may hold it.
    """
    if isinstance(added, np.ndarray) and buffer.is_cpu and buffer.itemsize >= 4:
        view = buffer.numpy()
        view[:] = added + np.float64(kept) * view
    else:
        values = torch.as_tensor(added, device=buffer.device)
        buffer.data.copy_(values.add(buffer.data, alpha=kept))


def count(counter: torch.Tensor, change: int) -> None:
    """Add to an integer, and leave its version alone."""
    if counter.is_cpu:
        counter.numpy()[...] += change
    else:
        counter.data.add_(change)
