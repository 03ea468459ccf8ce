"""Hand a closure on to an optimizer that calls it itself, as LBFGS and two-pass optimizers do."""

import inspect
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from hpcload.comm.channel import shared_by_all
from hpcload.comm.world import World, channel_of, context_of
from hpcload.errors import NonFiniteError, real
from hpcload.torch import refusals
from hpcload.torch.passes import BackwardPasses


class _SkipError(Exception):
    """Leaves the optimizer's step before that has changed anything."""


def calls_closure(optimizer: torch.optim.Optimizer) -> bool:
    """Tell whether an optimizer may do more with a closure than call it once, first."""
    step = type(optimizer).step
    own = not step.__module__.startswith("torch.optim.") or isinstance(optimizer, torch.optim.LBFGS)
    return own and len(inspect.signature(step).parameters) > 1


def _mean(world: World, loss: Any, weight: float) -> Any:
    """Return the weighted mean loss, so that all ranks' line searches take the same branches."""
    is_number = isinstance(loss, numbers.Real)
    is_scalar = is_number or (isinstance(loss, torch.Tensor) and loss.numel() == 1)
    sums = np.zeros((2, 2))  # (sum, count): weighted, and plain in case no rank has weight
    if is_scalar:
        value = real("The closure's loss", loss)
        sums[1] = value, 1
        if weight:
            sums[0] = value * weight, weight
    means = [total / count for total, count in world.allreduce(sums).tolist() if count]
    if not means or not (is_scalar or loss is None):  # such as a tuple with the outputs
        return loss
    if is_number:
        return means[0]
    return torch.tensor(means[0], dtype=torch.float64)


def _check_searchable(world: World, loss: Any, is_rescaled: bool) -> None:
    """Refuse a loss whose mean over the ranks is not the one that the gradient is of."""
    channel = channel_of(world)
    if not channel.agree("opt.step", is_rescaled)[1]:
        return
    if loss is not None:
        loss = real("The closure's loss", loss)
    losses = channel.gather("opt.step", loss)
    if len(set(losses) - {None}) > 1:
        raise shared_by_all(refusals.UNEVEN_CLOSURE())


def step(
    world: World,
    optimizer: torch.optim.Optimizer,
    closure: Callable[[], Any],
    reduce: Callable[[bool], tuple[float, bool | None]],
) -> tuple[Any, float, bool]:
    """Step, with gradients and loss averaged after each call of `closure`. Collective.

    `reduce` gives this rank's weight, and whether there is a mean: None if it was not finite. It
    is told whether the mean counts again, as earlier gradients do unless the closure clears them.
    Return what the optimizer does, the last weight, and whether the step was taken.
    """
    weight, begun = reduce(True)
    calls = 0
    loss = None
    passes = context_of(world).attribute(BackwardPasses)
    searches = any(group.get("line_search_fn") for group in optimizer.param_groups)

    def averaged() -> Any:
        nonlocal weight, begun, calls, loss
        rescalings = passes.rescalings
        with torch.enable_grad():
            loss = closure()
        mine, found = reduce(False)
        if searches and found:
            _check_searchable(world, loss, passes.rescalings > rescalings)
        loss = _mean(world, loss, mine)
        calls = calls + 1
        if found is None and begun:
            raise NonFiniteError("A gradient is not finite in a step that is too far on to skip.")
        if found is None:
            raise _SkipError
        if found:
            weight = mine
            begun = True
        return loss

    if begun is None:  # the gradient from before the closure was not finite
        return None, weight, False
    try:
        result = optimizer.step(averaged)
        if begun is False and not calls:  # it takes a closure, but leaves that to its caller
            result = averaged()
            optimizer.step()
    except _SkipError:
        return loss, weight, False
    return result, weight, bool(begun)
