"""Wrap a Trainer's hook from outside, so that a subclass may still override it.

`Trainer.training_step` and `Evaluation` patch `compute_loss` with it for one batch at a time.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from hpcload.accelerate.weights import weighted


@contextlib.contextmanager
def replaced(trainer: Any, name: str, value: Any) -> Iterator[None]:
    """Set an attribute of this one trainer for the block."""
    own = vars(trainer)
    before = {name: own[name]} if name in own else {}
    own[name] = value
    try:
        yield
    finally:
        del own[name]
        own.update(before)


def mean_loss(compute_loss: Callable[..., Any], items: int, weight: float) -> Callable[..., Any]:
    """Return a `compute_loss` that gives the batch's mean times `weight`.

    Many models accept `num_items_in_batch` and ignore it. Told the batch's own count, those that
    divide by it and those that do not both return a mean.
    """

    def compute(model: Any, inputs: Any, **options: Any) -> Any:
        given = options.get("num_items_in_batch")
        if given is not None:
            options["num_items_in_batch"] = torch.full_like(given, max(items, 1))
        result = compute_loss(model, inputs, **options)
        if options.get("return_outputs"):
            return weighted(result[0], weight), result[1]
        return weighted(result, weight)

    return compute
