"""Per-batch corrections for a rank that has only its share of the global batch.

`Strategy` makes `Shares` the trainer's first callback on every rank. As a batch begins, it computes
the loss weight that `Strategy.backward` applies, makes BatchNorm global, and hides a filler from
metrics and hooks. After the batch it undoes those patches and flushes `self.log`, which is
collective.
"""

import contextlib
from collections import defaultdict
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from hpcload.comm.world import World, channel_of
from hpcload.errors import ArgumentError
from hpcload.lightning import fillers
from hpcload.lightning.logs import Log
from hpcload.lightning.progress import Progress
from hpcload.trainers import batch_norm
from hpcload.trainers.batches import Batches
from hpcload.trainers.steps import Step


class Shares(Callback):
    """The first of a trainer's callbacks. `step` is None for batches of any other loader."""

    def __init__(self, world: World, progress: Progress) -> None:
        self._world = world
        self._progress = progress
        self._fetched: list[tuple[Batches, Step]] = []
        self._batches: Batches | None = None
        self.step: Step | None = None
        self.weight = 1.0  # of the loss that Lightning passes to `backward`
        self._log: Log | None = None
        self._is_watching = False
        self._layers: list[torch.nn.Module] | None = None
        self._until_batch_end = contextlib.ExitStack()
        # The module's own hook comes after all callbacks, so this lasts until the next event.
        self._until_settled = contextlib.ExitStack()
        self._predicted_fillers: dict[int, list[int]] = defaultdict(list)

    @property
    def is_filler(self) -> bool:
        """Whether this rank has no rows of the batch under way."""
        return self.step is not None and not self.step.rows

    def connect(self, module: LightningModule) -> None:
        """Call this before Lightning hands the module's `log` to the callbacks."""
        if self._world.size > 1:
            self._log = vars(module)["log"] = Log(channel_of(self._world), module)

    def disconnect(self, module: LightningModule) -> None:
        """Leave the module as it was, after an error too."""
        self._settle()
        self._fetched = []
        self._layers = None
        self._is_watching = False
        if self._log is not None:
            self._log.metrics.close()
            vars(module).pop("log", None)

    def on_fetch(self, batches: Batches, step: Step) -> None:
        """Called when Lightning takes a batch from a Loader."""
        self._settle()
        self._fetched.append((batches, step))
        if len(self._fetched) > 1:
            raise ArgumentError(
                "A step takes one batch of one Loader. Use CombinedLoader only in its "
                '"sequential" mode, and no dataloader_iter.'
            )

    def _settle(self) -> None:
        self._until_batch_end.close()
        self._until_settled.close()
        self.step = None
        self.weight = 1.0

    def _begin(self, trainer: Trainer, module: LightningModule) -> None:
        self._settle()
        if not self._fetched:
            return
        self._batches, self.step = self._fetched.pop()
        self._batches.begin(self.step, trainer.training)
        if self._log is not None and not trainer.predicting:
            if not self._is_watching:
                self._is_watching = True
                self._log.metrics.watch(module)
            self._log.begin(self.step.rows)
            self._until_settled.callback(self._log.end)
        if self.is_filler and trainer.training:
            callbacks = vars(trainer)["callbacks"]
            self._until_settled.enter_context(fillers.no_metrics(module, callbacks))
            # Once more, before a callback can read or save them.
            self._until_batch_end.enter_context(fillers.no_metrics(module, callbacks))

    def _end(self) -> None:
        self._until_batch_end.close()
        if self.step is not None and self._log is not None:
            self._log.flush()

    # Training

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        self._begin(trainer, pl_module)
        if self.step is None:
            return
        self._progress.begin_batch(trainer)
        # DDP divides by the ranks, and Lightning by the batches of a full window.
        divisor = self._world.size * trainer.accumulate_grad_batches
        total = self._progress.window_total(trainer, batch_idx)  # 0 if all its samples are bad
        self.weight = divisor * self.step.rows / max(total, 1)
        if self._layers is None:
            self._layers = self._check_model(trainer, pl_module)
        if self._layers:
            normalising = batch_norm.over_all_ranks(self._layers, self.is_filler)
            self._until_batch_end.enter_context(normalising)
        if not self.step.total:
            self._until_batch_end.enter_context(batch_norm.at_rest(pl_module))
            if self._log is None:
                self._until_settled.enter_context(fillers.skipped(pl_module, "log"))

    def _check_model(self, trainer: Trainer, module: LightningModule) -> list[torch.nn.Module]:
        """Refuse what would depend on the rank count, and return the layers that need help."""
        if self._world.size == 1:
            return []
        if any(isinstance(each, torch.optim.LBFGS) for each in trainer.optimizers):
            raise ArgumentError(
                "LBFGS steers by the loss, which differs between ranks. Train it on one rank."
            )
        return batch_norm.layers_of(module)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self.step is not None and self._batches is not None:
            self._progress.trained(trainer, self._batches, self.step, batch_idx)
        self._end()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._settle()

    # Evaluation

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._settle()

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any
    ) -> None:
        self._begin_evaluating(trainer, pl_module, "validation")

    def on_test_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any
    ) -> None:
        self._begin_evaluating(trainer, pl_module, "test")

    def _begin_evaluating(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        self._begin(trainer, module)
        if self.step is None or (self._log is None and not self.is_filler):
            return
        end = f"on_{stage}_batch_end"
        if self.is_filler:
            self._skip_hooks(trainer, module, stage)
        last_hook = getattr(module, end)

        def finish(*arguments: Any, **options: Any) -> None:
            last_hook(*arguments, **options)
            self._end()
            self._settle()

        self._until_settled.enter_context(fillers.replaced(module, end, finish))

    def _skip_hooks(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        """No gradient is exchanged, so none of the program's hooks need see a filler."""
        until_settled = self._until_settled.enter_context
        until_settled(fillers.skipped(module, f"{stage}_step"))
        for owner in module, *vars(trainer)["callbacks"]:
            until_settled(fillers.skipped(owner, f"on_{stage}_batch_start"))
            until_settled(fillers.skipped(owner, f"on_{stage}_batch_end"))

    # Prediction

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._predicted_fillers.clear()

    def on_predict_batch_start(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        self._begin(trainer, pl_module)
        if self.is_filler:
            self._predicted_fillers[dataloader_idx].append(batch_idx)
            self._skip_hooks(trainer, pl_module, "predict")

    def on_predict_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._settle()
        loop = trainer.predict_loop
        by_loader = [loop.predictions] if loop.num_dataloaders == 1 else loop.predictions
        for number, predictions in enumerate(by_loader):
            for batch_idx in reversed(self._predicted_fillers[number]):
                del predictions[batch_idx : batch_idx + 1]  # none are kept unless asked for
