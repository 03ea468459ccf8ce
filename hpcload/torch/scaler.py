"""Step under a GradScaler, so that an overflow on one rank lowers the scale on all."""

import math
from typing import Any

import torch

from hpcload.comm.channel import Channel
from hpcload.torch import compat
from hpcload.torch.exchange import Exchange


def share_overflow(
    channel: Channel, scaler: Any, optimizer: torch.optim.Optimizer, exchange: Exchange
) -> float:
    """Tell `scaler` of all ranks' gradients. Return what they are still scaled by. Collective."""
    for stage in exchange.stages:
        stage.drop_stale()
    grads = [stage.param.grad for stage in exchange.stages if stage.param.grad is not None]
    is_unscaled = compat.is_unscaled(scaler, optimizer)
    found = bool(grads) and compat.finds_overflow(scaler, optimizer)
    if found and is_unscaled:
        grads[0].mul_(math.nan)  # clipping by value may have hidden it from the step
    compat.set_overflow(scaler, optimizer, bool(channel.agree("scaler.step", found)[1]))
    if is_unscaled:
        return 1.0
    return float(scaler.get_scale())
