"""Notice gradients that a program accumulates by hand in `grad`, which no checkpoint holds."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from hpcload.torch import compat
from hpcload.trees.arrays import is_sharded

_NEVER = -2  # a step count that is neither the present one nor the one before, even at step 0


def _is_zero(grad: Any) -> bool:
    if is_sharded(grad):
        grad = grad.to_local()
    if grad.is_sparse:
        grad = grad.coalesce().values()
    return not bool(grad.any())


class ManualAccumulation:
    """Tells when a save must wait for the next optimizer update.

    `clock` counts the Run's steps, of which there may be several to an update. The Run asks
    `is_under_way` on the training thread, before it saves.
    """

    def __init__(self, clock: Callable[[], int]) -> None:
        self._clock = clock
        self._stepped_at = _NEVER
        self._seen_at = _NEVER
        self._seen: list[tuple[int, int]] = []  # each gradient's id and version counter
        self._is_accumulating = False

    def note_step(self) -> None:
        """Call this at each step of any optimizer, plain or distributed."""
        self._stepped_at = self._clock()

    def is_under_way(self, optimizers: Iterable[torch.optim.Optimizer]) -> bool:
        """Tell whether the last step has left gradients for an update that is still to come."""
        now = self._clock()
        if self._stepped_at >= now - 1:  # `run.step()` may have followed the update
            return False
        if now != self._seen_at:
            params = (p for each in optimizers for g in each.param_groups for p in g["params"])
            grads = [param.grad for param in params if param.grad is not None]
            seen = [(id(grad), compat.writes(grad)) for grad in grads]
            # Those that stay as they are over a step are left over from the last update.
            is_stale = seen == self._seen and self._seen_at > self._stepped_at
            with compat.unguarded():  # so that no tensor subclass intercepts the reads
                self._is_accumulating = not is_stale and not all(map(_is_zero, grads))
            self._seen = seen
            self._seen_at = now
        return self._is_accumulating
