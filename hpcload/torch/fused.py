"""The step of `Adam(fused=True)` and `AdamW(fused=True)` on one CPU thread, clipping as it goes.

The state stays in the optimizer, as PyTorch keeps it, so either can take the next step.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from hpcload.kernels.accumulate import spread
from hpcload.kernels.adam import adam
from hpcload.torch import compat
from hpcload.torch.optimizer_state import align_state
from hpcload.trees.arrays import memory_order

_Arrays = tuple[NDArray[Any], ...]
_address = torch.Tensor.data_ptr
_SMALLEST = float(np.finfo(np.float32).tiny)


def suits(optimizer: torch.optim.Optimizer) -> bool:
    """Tell whether our kernel can step `optimizer`.

    On several threads PyTorch's own kernel is faster, and a subclass may step in another way.
    """
    params = [param for group in optimizer.param_groups for param in group["params"]]
    return (
        compat.step_is_known()
        and type(optimizer) in (torch.optim.Adam, torch.optim.AdamW)
        and torch.get_num_threads() == 1
        and all(group["fused"] for group in optimizer.param_groups)
        and all(map(_plain, params))
        and len(set(params)) == len(params)  # one listed twice would be clipped twice
    )


def _plain(tensor: torch.Tensor) -> bool:
    ordinary = type(tensor) in (torch.Tensor, torch.nn.Parameter)
    return ordinary and tensor.is_cpu and tensor.dtype is torch.float32


def _flat(tensor: torch.Tensor, like: torch.Tensor) -> NDArray[Any] | None:
    """Return a view of the memory of `tensor`, if that is dense and in the order of `like`."""
    if not _plain(tensor) or tensor.is_sparse or tensor.shape != like.shape:
        return None
    ordered = tensor.detach()
    axes = memory_order(like)
    if axes:
        ordered = ordered.permute(axes)
    if ordered.is_contiguous():
        return ordered.view(-1).numpy()
    return None


class FusedAdam:
    """Steps an optimizer that `suits`. The bits do not depend on which ranks have hooks."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer: Any = optimizer
        # For groups without `decoupled_weight_decay`.
        self._decoupled = type(optimizer) is torch.optim.AdamW
        # The views keep their memory alive, so no other tensor can come to lie at those addresses.
        self._views: dict[int, tuple[list[int], _Arrays]] = {}

    def step(self, clip: float, replaced: bool) -> None:
        """Multiply the gradients by `clip`, and update the parameters.

        `replaced` says that some rank has patched `optimizer.step`. All ranks then use PyTorch's
        kernel, since the two round differently.
        """
        optimizer = self._optimizer
        if replaced:
            self._clip(clip)
            optimizer.step()
            return
        if compat.begin_step(optimizer) or clip < _SMALLEST:
            self._clip(clip)
            compat.within_hooks(optimizer, lambda: self._update(1.0))
        else:
            self._update(clip)

    def _clip(self, clip: float) -> None:
        if clip == 1:
            return
        for group in self._optimizer.param_groups:
            for param in group["params"]:
                if param.grad is not None:
                    flat = _flat(param.grad, param.grad)
                    assert flat is not None
                    spread(flat, clip, flat[None])

    def _update(self, clip: float) -> None:
        optimizer = self._optimizer
        calls: list[tuple[Any, ...]] = []
        for group in optimizer.param_groups:
            arrays = self._arrays(group)
            if arrays is None:
                self._clip(clip)
                align_state(optimizer)
                compat.step_without_hooks(optimizer)
                return
            decay = group["weight_decay"], group.get("decoupled_weight_decay", self._decoupled)
            calls.append((arrays, clip, group["lr"], *group["betas"], group["eps"], *decay))
        for call in calls:
            adam(*call)

    def _arrays(self, group: dict[str, Any]) -> list[_Arrays] | None:
        """Return a group's arrays for the kernel, or None if PyTorch must step, as at first."""
        if group["amsgrad"] or group["maximize"] or not group["fused"]:
            return None
        found = []
        states = self._optimizer.state
        for param in group["params"]:
            grad = param.grad
            if grad is None:
                continue
            state = states.get(param)
            if not state:
                return None
            tensors = param, grad, state["exp_avg"], state["exp_avg_sq"], state["step"]
            addresses = [*map(_address, tensors)]
            known = self._views.get(id(param))
            if known is None or known[0] != addresses:
                views = [*(_flat(t, param) for t in tensors[:4]), _flat(tensors[4], tensors[4])]
                arrays = tuple(view for view in views if view is not None)
                if len(arrays) < len(views):
                    return None
                known = addresses, arrays
                self._views[id(param)] = known
            found.append(known[1])
        return found
