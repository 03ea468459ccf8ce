"""Loss weights that turn DDP's or FSDP's average over the ranks into the mean over all items.

`PreparedLoader` and `Trainer` call `weigh` once for each optimizer step, before its first forward
pass. The other functions apply a weight to one batch, and are local.
"""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from hpcload.comm.world import World


class Window(NamedTuple):
    """The batches of one step of the optimizer."""

    weights: list[float]  # the factor for each of this rank's losses
    items: int  # of all ranks


def weigh(world: World, items: Sequence[int], total: int | None = None) -> Window:
    """Weigh the batches of a step. Collective, unless all ranks' `total` is given.

    `items` has the rows or tokens that each of this rank's losses is a mean over.
    """
    if total is None:
        total = int(world.allreduce(np.array([sum(items)], np.int64))[0])
    total = max(total, 1)
    return Window([count * world.size / total for count in items], total)


def reaches_no_gradient(weight: float, rows: int, has_batch_norm: bool) -> bool:
    """Tell whether a share has no effect. Through BatchNorm, unscored rows move others' losses."""
    if has_batch_norm:
        return not rows
    return not weight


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
