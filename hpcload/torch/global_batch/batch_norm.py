"""Batch normalisation by the mean and variance of all ranks' rows.

PyTorch's own kernels make the passes over the data. Each way, the ranks add up two numbers a
channel.

A patched layer (`layers.py`) calls `Normalisation.measure` and then `normalise` in its forward
pass. Autograd calls the backward functions. `measure` and those are collective.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional

from hpcload.comm.channel import shared_by_all
from hpcload.torch import refusals
from hpcload.torch.global_batch import gradients, vectors
from hpcload.torch.global_batch.gradients import Link, Links
from hpcload.torch.global_batch.requests import Forward, Stage
from hpcload.torch.global_batch.state import GlobalBatch, Summand
from hpcload.torch.global_batch.statistics import Statistics, Tracking, track
from hpcload.torch.global_batch.vectors import Vectors


class Moments(NamedTuple):
    """Of the global batch, with `size` values a channel. `both` has the mean and the variance."""

    size: int
    both: Vectors
    link: Link | None


def _wide(x: torch.Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def _local_moments(x: torch.Tensor) -> Sequence[torch.Tensor]:
    if not x.numel():
        return x.new_zeros((2, x.shape[1]), dtype=torch.float32).unbind()
    running = None
    if x.itemsize < 4:  # the kernel answers in the dtype of this
        running = x.new_zeros(x.shape[1], dtype=torch.float32)
    return torch.batch_norm_update_stats(x.detach(), running, running, 0.0)


class Normalisation(Forward):
    """One call of the layer with the number `layer`, which moves its statistics by `tracking`."""

    def __init__(
        self, batch: GlobalBatch, what: str, layer: int, x: torch.Tensor, tracking: Tracking | None
    ) -> None:
        self.channels = x.shape[1]
        self.tracking = tracking
        self.on_device = batch.is_on_device(x)
        self.is_double = x.dtype == torch.float64
        details = {"channels": self.channels, "tracking": tracking}
        details |= {"float64": self.is_double, "on_device": self.on_device}
        super().__init__(batch, what, Stage.LAYER, details, layer)

    def measure(self, batch: GlobalBatch, x: torch.Tensor) -> Moments:
        """Return the global batch's moments, and update the running statistics on all ranks."""
        self.check_turn(batch, refusals.LAYER_ORDER)
        rows = x.numel() // self.channels
        local = vectors.stacked(_local_moments(x), self.on_device)
        return self._run(batch, rows, local, gradients.needs_gradient(x))

    def answer(self, batch: GlobalBatch) -> None:
        self._run(batch, 0, None, False)

    @np.errstate(all="ignore")  # the step reports what is not finite
    def _run(self, batch: GlobalBatch, rows: int, local: Vectors | None, is_owner: bool) -> Moments:
        sums = None
        if local is not None:
            sums = local * rows
            sums[1] += sums[0] * local[0]
            sums = sums.reshape(-1)
        form = Summand(2 * self.channels, torch.float64, self.on_device)
        total, (count, owners) = batch.add_up(self, form, sums, [rows, is_owner])
        batch.last_layer = self.moment, self.layer
        link = gradients.new_link(batch, self.what, owners, is_owner)
        if count == 1:
            raise shared_by_all(refusals.ONE_VALUE(what=self.what))
        both = total.reshape(2, -1) / max(count, 1)
        mean = both[0]
        if self.is_double:  # the difference below would lose digits that such inputs have
            spread = None
            if local is not None:
                spread = (local[1] + (local[0] - mean) ** 2) * rows
            total, _ = batch.add_up(self, form._replace(length=self.channels), spread)
            both[1] = total / max(count, 1)
        else:
            both[1] = abs(both[1] - mean * mean)  # rounding may take it just below zero
        moments = Moments(int(count), both, link)
        module = batch.part(Statistics).modules.get(self.layer)
        if self.tracking is not None and module is not None:
            statistics = None
            if count:
                statistics = [unbiased(moments)]
            track(module, [self.tracking], statistics)
        return moments


def unbiased(moments: Moments) -> Vectors:
    """Return the mean, and the variance that running statistics take."""
    both = moments.both * 1.0
    both[1] *= moments.size / (moments.size - 1)
    return both


