"""Carry one parameter's gradient to and from a flat buffer."""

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
    """The buffer holds the gradient in the parameter's memory order, as float32 or float64."""

    def __init__(self, name: str, param: torch.Tensor) -> None:
        self.name, self.param = name, param
        self._wide = torch.promote_types(param.dtype, torch.float32)
        self.dtype = np.dtype(f"f{self._wide.to_real().itemsize}")
        self.length = param.numel() * (1 + param.is_complex())
        self.order = memory_order(param)
        self._param_dtype, self._shape, self._strides = param.dtype, param.shape, param.stride()
        self._given: tuple[torch.Tensor, int] | None = None
        self.taken = self.zeroed = False  # whether `take` has had one; `drop_old` one of zeros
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
        """Make the reduced gradient the parameter's. Return any copy that is left to do."""
        param, self.cleared = self.param, False
        if param.dtype is not self._param_dtype or param.shape != self._shape:
            raise self._changed("shape" if param.shape != self._shape else "dtype")
        if self._view.data_ptr() != self._address:  # as `model.to` and `share_memory` leave it
            self.attach(self._flat)
        beside = param.is_cpu if self._view.is_cpu else param.device == self._view.device
        if beside and param.dtype is self._wide and param.stride() == self._strides:
            param.grad = self._view
            return None
        param.grad = torch.empty_like(param)  # fused optimizers take the layouts to be the same
        return param.grad, self._view

    def remember(self) -> None:
        """Note the gradient as the step has left it."""
        grad = self.param.grad
        self._given = None if grad is None else (grad, writes(grad))

    def forget(self) -> None:
        """Undo `remember`."""
        self._given = None

    def is_untouched(self) -> bool:
        """Tell whether the gradient is just as the step has left it."""
        given = self._given
        return given is not None and self.param.grad is given[0] and writes(given[0]) == given[1]

    def is_new(self) -> bool:
        """Tell whether there is a gradient but the last step's, as it was or zeroed in place."""
        grad, given = self.param.grad, self._given
        if grad is None or not given or grad is not given[0]:
            return grad is not None
        changes = writes(grad) - given[1]
        return changes > 1 or (changes == 1 and bool(grad.to_dense().any()))

    def note_cleared(self) -> None:
        """Look whether the gradient that the step has left is gone."""
        self.cleared |= self._given is not None and self.param.grad is None

    def drop_old(self) -> None:
        """Remove a gradient that is not new."""
        if self._given is None:
            return
        if self.param.grad is None:
            self.cleared = True
            self.zeroed = False
        elif not self.is_new():
            self.zeroed = not self.is_untouched()
            self.param.grad = None
        self._given = None


class DeviceStaging(Staging):
    """For a buffer on the parameter's own device."""

    def _for_sums(self, grad: torch.Tensor) -> Any:
        return grad if grad.layout is torch.strided else grad.to_dense()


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
        old, last, self._next = self._param.grad, self._rounded, None
        if grad is not None and old is not None and not old.is_sparse:
            ours = last is not None and old is last[0] and writes(old) == last[1]
            self._next = (self._sum if ours and self._sum is not None else old.float()) + grad

    def _after(self, param: torch.Tensor) -> None:
        self._sum, self._rounded = self._next, None
        if self._sum is not None and param.grad is not None:
            param.grad.copy_(self._sum)
            self._rounded = param.grad, writes(param.grad)
