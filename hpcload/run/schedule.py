"""The learning rate as a function of the step.

The program calls it itself. `Run` does not use it.
"""

import math

from hpcload.errors import ArgumentError, amount, integer


class CosineSchedule:
    """Rises linearly from 0 to `lr`, falls by a cosine to `min_lr` at `total_steps`, and stays.

    `schedule(step)` is the rate at that step. It has no state, so no checkpoint need hold it.
    """

    def __init__(
        self, lr: float, *, min_lr: float = 0.0, warmup_steps: int = 0, total_steps: int
    ) -> None:
        self.lr = amount("lr", lr)
        self.min_lr = amount("min_lr", min_lr, zero=True)
        self.warmup_steps = integer("warmup_steps", warmup_steps)
        self.total_steps = integer("total_steps", total_steps, max(self.warmup_steps, 1))
        if self.min_lr > self.lr:
            raise ArgumentError(f"min_lr must be at most lr ({lr}), not {min_lr}.")

    def __call__(self, step: int) -> float:
        """Return the learning rate at `step`."""
        if type(step) is not int or step < 0:
            step = integer("step", step)
        if step >= self.total_steps:
            return self.min_lr
        if step < self.warmup_steps:
            return self.lr * (step / self.warmup_steps)
        progress = (step - self.warmup_steps) / (self.total_steps - self.warmup_steps)
        return self.lr - (self.lr - self.min_lr) * (1 - math.cos(math.pi * progress)) / 2
