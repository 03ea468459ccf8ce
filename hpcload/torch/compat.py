"""Every private name of PyTorch's that we use, and the versions for which we know them."""

# ruff: noqa: SLF001 - that is this module's job

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.modules.batchnorm import _BatchNorm

KNOWN = (2, 4), (2, 13)  # the first and the last
_OPTIM: Any = sys.modules[torch.optim.Optimizer.__module__]


def step_is_known() -> bool:
    """Tell whether we know all that `Optimizer.step` does, and so may take it ourselves."""
    major, minor = map(int, torch.__version__.split(".")[:2])
    return KNOWN[0] <= (major, minor) <= KNOWN[1]


def step_is_replaced(optimizer: Any) -> bool:
    """Tell whether anything but a scheduler has put its own `step` on the optimizer."""
    if (step := vars(optimizer).get("step")) is None:
        return False
    scheduled = hasattr(step, "_wrapped_by_lr_sched")  # which `functools.wraps` copies
    plain = type(optimizer).step
    return not scheduled or getattr(step, "__wrapped__", plain) is not plain


def begin_step(optimizer: Any) -> bool:
    """Tell schedulers that the optimizer has stepped. Return whether it has step hooks."""
    optimizer._opt_called = True
    return bool(
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or _OPTIM._global_optimizer_pre_hooks
        or _OPTIM._global_optimizer_post_hooks
    )


def within_hooks(optimizer: Any, update: Callable[[], None]) -> None:
    """Run `update` between the optimizer's step hooks."""
    optimizer.profile_hook_step(lambda _: update())(optimizer)


def step_without_hooks(optimizer: Any) -> None:
    """Take PyTorch's own step, when we are within its hooks already."""
    type(optimizer).step.__wrapped__(optimizer)


def writes(tensor: torch.Tensor) -> int:
    """Return how often a tensor has been changed in place."""
    return tensor._version


def is_saved(module: torch.nn.Module, buffer: str) -> bool:
    """Tell whether a buffer is part of the state dict."""
    return buffer not in module._non_persistent_buffers_set


def tracks_statistics(module: torch.nn.Module) -> bool:
    """Tell whether `module` is a BatchNorm with running statistics."""
    return isinstance(module, _BatchNorm) and module.track_running_stats


class Scaled(torch.optim.Optimizer):
    """An optimizer that a GradScaler always steps, so that no rank skips a step alone."""

    _step_supports_amp_scaling = True


def loss_scale(optimizer: Scaled) -> float | None:
    """Within a GradScaler's step, return what the gradients are still to be divided by."""
    if "found_inf" not in vars(optimizer):
        return None
    return 1.0 if (scale := vars(optimizer).get("grad_scale")) is None else float(scale)
