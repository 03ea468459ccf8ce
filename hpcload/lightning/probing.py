"""What a Lightning trainer tells the probe of `hpcload verify`.

`Strategy` adds this callback only in a program that `hpcload verify` has started.
"""

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from torch.optim import Optimizer

from hpcload.lightning.loaders import TrainingAdapter
from hpcload.loader.loader import pipeline_of
from hpcload.probe.probe import Probe
from hpcload.torch import probing


class Probing(Callback):
    """Lightning runs the backward pass within `optimizer.step`, too late for the usual hook."""

    def __init__(self, probe: Probe) -> None:
        self._probe = probe

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for optimizer in trainer.optimizers:
            probing.wrap(self._probe, optimizer)
        # The user's checkpoints must stay as they are, and each launch must find the same.
        callbacks = vars(trainer)["callbacks"]
        vars(trainer)["callbacks"] = [x for x in callbacks if not isinstance(x, Checkpoint)]

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        stepped = {id(param) for group in optimizer.param_groups for param in group["params"]}
        means = {
            name: param.grad
            for name, param in pl_module.named_parameters()
            if id(param) in stepped and param.grad is not None
        }
        probing.report(self._probe, optimizer, means)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if isinstance(trainer.train_dataloader, TrainingAdapter):
            self._probe.run_out(pipeline_of(trainer.train_dataloader.batches.loader).position)
