"""Every private name of PyTorch's that we use, and the versions for which we know them."""

# ruff: noqa: SLF001 - that is this module's job

import contextlib
import datetime
import functools
import operator
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch._guards
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._python_dispatch import TorchDispatchMode

KNOWN = (2, 4), (2, 14)  # the first and the last
DispatchMode = TorchDispatchMode
_OPTIM: Any = sys.modules[torch.optim.Optimizer.__module__]
_SCALER_WARNING = "GradScaler is going to stop passing itself"
_listeners: list[Any] = []  # our global step hooks, which our own step need not call


def step_is_known() -> bool:
    """Tell whether we know all that `Optimizer.step` does, and so may take it ourselves."""
    major, minor = map(int, torch.__version__.split(".")[:2])
    return KNOWN[0] <= (major, minor) <= KNOWN[1]


def step_is_replaced(optimizer: Any) -> bool:
    """Tell whether anything but a scheduler has patched the optimizer's `step`."""
    step = vars(optimizer).get("step")
    if step is None:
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


class Listener:
    """Marks a step pre-hook of ours, which the fused step need not call."""


def begin_step(optimizer: Any) -> bool:
    """Mark the optimizer as stepped, and return whether it has step hooks."""
    mark_stepped(optimizer)
    for hook in optimizer._optimizer_step_pre_hooks.values():
        if not isinstance(hook, Listener):
            return True
    if len(_OPTIM._global_optimizer_pre_hooks) > len(_listeners):
        return True
    return bool(optimizer._optimizer_step_post_hooks or _OPTIM._global_optimizer_post_hooks)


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


# How often a tensor has been changed in place. It is read for every parameter at every step.
writes: Callable[[torch.Tensor], int] = operator.attrgetter("_version")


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


def unguarded() -> Any:
    """Return a context in which tensor subclasses do not intercept operations."""
    return torch._C.DisableTorchFunctionSubclass()


def backward_pass() -> int:
    """Return the number of the backward pass that is under way, or -1."""
    return torch._C._current_graph_task_id()


def is_within_pytorch() -> bool:
    """Tell whether a backward pass or the compiler is at work, which both look at `grad`."""
    return backward_pass() >= 0 or torch._guards.CompileContext.try_get() is not None


def hook_gradient(param: torch.Tensor, hook: Callable[[Any], Any]) -> Any:
    """Register a hook on a parameter, frozen or not, which `torch.save` leaves out in silence."""
    trainable = param.requires_grad
    param.requires_grad_(True)
    unsaved = functools.partial(hook)
    vars(unsaved)["__torch_unserializable__"] = True
    handle = param.register_hook(unsaved)  # type: ignore[no-untyped-call]
    param.requires_grad_(trainable)
    return handle


def is_plain(tensor: torch.Tensor) -> bool:
    """Tell whether a tensor is of no subclass, and is neither sparse nor batched by `vmap`."""
    return type(tensor) is torch.Tensor and torch._C._has_storage(tensor)


def gradient_hooks(param: torch.Tensor) -> dict[int, Any]:
    """Return the table of what `register_hook` was given. Autograd reads it at every pass."""
    return param._backward_hooks or {}


def is_unsaved(hook: Any) -> bool:
    """Tell whether a hook is marked as those of `hook_gradient` are."""
    return hasattr(hook, "__torch_unserializable__")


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


def batch_norm_classes() -> list[type]:
    """Return all classes of BatchNorm that the program has defined."""
    classes: list[type] = [_BatchNorm]
    for each in classes:
        classes += each.__subclasses__()
    return classes


def is_batch_norm(module: torch.nn.Module) -> bool:
    """Tell whether `module` is any kind of BatchNorm, SyncBatchNorm too."""
    return isinstance(module, _BatchNorm)


def plain_batch_norm_forward(module: Any, input: torch.Tensor) -> torch.Tensor:
    """Run a SyncBatchNorm without its own collectives."""
    return _BatchNorm.forward(module, input)


def is_traced(tensor: torch.Tensor) -> bool:
    """Tell whether a forward pass is only being recorded, or is run for its shapes."""
    is_fake = isinstance(tensor, torch._subclasses.FakeTensor)
    return is_fake or tensor.is_meta or torch._C._get_tracing_state() is not None


def is_in_backward() -> bool:
    """Tell whether this thread is in a backward pass."""
    return backward_pass() >= 0


def is_whole_backward() -> bool:
    """Within a backward pass, tell whether it is for all leaves, and not for chosen inputs."""
    return bool(torch.autograd._is_checkpoint_valid())  # type: ignore[no-untyped-call]


def _will_accumulate(param: torch.Tensor) -> bool | None:
    """Return whether this backward pass adds to `param.grad`, or None if it returns that."""
    if not param.requires_grad:
        return False
    with torch.enable_grad():
        node = torch.autograd.graph.get_gradient_edge(param).node
    try:
        return bool(torch._C._will_engine_execute_node(node))
    except RuntimeError:  # as it answers for a leaf that `autograd.grad` is to return
        return None


def will_get_gradient(param: torch.Tensor) -> bool:
    """Within a backward pass for chosen inputs, tell whether `param` is one."""
    return _will_accumulate(param) is not False


def will_return_gradient(param: torch.Tensor) -> bool:
    """Within a backward pass, tell whether `autograd.grad` was asked for `param`."""
    return _will_accumulate(param) is None


def argument_names(op: Any) -> list[str]:
    """Return the names of an ATen operator's arguments."""
    return [each.name for each in op._schema.arguments]


def name_arguments(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments of a call to an ATen operator, all by name."""
    return dict(zip(argument_names(op), args, strict=False)) | kwargs


class Scaled(torch.optim.Optimizer):
    """An optimizer that a GradScaler always steps, so that no rank skips a step alone."""

    @property
    def _step_supports_amp_scaling(self) -> bool:
        # The scaler is about to warn that `step` takes `grad_scaler`, our only way to reach it.
        # Add the filter only if it is not first: each change makes other warnings show again.
        first = None
        if warnings.filters:
            first = warnings.filters[0][1]
        if getattr(first, "pattern", None) != _SCALER_WARNING:
            warnings.filterwarnings("ignore", _SCALER_WARNING, FutureWarning)
        return True


def is_scaled_unseen(optimizer: Scaled) -> bool:
    """Tell whether a GradScaler is stepping the optimizer, and has not passed itself."""
    return "found_inf" in vars(optimizer)


def is_unscaled(scaler: Any, optimizer: Any) -> bool:
    """Tell whether the program has called `scaler.unscale_` for this step."""
    return bool(scaler._per_optimizer_states[id(optimizer)]["stage"].name == "UNSCALED")


def finds_overflow(scaler: Any, optimizer: Any) -> bool:
    """Tell whether a GradScaler finds a gradient of this rank that is not finite."""
    if not is_unscaled(scaler, optimizer):
        scaler._check_inf_per_device(optimizer)
    return any(map(bool, scaler._found_inf_per_device(optimizer).values()))


def set_overflow(scaler: Any, optimizer: Any, found: bool) -> None:
    """Have `scaler.update` go by `found`."""
    flag = torch.full_like(scaler._scale, found)
    scaler._per_optimizer_states[id(optimizer)]["found_inf_per_device"] = {flag.device: flag}
