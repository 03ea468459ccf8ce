"""A shuffled Fashion-MNIST epoch at batch 256 on one rank, with nothing to train."""

from collections import deque
from collections.abc import Iterable
from typing import Any

import grain
import numpy as np
import torch
from torch.utils.data import DataLoader, TensorDataset

import hpcload
from benchmarks import fashion
from benchmarks.measure import OURS, race, speed_up

BATCH, PEER = 256, "the NumPy loop"
x, y = fashion.arrays()
rng = np.random.default_rng(0)


class Batched:
    """A data set that gathers a whole batch in one call."""

    def __len__(self) -> int:
        return len(x)

    def __getitem__(self, row: int) -> Any:
        return x[row], y[row]

    def __getitems__(self, rows: list[int]) -> Any:
        chosen = np.array(rows)
        return x.take(chosen, 0), y.take(chosen)


def drain(batches: Iterable[Any]) -> None:
    """Take every batch, and hold each until the next has come, as a loop does."""
    deque(batches, 1)


def grain_epoch() -> None:
    """Batch indices and gather once a batch, which is faster than Grain's batching of rows."""
    rows = grain.MapDataset.range(len(x)).shuffle(int(rng.integers(2**31))).batch(BATCH)
    drain(rows.map(lambda chosen: (x.take(chosen, 0), y.take(chosen))).to_iter_dataset(inline))


torch.set_num_threads(1)
inline = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
with hpcload.init() as world:
    store = hpcload.Store.from_arrays(world, {"x": x, "y": y})
    plain = hpcload.Loader(world, store, batch_size=BATCH)
    scales = {"x": (fashion.MEAN, fashion.STD)}
    scaled = hpcload.Loader(world, store, batch_size=BATCH, normalize=scales)
    alone = hpcload.Loader(world, store, batch_size=BATCH, workers=0)
    scaled_alone = hpcload.Loader(world, store, batch_size=BATCH, normalize=scales, workers=0)
    batched = DataLoader(Batched(), BATCH, True, collate_fn=lambda batch: batch)
    default = DataLoader(TensorDataset(torch.from_numpy(x), torch.from_numpy(y)), BATCH, True)

    def copy() -> None:
        drain(x[start : start + BATCH].copy() for start in range(0, len(x), BATCH))

    fast = {
        OURS: lambda: drain(plain),
        PEER: lambda: drain(fashion.take_loop(x, y, rng, BATCH)),
        "hpcload, no thread": lambda: drain(alone),
        "DataLoader, __getitems__": lambda: drain(batched),
        "limit: a plain copy": copy,
    }
    slow = {"DataLoader, default": lambda: drain(default), "Grain": grain_epoch}
    speed_up("Fashion-MNIST epoch", race(fast, 101) | race(slow, 3), PEER)

    out = np.empty((BATCH, 784), np.float32)
    blocks = np.array_split(x, range(BATCH, len(x), BATCH))
    contenders = {
        OURS: lambda: drain(scaled),
        PEER: lambda: drain(fashion.scaled(a) for a, _ in fashion.take_loop(x, y, rng, BATCH)),
        "hpcload, no thread": lambda: drain(scaled_alone),
        "limit: a plain cast": lambda: [np.copyto(out[: len(each)], each) for each in blocks],
    }
    speed_up("Fashion-MNIST epoch, normalised", race(contenders, 61), PEER)
