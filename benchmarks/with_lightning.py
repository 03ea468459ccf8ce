"""A Lightning step with our strategy and loader, against its own with a DataLoader."""

import logging
import os
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import lightning
import numpy as np
import torch
from lightning.pytorch.plugins.environments import MPIEnvironment
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import hpcload
from benchmarks import jpegs
from benchmarks.measure import COMM, OURS, Figure, speed_up

TINY = "TINY" in os.environ  # only to see that it runs
ROUNDS = 1 if TINY else 2 if "QUICK" in os.environ else 5
PEER = "DataLoader"


class Classifier(lightning.LightningModule):
    """Times each epoch, so that the trainer's start is left out."""

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net
        self.seconds: list[float] = []

    def training_step(self, batch: Any) -> torch.Tensor:
        x, y = (batch["image"], batch["label"]) if isinstance(batch, dict) else batch
        loss = nn.functional.cross_entropy(self.net(x), y.long())
        self.log("loss", loss)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), 0.01)

    def on_train_epoch_start(self) -> None:
        self._began = time.perf_counter()

    def on_train_epoch_end(self) -> None:
        self.seconds.append((time.perf_counter() - self._began) / self.trainer.num_training_batches)


class Photos(torch.utils.data.Dataset[Any]):
    """Pillow's decoding, with the same crop, flip and normalising as ours."""

    def __init__(self, places: list[jpegs.Place]) -> None:
        self._places = places

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, k: int) -> tuple[torch.Tensor, int]:
        image = torch.empty(jpegs.SIDE, jpegs.SIDE * 3)
        jpegs.normalize(jpegs.by_pillow(self._places[k]), image)
        return image.view(jpegs.SIDE, jpegs.SIDE, 3), int(Path(self._places[k][0]).parent.name)


class ChannelsFirst(nn.Module):
    """A view of images whose channels come last."""

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return images.permute(0, 3, 1, 2)


def step_seconds(net: Callable[[], nn.Module], loader: Any) -> float:
    """Return the seconds of a step in the second epoch, on the slowest rank."""
    strategy: Any = "auto"
    if isinstance(loader, hpcload.Loader):
        strategy = hpcload.lightning.Strategy(world)
    elif world.size > 1:
        strategy = DDPStrategy(cluster_environment=MPIEnvironment())
    quiet = ["logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"]
    options: dict[str, Any] = dict.fromkeys(quiet, False)
    trainer = lightning.Trainer(
        accelerator="cpu", strategy=strategy, devices=world.size, max_epochs=2, **options
    )
    module = Classifier(net())
    trainer.fit(module, loader)
    return max(COMM.allgather(module.seconds[-1]))


def compare(net: Callable[[], nn.Module], loaders: dict[str, Any]) -> dict[str, float]:
    """Return each loader's median. They take turns, so that noise affects all alike."""
    rounds = [[step_seconds(net, each) for each in loaders.values()] for _ in range(ROUNDS)]
    return dict(zip(loaders, np.median(rounds, 0).tolist(), strict=True))


def in_memory() -> None:
    """An MLP, whose short steps show any overhead."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(512 if TINY else 32768, 784, generator=generator)
    y = torch.randint(10, (len(x),), generator=generator)
    mine = slice(world.rank, None, world.size)
    store = hpcload.Store.from_arrays(world, {"image": x[mine].numpy(), "label": y[mine].numpy()})
    loaders = {
        OURS: hpcload.Loader(world, store, batch_size=64),
        PEER: DataLoader(TensorDataset(x, y), 64, shuffle=True),
    }
    seconds = compare(
        lambda: nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10)), loaders
    )
    work = f"A Lightning step of an MLP on data in memory, {world.size} rank(s)"
    Figure(work, seconds[OURS] / seconds[PEER], f"of {PEER}'s time", seconds).tell()


def on_jpegs(root: Path) -> None:
    """A light network, which leaves the loader as the bottleneck, as a GPU does."""
    if TINY:
        jpegs.COUNT = jpegs.BATCH
    places, _ = jpegs.write(root)
    steps = [hpcload.decode_image(), hpcload.random_resized_crop(jpegs.SIDE), hpcload.random_flip()]
    loaders: dict[str, Any] = {}
    loaders[OURS] = hpcload.Loader(
        world,
        hpcload.Store.open(world, root / "folder"),
        batch_size=jpegs.BATCH,
        transform={"image": steps},
        normalize={"image": (jpegs.MEAN, jpegs.STD)},
    )
    for workers in 0, len(os.sched_getaffinity(0)):
        loaders[f"{PEER}, {workers} workers"] = DataLoader(
            Photos(places), jpegs.BATCH, True, num_workers=workers, persistent_workers=workers > 0
        )

    def net() -> nn.Module:
        patches = nn.Conv2d(3, 8, 16, stride=16)
        return nn.Sequential(ChannelsFirst(), patches, nn.Flatten(), nn.Linear(8 * 14 * 14, 5))

    speed_up("A Lightning step on a folder of JPEGs", compare(net, loaders), PEER)


logging.disable(logging.INFO)
warnings.simplefilter("ignore")
torch.set_num_threads(1)
with hpcload.init() as world:
    hpcload.torch.init_process_group(world)  # which both contenders use
    in_memory()
    if world.size == 1:
        with tempfile.TemporaryDirectory(dir=os.environ.get("SCRATCH")) as scratch:
            on_jpegs(Path(scratch))
