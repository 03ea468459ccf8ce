"""Batch normalisation over the global batch under a trainer's own DDP, without the fillers.

PyTorch's SyncBatchNorm would count a filler, and runs only on GPUs.

On more than one rank, each adapter calls `layers_of` as training begins, and keeps `over_all_ranks`
entered through a batch's forward and backward pass. `DistributedOptimizer` uses
`torch.global_batch` instead.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.instancenorm import _InstanceNorm
from torch.overrides import TorchFunctionMode

from hpcload.errors import ArgumentError


def layers_of(model: nn.Module) -> list[nn.Module]:
    """Return the layers that normalise over a batch. Refuse those that cannot be made global."""
    for name, layer in model.named_modules():
        if isinstance(layer, nn.SyncBatchNorm):
            raise ArgumentError(
                f"{name!r} is a SyncBatchNorm, which would count the filler of a rank with no "
                "rows. Leave it unconverted: BatchNorm is given the global batch's statistics."
            )
        if isinstance(layer, _InstanceNorm) and layer.track_running_stats:
            raise ArgumentError(
                f"{name!r} is an InstanceNorm whose running statistics would be one rank's. "
                "Make it with track_running_stats=False."
            )
    return [layer for layer in model.modules() if isinstance(layer, _BatchNorm)]


@contextlib.contextmanager
def at_rest(model: nn.Module) -> Iterator[None]:
    """Have the layers learn nothing from a step in which every rank has only a filler."""
    were_training = []

    def enter(layer: nn.Module, *_: object) -> None:
        were_training.append(layer.training)
        layer.training = False

    def leave(layer: nn.Module, *_: object) -> None:
        layer.training = were_training.pop()

    with contextlib.ExitStack() as hooks:
        for layer in model.modules():
            if isinstance(layer, _BatchNorm):
                hooks.enter_context(layer.register_forward_pre_hook(enter))
                hooks.enter_context(layer.register_forward_hook(leave, always_call=True))
        yield


@contextlib.contextmanager
def over_all_ranks(layers: list[nn.Module], is_filler: bool) -> Iterator[None]:
    """Within the block, a call of one of the layers is collective in the default process group.

    Each rank's loss must have its weight before the backward pass.
    """
    mode = _Global(is_filler)

    def enter(*_: object) -> None:
        mode.__enter__()  # type: ignore[no-untyped-call]

    def leave(*_: object) -> None:
        mode.__exit__(None, None, None)  # type: ignore[no-untyped-call]

    with contextlib.ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(enter))
            hooks.enter_context(layer.register_forward_hook(leave, always_call=True))
        yield


class _Sum(torch.autograd.Function):
    """The sum over the ranks, both ways. A filler's part is 0 even if it is not finite."""

    @staticmethod
    def forward(ctx: Any, part: torch.Tensor, is_filler: bool) -> torch.Tensor:
        ctx.is_filler = is_filler
        total = torch.zeros_like(part) if is_filler else part.clone()
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return _Sum.apply(gradient.contiguous(), ctx.is_filler), None  # type: ignore[no-untyped-call]


class _Global(TorchFunctionMode):
    def __init__(self, is_filler: bool) -> None:
        super().__init__()
        self._is_filler = is_filler

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.batch_norm and kwargs["training"]:
            return self._normalise(*args, **kwargs)
        return func(*args, **kwargs)

    def _normalise(
        self,
        x: torch.Tensor,
        running_mean: torch.Tensor | None,
        running_var: torch.Tensor | None,
        weight: torch.Tensor | None,
        bias: torch.Tensor | None,
        training: bool,
        momentum: float,
        eps: float,
    ) -> torch.Tensor:
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        local = torch.var_mean(wide, [0, *range(2, x.ndim)], correction=0)
        variance, mean = (each.double() for each in local)
        sums = torch.stack([torch.ones_like(mean), mean, variance + mean.square()])
        sums = sums * (x.numel() // x.shape[1])
        count, first, second = _Sum.apply(sums, self._is_filler)  # type: ignore[no-untyped-call]
        if x.numel() == x.shape[1] and count[0] == 1:
            raise ArgumentError(
                "BatchNorm cannot train on a global batch of one value a channel. Give the "
                "Loader drop_last=True, or another batch size."
            )
        mean = first / count
        variance = (second / count - mean.square()).clamp(min=0)
        if running_mean is not None and running_var is not None:
            unbiased = variance * count / (count - 1)
            running_mean.lerp_(mean.detach().to(running_mean.dtype), momentum)
            running_var.lerp_(unbiased.detach().to(running_var.dtype), momentum)
        scale = (variance + eps).rsqrt()
        if weight is not None:
            scale = scale * weight
        shape = [-1] + [1] * (x.ndim - 2)
        y = (wide - mean.to(wide.dtype).view(shape)) * scale.to(wide.dtype).view(shape)
        if bias is not None:
            y = y + bias.view(shape)
        result: torch.Tensor = y.to(x.dtype)
        return result
