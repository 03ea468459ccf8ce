"""Notice gradients that a program accumulates by hand in `grad`, which no checkpoint holds."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from hpcload.torch import compat
from hpcload.trees.arrays import is_sharded


def _is_zero(grad: Any) -> bool:
    if is_sharded(grad):
        grad = grad.to_local()
    if grad.is_sparse:
        grad = grad.coalesce().values()
    return not bool(grad.any())


class ManualAccumulation:
    """Tells when a save must wait for the next update. `clock` returns the Run's step count."""

    def __init__(self, clock: Callable[[], int]) -> None:
        self._clock = clock
        self._stepped_at = -2
        self._seen_at = -2
        self._seen: list[tuple[int, int]] = []
        self._is_growing = False

    def note_step(self) -> None:
        """Record that an optimizer steps."""
        self._stepped_at = self._clock()

    def is_under_way(self, optimizers: Iterable[torch.optim.Optimizer]) -> bool:
        """Tell whether the last step has left gradients for an update that is still to come."""
        now = self._clock()
        if self._stepped_at >= now - 1:
            return False
        if now != self._seen_at:
            params = (p for each in optimizers for g in each.param_groups for p in g["params"])
            grads = [param.grad for param in params if param.grad is not None]
            seen = [(id(grad), compat.writes(grad)) for grad in grads]
            # Those that stay as they are over a step are left over from the last update.
            is_stale = seen == self._seen and self._seen_at > self._stepped_at
            with compat.unguarded():
                self._is_growing = not is_stale and not all(map(_is_zero, grads))
            self._seen = seen
            self._seen_at = now
        return self._is_growing