def normalise(
    x: torch.Tensor,
    moments: Moments,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    eps: float,
    layer: int,
) -> torch.Tensor:
    """Return what `batch_norm` does for these rows of the global batch."""
    wide = _wide(x)
    mean, variance = vectors.tensors(moments.both, x, wide)
    if weight is None:
        weight = torch.ones_like(mean)
    if weight.dtype != wide:
        weight = weight.to(wide)
    if bias is not None and bias.dtype != wide:
        bias = bias.to(wide)
    link = moments.link
    if link is None:
        return functional.batch_norm(x, mean, variance, weight, bias, eps=eps)
    arguments = gradients.recorded(x), weight, bias, mean, variance, eps, moments.size, link
    result: torch.Tensor
    result, token = _Normalise.apply(*arguments)  # type: ignore[no-untyped-call]
    link.batch.part(Links).hold(link, token, layer)
    return result


class _Normalise(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        mean: torch.Tensor,
        variance: torch.Tensor,
        eps: float,
        count: int,
        link: Link,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        ctx.save_for_backward(x, weight, mean, variance)
        ctx.eps = eps
        ctx.count = count
        ctx.link = link
        return functional.batch_norm(x, mean, variance, weight, bias, eps=eps), x.new_empty(0)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor, _: torch.Tensor) -> Any:
        method: Any = _backward
        if torch.is_grad_enabled():
            method = _differentiable_backward
        # Before the exchange, since reading it makes activation checkpointing rerun its layers.
        saved = ctx.saved_tensors
        of_x, of_weight, of_bias = method(ctx, gradient, *saved)
        if not ctx.needs_input_grad[2]:
            of_bias = None
        return of_x, of_weight, of_bias, *[None] * 5


@np.errstate(all="ignore")  # a GradScaler expects overflows
def _backward(
    ctx: Any,
    gradient: torch.Tensor,
    x: torch.Tensor,
    weight: torch.Tensor,
    mean: torch.Tensor,
    variance: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    inverse = (variance + ctx.eps).rsqrt_()
    if x.numel():
        _, of_weight, of_bias = torch.ops.aten.native_batch_norm_backward.default(
            gradient, x, weight, None, None, mean, inverse, True, ctx.eps, [False, True, True]
        )
    else:
        of_weight = torch.zeros_like(mean)
        of_bias = torch.zeros_like(mean)
    scale = inverse.mul_(weight)
    local = vectors.stacked([of_weight, of_bias, scale], ctx.link.batch.is_on_device(x))
    sums = gradients.add_up_vectors(ctx.link, local[:2])
    slope, offset = vectors.tensors(sums * local[2] / -ctx.count, x, mean.dtype)
    # The part that passes through the statistics is itself linear in the normalised input.
    of_x = functional.batch_norm(x, mean, variance, slope, offset, eps=ctx.eps)
    return of_x.addcmul_(gradient, _per_channel(scale, x)), of_weight, of_bias


def _differentiable_backward(
    ctx: Any,
    gradient: torch.Tensor,
    x: torch.Tensor,
    weight: torch.Tensor,
    mean: torch.Tensor,
    _: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Form the statistics again, as functions of `x`, so that a second pass reaches them."""
    axes = [0, *range(2, x.ndim)]
    gradient = gradient.to(mean.dtype)
    centred = x - _per_channel(mean, x)
    mine = gradients.weight_of_pass(ctx.link)
    weighted = gradient * mine
    terms = centred, centred.square(), weighted, weighted * centred
    sums = gradients.add_up(ctx.link, torch.stack([term.sum(axes) for term in terms]))
    shift, square, plain, along = (_per_channel(each, x) for each in sums / ctx.count)
    inverse = (square - shift.square() + ctx.eps).rsqrt()
    normal = (centred - shift) * inverse
    through = (plain + normal * (along - shift * plain) * inverse) / (mine or 1.0)
    of_x = (gradient - through) * inverse * _per_channel(weight, x)
    return of_x.to(x.dtype), (gradient * normal).sum(axes), gradient.sum(axes)


def _per_channel(values: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    return values.view(-1, *[1] * (x.ndim - 2))
