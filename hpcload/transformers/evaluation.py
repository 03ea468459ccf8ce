"""Replace two hooks of the evaluation loop, so that it counts each sample once.

`Trainer.evaluation_loop` makes an `Evaluation` on every rank, and patches `prediction_step` and
`gather_function` with its methods until the loop ends.
"""

from typing import Any

import numpy as np

from hpcload.accelerate.gathering import gather_rows
from hpcload.comm.world import World
from hpcload.transformers import hooks, packed
from hpcload.transformers.feed import Feed
from hpcload.transformers.loaders import has_packed_rows


class Evaluation:
    """One pass. Its methods are collective."""

    def __init__(self, world: World, trainer: Any, feed: Feed) -> None:
        self._world = world
        self._trainer = trainer
        self._prediction_step = trainer.prediction_step
        self._feed = feed
        self._sums = np.zeros(2)  # of the losses, and of the items
        self._loss: Any = None  # of the latest batch, until it is gathered
        self._is_checked = False

    def prediction_step(self, model: Any, inputs: Any, *others: Any, **options: Any) -> Any:
        """Run the trainer's own, and count its loss."""
        trainer = self._trainer
        share = self._feed.latest
        assert share is not None
        if not self._is_checked and has_packed_rows(self._feed):
            packed.check_model(model, trainer.args.device)
        self._is_checked = True
        self._feed.batches.begin(share.step, trains=False)
        compute_loss = hooks.mean_loss(trainer.compute_loss, share.items, min(share.items, 1))
        with hooks.replaced(trainer, "compute_loss", compute_loss):
            loss, logits, labels = self._prediction_step(model, inputs, *others, **options)
        if loss is not None and share.items:
            self._sums += (loss.item() * share.items, share.items)
        self._loss = loss
        return loss, logits, labels

    def gather(self, tensors: Any) -> Any:
        """Return all ranks' real rows."""
        assert self._feed.latest is not None
        rows = self._feed.latest.step.rows
        if self._loss is not None:  # which comes first, repeated for a batch of full size
            tensors = self._loss.repeat(max(rows, 1))
            self._loss = None
        return gather_rows(self._world, tensors, is_filler=not rows)

    def mean_loss(self) -> float:
        """Return the mean over all items, whatever the batches were."""
        loss, items = self._world.allreduce(self._sums.copy())
        return float(loss / items) if items else float("nan")
