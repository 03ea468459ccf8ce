"""What it costs a data set that draws nothing to be watched for random draws."""

import time
from functools import partial
from typing import Any

import numpy as np
import torch

import hpcload
from benchmarks.measure import OURS, race, speed_up

BATCH = 32


class Samples:
    """Each sample waits so many `seconds`, as for a file."""

    def __init__(self, count: int, seconds: float) -> None:
        self._rows = np.zeros((count, 256), np.float32)
        self._seconds = seconds

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, k: int) -> tuple[Any, int]:
        if self._seconds:
            time.sleep(self._seconds)
        return self._rows[k], k % 10


def epoch(loader: hpcload.Loader, seconds: float, draws: bool) -> None:
    """Each step waits so many `seconds`, as for a GPU."""
    for _ in loader:
        if draws:
            torch.rand(())
        if seconds:
            time.sleep(seconds)


with hpcload.init() as world:
    instant = Samples(16_384, 0)
    slow = Samples(1024, 0.0005)
    for work, (data, workers, step, draws) in {
        "Instant samples, no step": (instant, None, 0, False),
        "Instant samples, no step, workers=0": (instant, 0, 0, False),
        "0.5 ms a sample, 10 ms a step": (slow, None, 0.01, False),
        "The same, and the step draws on the host": (slow, None, 0.01, True),
        "The same, and the step draws on the host, workers=2": (slow, 2, 0.01, True),
    }.items():
        ours = hpcload.Loader(world, data, batch_size=BATCH, workers=workers)
        unwatched = hpcload.Loader(world, data, batch_size=BATCH, workers=workers)
        unwatched._pipeline.builder.generators = None
        loaders = {OURS: ours, "unwatched": unwatched}
        contenders = {name: partial(epoch, each, step, draws) for name, each in loaders.items()}
        speed_up(work, race(contenders, 7), "unwatched")
