"""`hpcload.torch.all_gather`: every rank's rows of a tensor, with gradients.

The program calls it in its forward pass, as for a contrastive loss. It is collective, and so is its
backward pass.
"""

import math
from typing import Any

import torch

from hpcload.comm.world import World
from hpcload.errors import ArgumentError, ArgumentTypeError
from hpcload.torch import refusals
from hpcload.torch.global_batch.gradients import connect, needs_gradient, new_link
from hpcload.torch.global_batch.requests import Forward, Stage
from hpcload.torch.global_batch.state import GlobalBatch, Summand, global_batch_of

_WHAT = "all_gather"


class _Gather(Forward):
    def __init__(self, batch: GlobalBatch, x: torch.Tensor) -> None:
        self.row_shape = tuple(x.shape[1:])
        self.dtype = x.dtype
        self.on_device = batch.is_on_device(x)
        details = {"row shape": self.row_shape, "dtype": x.dtype, "on_device": self.on_device}
        super().__init__(batch, _WHAT, Stage.GATHER, details)

    def run(self, batch: GlobalBatch, x: torch.Tensor | None) -> torch.Tensor | None:
        rank = batch.world.rank
        is_owner = x is not None and needs_gradient(x)
        counts = [0] * batch.world.size
        if x is not None:
            counts[rank] = len(x)
        owners, *counts = map(int, batch.count(self, [is_owner, *counts]))
        link = new_link(batch, _WHAT, owners, is_owner)
        shape = sum(counts), *self.row_shape
        form = Summand(math.prod(shape) * self.dtype.itemsize, torch.uint8, self.on_device)
        if x is None:
            batch.add_up(self, form, None)
            return None
        start = sum(counts[:rank])
        rows = slice(start, start + len(x))
        result = x.new_zeros(shape)
        result[rows] = x.detach()
        # Each byte is zero on all ranks but one, so a sum keeps the bits of any dtype.
        flat = result.view(-1).view(torch.uint8)
        flat.copy_(batch.add_up(self, form, flat)[0])
        if link is None:
            return result
        return connect(link, x, result, rows)

    def answer(self, batch: GlobalBatch) -> None:
        self.run(batch, None)


def _check(batch: GlobalBatch, x: Any) -> None:
    if not isinstance(x, torch.Tensor):
        raise ArgumentTypeError(f"all_gather takes a tensor, not {type(x).__name__}.")
    if x.layout != torch.strided or x.is_nested or x.is_quantized or hasattr(x, "device_mesh"):
        raise ArgumentTypeError("all_gather takes a dense tensor that is this rank's own.")
    if not x.ndim:
        raise ArgumentError("all_gather joins rows, which a scalar lacks. Pass x[None].")
    if batch.micro_batch() is not None:
        raise ArgumentError(
            "all_gather cannot run within a micro-batch, whose partners would depend on the rank "
            "count. Use the micro-batch's own rows, or make the loader without micro-batches."
        )


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _all_gather(world: World, x: torch.Tensor) -> torch.Tensor | None:
    batch = global_batch_of(world)
    try:
        _check(batch, x)
    except Exception as error:
        batch.channel.fail(_WHAT, error)
    if world.size == 1:
        return x.clone()
    request = _Gather(batch, x)
    request.check_turn(batch, refusals.GATHER_ORDER)
    return request.run(batch, x)


def all_gather(world: World, x: torch.Tensor) -> torch.Tensor:
    """Return all ranks' rows of `x`, in rank order. Ranks may have any numbers of rows.

    Gradients flow back to every rank's `x`, scaled so that the update is the gradient of the
    weighted mean of the ranks' losses. A rank without rows may skip all the calls of a step: it
    answers from its next collective, such as `opt.step`. It is refused within a micro-batch.
    """
    result: torch.Tensor = _all_gather(world, x)
    return result
