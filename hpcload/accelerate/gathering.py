"""All ranks' rows of a batch's results, for metrics.

`Accelerator.gather_for_metrics` and the Trainer's evaluation call it on every rank, for each batch.
"""

from typing import Any

import torch
from accelerate.utils import gather, recursively_apply

from hpcload.comm.world import World, channel_of


def gather_rows(world: World, tensors: Any, is_filler: bool) -> Any:
    """Join the ranks' tensors in order, however many rows each has, but for fillers. Collective."""

    def join(tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.ndim:
            tensor = tensor[None]
        if world.size == 1:
            return tensor[:0] if is_filler else tensor
        counts = channel_of(world).gather("gather_for_metrics", 0 if is_filler else len(tensor))
        padded = tensor.new_zeros((max(*counts, 1), *tensor.shape[1:]))
        padded[: len(tensor)] = tensor.detach()[: len(padded)]
        shares = gather(padded).chunk(world.size)
        return torch.cat([share[:count] for share, count in zip(shares, counts, strict=True)])

    return recursively_apply(join, tensors, error_on_other_type=True)
