"""What each rank's mean loss counts for in a step, where DDP or FSDP averages over the ranks."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch.nn.modules.batchnorm import _BatchNorm

from hpcload.comm.world import World
from hpcload.errors import ArgumentError


class Window(NamedTuple):
    """The batches of one step of the optimizer."""

    weights: list[float]  # the factor for each of this rank's losses
    items: int  # of all ranks
    has_filler: bool  # on any rank


def weigh(world: World, items: Sequence[int], fillers: int) -> Window:
    """Weigh the batches of a step. Collective.

    `items` has the rows or tokens that each of this rank's losses is a mean over.
    """
    totals = np.array([sum(items), fillers], np.int64)
    if world.size > 1:
        world.allreduce(totals)
    total = max(int(totals[0]), 1)
    return Window([count * world.size / total for count in items], total, bool(totals[1]))


def weighted(loss: torch.Tensor, weight: float) -> torch.Tensor:
    """Return the loss as it counts. A mean over no item is NaN, and counts as 0."""
    if weight == 0:
        return loss.nan_to_num(0.0, 0.0, 0.0) * 0.0
    return loss * weight


@contextlib.contextmanager
def no_gradients(models: Iterable[torch.nn.Module]) -> Iterator[None]:
    """Make a backward pass add zeros, even from NaN. It still takes part in the exchange."""
    with contextlib.ExitStack() as hooks:
        for model in models:
            for param in model.parameters():
                if param.requires_grad:
                    hooks.enter_context(param.register_hook(torch.zeros_like))  # type: ignore[no-untyped-call]
        yield


def check_batch_norm(world: World, model: torch.nn.Module, has_filler: bool) -> None:
    """Refuse statistics that would not be those of the global batch."""
    if world.size == 1:
        return
    for name, module in model.named_modules():
        if not isinstance(module, _BatchNorm) or not module.training:
            continue
        if not isinstance(module, torch.nn.SyncBatchNorm):
            raise ArgumentError(
                f"The BatchNorm layer {name!r} would see only one rank's rows, so the weights "
                "would depend on the rank count. Use SyncBatchNorm.convert_sync_batchnorm(model) "
                "on GPUs, or train with hpcload.torch.DistributedOptimizer."
            )
        if has_filler:
            raise ArgumentError(
                f"This batch has fewer rows than there are ranks, and the SyncBatchNorm layer "
                f"{name!r} would count the fillers. Drop each epoch's last, short batch."
            )
