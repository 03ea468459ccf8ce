"""Data sets in pure Python, which hold the GIL: two processes against DataLoader's two workers."""

import random
from collections import deque
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

import hpcload
from benchmarks.measure import OURS, race, speed_up

BATCH = 64


class Samples:
    """A loop of so many `turns` for each sample, which has `shape`."""

    def __init__(self, count: int, turns: int, shape: tuple[int, ...]) -> None:
        self._count, self._turns, self._shape = count, turns, shape

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, k: int) -> tuple[Any, int]:
        value = k + random.randrange(10)
        for turn in range(self._turns):
            value = (value * 31 + turn) % 65521
        return np.full(self._shape, value, np.float32), k % 10


torch.set_num_threads(1)
with hpcload.init() as world:
    for work, data in {
        "1 ms a sample, of 4 KiB": Samples(2048, 14_000, (1024,)),
        "0.1 ms a sample, of 4 KiB": Samples(16_384, 1400, (1024,)),
        "1 ms a sample, of 3 x 224 x 224 floats": Samples(1024, 14_000, (3, 224, 224)),
    }.items():
        theirs = DataLoader(data, BATCH, True, num_workers=2, persistent_workers=True)
        with hpcload.Loader(world, data, batch_size=BATCH, processes=2, device="cpu") as loader:
            contenders = {OURS: partial(deque, loader, 1), "DataLoader": partial(deque, theirs, 1)}
            speed_up(f"Pure Python, {work}", race(contenders, 5), "DataLoader")
