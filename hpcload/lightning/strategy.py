"""Lightning's DDP strategy, on a world's ranks and with its loaders.

The program makes it on every rank, and Lightning calls it on the thread of `fit` or of an
evaluation. It reads the loss weight of the current batch from `Shares`.
"""

import contextlib
import functools
import inspect
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy

from hpcload.comm.world import World, channel_of, context_of
from hpcload.errors import ArgumentError
from hpcload.lightning import fillers
from hpcload.lightning.environment import Environment
from hpcload.lightning.loaders import Adapter, TrainingAdapter
from hpcload.lightning.logs import REDUCED
from hpcload.lightning.probing import Probing
from hpcload.lightning.progress import Progress
from hpcload.lightning.shares import Shares
from hpcload.loader.loader import Loader, pipeline_of
from hpcload.probe.probe import PROBE
from hpcload.torch.process_group import init_process_group

_STEPS = "training_step", "validation_step", "test_step", "predict_step"


class Strategy(DDPStrategy):
    """Makes a Lightning `Trainer` give the result of one process, if it is fed by `Loader`s.

    A step's loss must be a mean over its rows. `options` are those of Lightning's `DDPStrategy`,
    such as `find_unused_parameters`. Every rank makes the same calls of the trainer.
    """

    def __init__(self, world: World, **options: Any) -> None:
        context_of(world)
        if options.get("start_method", "popen") != "popen":
            raise ArgumentError("The ranks have been started already, so leave start_method out.")
        super().__init__(cluster_environment=Environment(world), **options)
        self._world = world
        self._progress = Progress(channel_of(world))
        self._shares = Shares(world, self._progress)
        self._callbacks: list[Callback] = [self._shares, self._progress]
        if PROBE is not None:
            self._callbacks.append(Probing(PROBE))
        self._in_step = False

    @property
    def _module(self) -> LightningModule:
        assert self.lightning_module is not None
        return self.lightning_module

    @property
    def _trainer(self) -> Trainer:
        return self._module.trainer

    # Ranks

    @property
    def launcher(self) -> None:
        return None

    @property
    def root_device(self) -> torch.device:
        assert self.parallel_devices is not None
        # A scheduler may show each rank only its own GPU.
        return self.parallel_devices[self.local_rank % len(self.parallel_devices)]

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return {"num_replicas": self.world_size, "rank": self.global_rank}

    def setup_distributed(self) -> None:
        on_gpu = self.root_device.type == "cuda"
        if not dist.is_initialized():
            backend = self.process_group_backend or ("nccl" if on_gpu else "gloo")
            init_process_group(self._world, backend)
            if on_gpu:
                torch.cuda.set_device(self.root_device)
        if (dist.get_rank(), dist.get_world_size()) != (self.global_rank, self.world_size):
            raise ArgumentError(
                "PyTorch's default process group has other ranks than the world. Leave it to the "
                "Strategy to start it."
            )

    def configure_ddp(self) -> None:
        if self.world_size > 1:
            super().configure_ddp()

    def connect(self, model: LightningModule) -> None:
        super().connect(model)
        self._shares.connect(model)

    def setup_environment(self) -> None:
        super().setup_environment()
        callbacks = vars(self._trainer)["callbacks"]
        others = [each for each in callbacks if each not in self._callbacks]
        callbacks[:] = [*self._callbacks, *others]

    def teardown(self) -> None:
        if self.lightning_module is not None:
            self._shares.disconnect(self.lightning_module)
        super().teardown()

    def save_checkpoint(self, *arguments: Any, **options: Any) -> None:
        if PROBE is None:  # `hpcload verify` leaves the user's checkpoints as they are
            super().save_checkpoint(*arguments, **options)

    # Batches

    def process_dataloader(self, dataloader: object) -> object:
        if isinstance(dataloader, Adapter):  # as from `trainer.val_dataloaders`
            dataloader = dataloader.batches.loader
        if not isinstance(dataloader, Loader):
            return dataloader
        self._check_loader(dataloader)
        if not self._trainer.training:
            return Adapter(dataloader, self._shares.on_fetch)
        begin_epoch = functools.partial(self._progress.begin_epoch, self._trainer)
        return TrainingAdapter(dataloader, self._shares.on_fetch, begin_epoch)

    def _check_loader(self, loader: Loader) -> None:
        ranks = pipeline_of(loader).batching.size
        if ranks != self.world_size:
            raise ArgumentError(
                f"The Loader is of a world of {ranks:,} ranks, and the Strategy of one of "
                f"{self.world_size:,}. Give both the same."
            )
        for name in _STEPS:
            if "dataloader_iter" in inspect.signature(getattr(self._module, name)).parameters:
                raise ArgumentError(
                    f"{name} takes dataloader_iter, so its batches cannot be weighed. "
                    "Have it take a batch."
                )

    @contextlib.contextmanager
    def _stepping(self) -> Iterator[None]:
        self._in_step = True
        try:
            yield
        finally:
            self._in_step = False

    def training_step(self, *arguments: Any, **options: Any) -> Any:
        with self._stepping():
            return super().training_step(*arguments, **options)

    def validation_step(self, *arguments: Any, **options: Any) -> Any:
        with self._stepping():
            return super().validation_step(*arguments, **options)

    def test_step(self, *arguments: Any, **options: Any) -> Any:
        with self._stepping():
            return super().test_step(*arguments, **options)

    def predict_step(self, *arguments: Any, **options: Any) -> Any:
        with self._stepping():
            prediction = super().predict_step(*arguments, **options)
        return [] if self._shares.is_filler else prediction  # Lightning would warn of None

    def backward(self, closure_loss: torch.Tensor, *arguments: Any, **options: Any) -> torch.Tensor:
        if self._shares.weight != 1:
            closure_loss = closure_loss * self._shares.weight
        if not self._shares.is_filler:
            return super().backward(closure_loss, *arguments, **options)
        with fillers.no_gradients(self._module):
            return super().backward(closure_loss, *arguments, **options)

    # The program's own collectives

    def _require_even_shares(self, what: str) -> None:
        step = self._shares.step
        if not self._in_step or step is None:
            return
        if step.total % self.world_size or step.rows * self.world_size != step.total:
            raise ArgumentError(
                f"{what} within a step takes every rank to have equal rows, but this global batch "
                f"has {step.total:,} for {self.world_size:,} ranks. Use self.log or a torchmetrics "
                "Metric, or drop_last=True and a batch size that the ranks divide."
            )

    def all_gather(self, tensor: torch.Tensor, *arguments: Any, **options: Any) -> torch.Tensor:
        self._require_even_shares("self.all_gather")
        return super().all_gather(tensor, *arguments, **options)

    def reduce(self, tensor: torch.Tensor, group: Any = None, reduce_op: Any = "mean") -> Any:
        if group == REDUCED:
            return tensor
        self._require_even_shares("strategy.reduce")
        return super().reduce(tensor, group, reduce_op)
