"""Every private name of PyTorch's that we use, and the versions for which we know them."""

# ruff: noqa: SLF001 - that is this module's job

import contextlib
import datetime
import functools
import inspect
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar

import torch
from torch.nn.modules.batchnorm import _BatchNorm

KNOWN = (2, 4), (2, 14)  # the first and the last
_OPTIM: Any = sys.modules[torch.optim.Optimizer.__module__]
_listeners: list[Any] = []  # our global step hooks, which our own step need not call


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


def has_scheduler(optimizer: Any) -> bool:
    """Tell whether one of PyTorch's schedulers has been made for this very optimizer."""
    return hasattr(vars(optimizer).get("step"), "_wrapped_by_lr_sched")


def mark_stepped(optimizer: Any) -> None:
    """Tell schedulers that the optimizer has stepped."""
    optimizer._opt_called = True


def begin_step(optimizer: Any) -> bool:
    """Mark the optimizer as stepped, and return whether it has step hooks."""
    mark_stepped(optimizer)
    return bool(
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or len(_OPTIM._global_optimizer_pre_hooks) > len(_listeners)
        or _OPTIM._global_optimizer_post_hooks
    )


@contextlib.contextmanager
def hearing_steps(listener: Callable[[Any], None]) -> Iterator[None]:
    """Give `listener` each optimizer that PyTorch steps in this block. `begin_step` ignores it."""

    def hook(optimizer: Any, *_: object) -> None:
        if not torch.compiler.is_compiling():
            listener(optimizer)

    handle = _OPTIM.register_optimizer_step_pre_hook(hook)
    _listeners.append(handle)
    try:
        yield
    finally:
        _listeners.remove(handle)
        handle.remove()


def uncompiled(module: torch.nn.Module) -> Any:
    """Return the module that `torch.compile` was given, or else `module`."""
    return module._modules.get("_orig_mod", module)


def within_hooks(optimizer: Any, update: Callable[[], None]) -> None:
    """Run `update` between the optimizer's step hooks."""
    optimizer.profile_hook_step(lambda _: update())(optimizer)


def step_without_hooks(optimizer: Any) -> None:
    """Take PyTorch's own step, when we are within its hooks already."""
    type(optimizer).step.__wrapped__(optimizer)


def writes(tensor: torch.Tensor) -> int:
    """Return how often a tensor has been changed in place."""
    return tensor._version


def copy_each(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    """Copy many tensors in one operation."""
    if targets:
        torch._foreach_copy_(list(targets), list(sources))


def add_each(targets: list[torch.Tensor], sources: list[torch.Tensor], factor: float) -> None:
    """Add `factor` times its source to each of many tensors, in one operation."""
    if targets:
        torch._foreach_add_(targets, sources, alpha=factor)


def scale_each(targets: list[torch.Tensor], factor: float) -> None:
    """Multiply many tensors in place, in one operation."""
    if targets and factor != 1:
        torch._foreach_mul_(targets, factor)


def zero_each(targets: list[torch.Tensor]) -> None:
    """Zero many tensors in one operation."""
    if targets:
        torch._foreach_zero_(targets)


def sharded_like(param: Any, local: torch.Tensor) -> Any:
    """Wrap a shard as `param` is wrapped. `from_local` would move it to the mesh's device."""
    return type(param)(local, param._spec, requires_grad=False)


def set_timeout(options: Any, timeout: datetime.timedelta) -> None:
    """Set how long the collectives of a process group with these options may take."""
    options._timeout = timeout


def shut_down(backend: Any) -> None:
    """End a process group's backend. Older versions have a private method, and only for NCCL."""
    for name in "shutdown", "_shutdown":
        if hasattr(backend, name):
            getattr(backend, name)()
            return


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


def share_overflow(optimizer: Scaled, agree: Callable[[bool], bool]) -> None:
    """Within a GradScaler's step, have it adjust its scale by all ranks' gradients."""
    found = agree(bool(vars(optimizer)["found_inf"]))
    frame = inspect.currentframe()  # a scaler gives an optimizer no other way to reach it
    while frame and not isinstance(frame.f_locals.get("self"), torch.amp.GradScaler):
        frame = frame.f_back
    if frame:
        scaler = frame.f_locals["self"]
        flag = torch.full_like(scaler._scale, found)
        scaler._per_optimizer_states[id(optimizer)]["found_inf_per_device"] = {flag.device: flag}


class ClipWatch:
    """Notes whether PyTorch's functions that clip gradients are called on `params`.

    Programs import those by name, so it swaps the function that their decorator wraps.
    """

    _live: ClassVar[weakref.WeakSet["ClipWatch"]] = weakref.WeakSet()
    _swapped: ClassVar[list[tuple[Any, Any]]] = []

    def __init__(self, params: Iterable[torch.Tensor]) -> None:
        self._params, self.seen = set(map(id, params)), False
        self._live.add(self)
        names = "clip_grad_norm_", "clip_grad_value_", "clip_grads_with_norm_"
        for function in () if self._swapped else filter(None, map(vars(torch.nn.utils).get, names)):
            for cell in function.__closure__ or ():
                if cell.cell_contents is getattr(function, "__wrapped__", None):
                    self._swapped.append((cell, cell.cell_contents))
                    cell.cell_contents = functools.partial(ClipWatch._clip, cell.cell_contents)

    @staticmethod
    def _clip(function: Any, parameters: Any, *args: Any, **kwargs: Any) -> Any:
        given = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
        for each in ClipWatch._live:  # a filter for those with a gradient leaves none
            each.seen |= not given or not each._params.isdisjoint(map(id, given))
        return function(given, *args, **kwargs)

    def stop(self) -> None:
        """Stop watching. The last to do so puts the functions back."""
        self._live.discard(self)
        while self._swapped and not self._live:
            cell, function = self._swapped.pop()
            cell.cell_contents = function
