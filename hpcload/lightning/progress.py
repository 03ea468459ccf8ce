"""How far training has come: kept in Lightning's checkpoint, and put back into its loops.

Lightning counts an epoch that was stopped as done, and a batch as trained on before its window has
ended. So its counters are set from the last optimizer step, which is what the weights hold.

`Strategy` adds `Progress` to the trainer's callbacks on every rank. Beside Lightning's hooks, the
`TrainingAdapter` calls `begin_epoch`, and `Shares` calls `begin_batch` and `trained` around each
training batch. A *window* is the batches of one optimizer step. Saving is collective.
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.exceptions import SIGTERMException

from hpcload.comm.channel import Channel
from hpcload.errors import ArgumentError, CheckpointError
from hpcload.lightning.epoch_logs import EpochLogs
from hpcload.lightning.loaders import TrainingAdapter
from hpcload.trainers.batches import Batches
from hpcload.trainers.steps import Step, Steps

_KEY = "hpcload"
_VERSION = 1


@dataclass
class Mark:
    """The last optimizer step."""

    epoch: int
    batches: int  # in all epochs
    ends_epoch: bool


def _counts(begun: int, done: int) -> dict[str, int]:
    return {"ready": begun, "started": begun, "processed": done, "completed": done}


class Progress(Callback):
    """Follows the optimizer steps of a `fit`."""

    def __init__(self, channel: Channel) -> None:
        self._mark: Mark | None = None
        self._batches: Batches | None = None
        self._restored: dict[str, Any] | None = None  # until the first epoch begins
        self._steps: Steps | None = None
        self._first = 0  # the `batch_idx` of the first of those
        self._is_new = False  # whether no batch has begun since a resume
        self._owes_plateau = False
        self._logs = EpochLogs(channel)

    # Steps

    def begin_epoch(self, trainer: Trainer, adapter: TrainingAdapter, epoch: int) -> Steps:
        """Return the steps that are left of an epoch, and have Lightning count from there."""
        if trainer.train_dataloader is not adapter:
            raise ArgumentError(
                "Training takes one Loader, since a step's loss is weighed by one batch's rows. "
                "Pass it alone, and join several stores with hpcload.mix."
            )
        batches: Batches = adapter.batches
        counted = trainer.fit_loop.epoch_loop.batch_progress.current
        restored = self._restored
        self._restored = None
        goes_on = restored is not None and restored["mark"]["epoch"] == epoch
        if restored is not None:
            self._restore(trainer, batches, restored, goes_on)
        elif trainer.fit_loop.restarting and counted.completed:
            raise CheckpointError(
                "The checkpoint holds no position of a Loader, so its epoch cannot be finished. "
                "Load its weights with load_from_checkpoint, and fit without ckpt_path."
            )
        self._logs.begin_epoch(trainer, restored["logs"] if restored and goes_on else None)
        if not goes_on:
            batches.begin_epoch(epoch)
        self._steps = steps = batches.train(epoch)
        self._first = len(batches) - len(steps)
        if goes_on:
            assert self._mark is not None
            if self._mark.ends_epoch:  # which `limit_train_batches` may have cut short
                steps.close()
                self._first = int(trainer.num_training_batches)
            self._first = min(self._first, int(trainer.num_training_batches))
            counted.load_state_dict(_counts(self._first, self._first))
        return steps

    def _restore(
        self, trainer: Trainer, batches: Batches, restored: dict[str, Any], goes_on: bool
    ) -> None:
        for name, value in restored["metrics"].items():  # which the epoch's end may monitor
            trainer.callback_metrics.setdefault(name, torch.tensor(value))
        self._is_new = True
        self._batches = batches
        if restored["loader"] is None:
            return
        try:
            batches.load_state_dict(restored["loader"])
        except ArgumentError:
            # A program that reloads its loaders may have other data in each epoch.
            if goes_on or not vars(trainer)["reload_dataloaders_every_n_epochs"]:
                raise

    def _window(self, trainer: Trainer, batch_idx: int) -> range:
        """Return the batches that share an optimizer step with this one."""
        start = batch_idx - batch_idx % trainer.accumulate_grad_batches
        stop = min(start + trainer.accumulate_grad_batches, int(trainer.num_training_batches))
        return range(max(start, self._first), stop)

    def window_total(self, trainer: Trainer, batch_idx: int) -> int:
        """Return the samples of all ranks in the batches of this one's optimizer step."""
        assert self._steps is not None
        window = self._window(trainer, batch_idx)
        return sum(self._steps.totals(window.start - self._first, len(window)))

    def trained(self, trainer: Trainer, batches: Batches, step: Step, batch_idx: int) -> None:
        """Called when a batch has ended, before anything can save."""
        if batch_idx + 1 == self._window(trainer, batch_idx).stop:
            batches.trained(step)
            self._logs.release()
            self._batches = batches
            is_last = batch_idx + 1 == trainer.num_training_batches
            self._mark = Mark(trainer.current_epoch, trainer.fit_loop.total_batch_idx + 1, is_last)

    def begin_batch(self, trainer: Trainer) -> None:
        """Called when a batch begins."""
        if trainer.accumulate_grad_batches > 1:  # a save may come before the window ends
            self._logs.hold(trainer)
        if self._is_new:  # the step that loggers are given may be one out
            self._is_new = False
            is_automatic = trainer.lightning_module.automatic_optimization
            step = trainer.global_step if is_automatic else trainer.fit_loop.total_batch_idx
            trainer.fit_loop.epoch_loop.on_load_checkpoint({"_batches_that_stepped": step})

    # Lightning's hooks

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._steps = None
        if not isinstance(trainer.train_dataloader, TrainingAdapter):
            self._restored = None  # it would go stale
        if self._restored is None:
            self._batches = None
            self._mark = Mark(trainer.current_epoch - 1, trainer.fit_loop.total_batch_idx + 1, True)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Make the step of a ReduceLROnPlateau that Lightning leaves out at a resume."""
        if not (self._owes_plateau and pl_module.automatic_optimization):
            return
        self._owes_plateau = False
        for config in trainer.lr_scheduler_configs:
            is_due = config.interval == "epoch" and trainer.current_epoch % config.frequency == 0
            value = trainer.callback_metrics.get(config.monitor or "")
            if config.reduce_on_plateau and is_due and value is not None:
                pl_module.lr_scheduler_step(config.scheduler, value)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._logs.hold(trainer)  # its own metrics are not to be saved

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert self._mark is not None
        if not trainer.should_stop and trainer.global_step != trainer.max_steps:
            self._mark.ends_epoch = True  # a hook may have skipped the rest
        if self._steps is not None:
            self._logs.end_epoch(trainer, self._mark.ends_epoch)
        self._owes_plateau = trainer.fit_loop.restarting and self._mark.ends_epoch

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if self._restored is not None:
            checkpoint[_KEY] = self._restored
        elif self._mark is not None and self._steps is not None:
            metrics = trainer.callback_metrics.items()
            checkpoint[_KEY] = {
                "version": _VERSION,
                "mark": asdict(self._mark),
                "loader": None if self._batches is None else self._batches.state_dict(),
                "metrics": {name: float(value) for name, value in metrics if _is_scalar(value)},
                "logs": self._logs.state(trainer),
                "owes_plateau": self._owes_plateau,
            }

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if trainer.state.fn != "fit":
            return
        self._restored = stored = checkpoint.get(_KEY)
        if stored is None:
            return
        if stored["version"] > _VERSION:
            raise CheckpointError("The checkpoint is from a later hpcload. Upgrade hpcload.")
        self._mark = mark = Mark(**stored["mark"])
        loops = checkpoint["loops"]["fit_loop"]
        epochs = loops["epoch_progress"]["total"]
        # Lightning steps those schedulers after the hook in which it saves.
        is_unstepped = mark.ends_epoch and epochs["completed"] < epochs["processed"]
        self._owes_plateau = stored["owes_plateau"] or is_unstepped
        loops.update(_counters(loops, mark))

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        if not isinstance(exception, SIGTERMException):
            self._logs.forget_metrics()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._steps is not None:
            self._steps.close()


def _is_scalar(value: Any) -> bool:
    return torch.as_tensor(value).numel() == 1


def _counters(loops: Mapping[str, Any], mark: Mark) -> dict[str, Any]:
    """Return the counters of Lightning's loops as they stood at `mark`."""
    is_over = mark.ends_epoch and loops["epoch_progress"]["total"]["processed"] > mark.epoch
    epochs = _counts(mark.epoch + 1, mark.epoch + is_over)
    trained = loops["epoch_loop.batch_progress"]["total"]
    validated = loops["epoch_loop.val_loop.batch_progress"]["total"]
    # A validation that was due is run whole, if it looks as if its first batch had begun.
    is_unvalidated = not is_over and (
        trained["completed"] < trained["processed"] == mark.batches
        or validated["completed"] < validated["ready"]
    )
    return {
        "epoch_progress": {"total": epochs, "current": epochs},
        "epoch_loop.batch_progress": {
            "total": _counts(mark.batches, mark.batches),
            "current": _counts(0, 0),  # `begin_epoch` sets it, once the batch size is known
            "is_last_batch": mark.ends_epoch and not is_over,
        },
        "epoch_loop.val_loop.batch_progress": {
            "total": _counts(int(is_unvalidated), 0),
            "current": _counts(0, 0),
            "is_last_batch": False,
        },
    }
