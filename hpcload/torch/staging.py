"""Move one parameter's gradient into a flat reduction buffer, and the mean back out."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from hpcload.errors import HpcloadError
from hpcload.gradients.layout import Forms
from hpcload.torch import refusals
from hpcload.torch.compat import copy_each, hook_gradient, writes
from hpcload.trees.arrays import memory_order


class Staging:
    """One parameter's place in the buffer, which is in its memory order, as float32 or float64.

    It also remembers the gradient that the last step left in `grad`, to tell it from a new one.
    """

    def __init__(self, name: str, param: torch.Tensor) -> None:
        self.name = name
        self.param = param
        self._wide = torch.promote_types(param.dtype, torch.float32)
        self.dtype = np.dtype(f"f{self._wide.to_real().itemsize}")
        self.length = param.numel() * (1 + param.is_complex())
        self.order = memory_order(param)
        self._param_dtype = param.dtype
        self._shape = param.shape
        self._strides = param.stride()
        self._left_by_step: tuple[torch.Tensor, int] | None = None
        self.taken = False  # `take` has found a gradient since the last update
        self.zeroed = False  # `drop_stale` has found the last step's gradient zeroed in place
        self.cleared = False  # whether other code has set a step's gradient to None

    def attach(self, flat: Any) -> None:
        """Take `flat` as the place where the reduced gradient appears."""
        self._flat = flat
        # Not `as_tensor`, which would copy the array to a default device.
        tensor = torch.from_numpy(flat) if isinstance(flat, np.ndarray) else flat
        self.mean: torch.Tensor = tensor.view(self._wide)
        self._view = self.shaped(self.mean)
        self._address = self._view.data_ptr()

    def shaped(self, flat: torch.Tensor) -> torch.Tensor:
        """Return a view of a flat tensor with the parameter's shape and memory order."""
        if not self.order:
            return flat.view(self._shape)
        view = flat.view([self._shape[axis] for axis in self.order])
        return view.permute(np.argsort(self.order).tolist())

    def _changed(self, what: str) -> HpcloadError:
        shape = tuple(self._shape)
        return refusals.RETYPED(what=what, name=self.name, dtype=self._param_dtype, shape=shape)

    def take(self) -> Any:
        """Remove the parameter's gradient, if it has one, and return it as the sums take it."""
        grad = self.param.grad
        if grad is None:
            return None
        if grad.shape != self._shape:
            raise self._changed("shape")
        self.param.grad = None
        self.taken = True
        return self._for_sums(grad)

    def zeros(self) -> Any:
        """Return what `take` would of a gradient of zeros."""
        return self._for_sums(torch.zeros_like(self.param))

    def _for_sums(self, grad: torch.Tensor) -> Any:
        if grad.dtype is not self._wide or grad.is_sparse:
            grad = grad.detach().to_dense().to("cpu", self._wide)
        if self.order:
            grad = grad.permute(self.order)
        # `force` detaches, copies to the host and resolves a conjugate, each only if need be.
        values = np.ascontiguousarray(grad.numpy(force=True))
        if values.dtype is not self.dtype:  # complex numbers are summed as pairs of floats
            return values.view(self.dtype)
        return values

    def give(self) -> tuple[torch.Tensor, torch.Tensor] | None:
        """Put the mean in `grad`. Where a view will not do, return (target, source) to copy."""
        param = self.param
        self.cleared = False
        if param.shape != self._shape:
            raise self._changed("shape")
        if param.dtype is not self._param_dtype:
            raise self._changed("dtype")
        if self._view.data_ptr() != self._address:  # as `model.to` and `share_memory` leave it
            self.attach(self._flat)
        if self._view.is_cpu:
            same_device = param.is_cpu
        else:
            same_device = param.device == self._view.device
        if same_device and param.dtype is self._wide and param.stride() == self._strides:
            param.grad = self._view
            return None
        param.grad = torch.empty_like(param)  # fused optimizers take the layouts to be the same
        return param.grad, self._view

    def remember(self) -> None:
        """Note the gradient as the step has left it."""
        grad = self.param.grad
        if grad is None:
            self._left_by_step = None
        else:
            self._left_by_step = grad, writes(grad)

    def forget(self) -> None:
        """Undo `remember`."""
        self._left_by_step = None

    def is_untouched(self) -> bool:
        """Tell whether the gradient is just as the step has left it."""
        if self._left_by_step is None:
            return False
        grad, version = self._left_by_step
        return self.param.grad is grad and writes(grad) == version

    def is_new(self) -> bool:
        """Tell whether `grad` holds anything but the last step's gradient, zeroed or not."""
        grad = self.param.grad
        if grad is None:
            return False
        if self._left_by_step is None:
            return True
        old, version = self._left_by_step
        if grad is not old:
            return True
        changes = writes(grad) - version
        if changes == 1:  # either zeroed or added to
            return bool(grad.to_dense().any())
        return changes > 1

    def note_cleared(self) -> None:
        """Set `cleared` if the gradient that the last step left has been set to None."""
        self.cleared |= self._left_by_step is not None and self.param.grad is None

    def drop_stale(self) -> None:
        """Remove a gradient that is not new."""
        if self._left_by_step is None:
            return
        if self.param.grad is None:
            self.cleared = True
            self.zeroed = False
        elif not self.is_new():
            self.zeroed = not self.is_untouched()
            self.param.grad = None
        self._left_by_step = None


class DeviceStaging(Staging):
    """For a buffer on the parameter's own device."""

    def _for_sums(self, grad: torch.Tensor) -> Any:
        if grad.layout is torch.strided:
            return grad
        return grad.to_dense()


def forms_of(stages: Iterable[Staging]) -> Forms:
    """Return what a layout must know of the stages."""
    return {stage.name: (stage.length, stage.dtype) for stage in stages}


def give_all(stages: Iterable[Staging]) -> None:
    """Make the reduced gradients the parameters', with one operation for all that need a copy."""
    copies = []
    for stage in stages:
        copy = stage.give()
        if copy is not None:
            copies.append(copy)
    if copies:
        copy_each(*zip(*copies, strict=True))


class WideSum:
    """Makes repeated plain backward passes add up a 16-bit gradient in float32."""

    def __init__(self, param: torch.Tensor) -> None:
        self._sum: torch.Tensor | None = None
        self._next: torch.Tensor | None = None
        self._rounded: tuple[torch.Tensor, int] | None = None
        self._param = param
        self.hooks = [
            hook_gradient(param, self._before),
            param.register_post_accumulate_grad_hook(self._after),  # type: ignore[no-untyped-call]
        ]

    def _before(self, grad: torch.Tensor | None) -> None:
        old = self._param.grad
        self._next = None
        if grad is None or old is None or old.is_sparse:
            return
        last = self._rounded
        is_our_rounding = last is not None and old is last[0] and writes(old) == last[1]
        if is_our_rounding and self._sum is not None:
            self._next = self._sum + grad
        else:
            self._next = old.float() + grad

    def _after(self, param: torch.Tensor) -> None:
        self._sum = self._next
        self._rounded = None
        if self._sum is not None and param.grad is not None:
            param.grad.copy_(self._sum)
            self._rounded = param.grad, writes(param.grad)
