"""Train a small convolutional network to forecast 13 levels from the two steps before."""

import time

import numpy as np
import torch
import zarr
from torch import nn

from benchmarks.jobs import harness

BATCH = 2
EPOCHS = 2
LEVELS = 13
MEAN = 0.5
STD = 11.0
PATH = harness.FOLDER / "weather.zarr"


def build() -> tuple[nn.Module, torch.optim.Optimizer]:
    """Patches of 4 x 4 cells are embedded, mixed with their neighbours, and expanded again."""
    model = nn.Sequential(
        nn.Conv2d(2 * LEVELS, 96, 4, stride=4),
        nn.GELU(),
        nn.Conv2d(96, 96, 3, padding=1),
        nn.GELU(),
        nn.Conv2d(96, 96, 3, padding=1),
        nn.GELU(),
        nn.ConvTranspose2d(96, LEVELS, 4, stride=4),
    )
    return model, torch.optim.AdamW(model.parameters(), fused=True)


def loss_of(model: nn.Module, windows: torch.Tensor) -> torch.Tensor:
    """The patches leave out the last latitude."""
    return nn.functional.mse_loss(model(windows[:, :2].flatten(1, 2)), windows[:, 2, :, :-1])


def ours() -> None:
    import hpcload.torch

    imported = time.time()
    with hpcload.init() as world:
        windows = hpcload.Store.open(world, {"t": (PATH, "t")}).windows({"t": ("t", [0, 1, 2])})
        loader = hpcload.Loader(
            world, windows, batch_size=BATCH, normalize={"t": (MEAN, STD)}, device="cpu"
        )
        model, adamw = build()
        opt = hpcload.torch.DistributedOptimizer(world, model, adamw, max_norm=1.0)
        batches = loader.steps(EPOCHS * len(loader))
        harness.train(batches, lambda batch: loss_of(model, batch["t"]), opt, opt.step, imported)


class Windows:
    """Slices of the Zarr array, or of a normalised copy in each rank's memory."""

    def __init__(self, preload: bool) -> None:
        self.array = zarr.open_array(PATH / "t", mode="r")
        self.preload = preload
        if preload:
            self.array = self._normalised(self.array[:])

    @staticmethod
    def _normalised(values: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(values).sub_(MEAN).div_(STD)

    def __len__(self) -> int:
        return self.array.shape[0] - 2

    def __getitem__(self, k: int) -> torch.Tensor:
        window = self.array[k : k + 3]
        return window if self.preload else self._normalised(window)


def ddp() -> None:
    imported = time.time()
    model, adamw = build()
    wrapped = harness.start_ddp(model)
    batches = harness.data_loader(Windows("preloaded" in harness.CONTENDER), BATCH, EPOCHS)
    harness.train_ddp(batches, lambda batch: loss_of(wrapped, batch), adamw, imported)


if harness.CONTENDER.startswith("hpcload"):
    ours()
else:
    ddp()
