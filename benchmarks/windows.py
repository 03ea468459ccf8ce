"""Windows of 4 rows: against a plain gather on one rank, and their locality on two hosts."""

from collections import deque

import numpy as np

import hpcload
from benchmarks.measure import OURS, Figure, race

WINDOW = {"past": ("x", [-1, 0]), "future": ("x", [1, 2])}
BATCH = 64


def speed(shape: tuple[int, ...], n: int, batch: int) -> None:
    """The plain store holds each window as one row, so a batch has the same bytes."""
    windows = hpcload.Store.from_arrays(world, {"x": np.ones((n, *shape), "f4")}).windows(WINDOW)
    plain = hpcload.Store.from_arrays(world, windows[:])
    ours, theirs = (hpcload.Loader(world, s, batch_size=batch, workers=0) for s in (windows, plain))
    times = race({OURS: lambda: deque(ours, 1), "plain": lambda: deque(theirs, 1)}, 9)
    work = f"An epoch of windows, {batch} a batch, rows of {windows[0]['past'][0].nbytes:,} bytes"
    Figure(work, times[OURS] / times["plain"], "times as long as plain", times).tell()


def locality() -> None:
    """A row counts once for each window that has it."""
    x = np.ones((10_000, 16, 16), "f4")
    with hpcload.Store.from_arrays(world, {"x": x}, placement="sharded") as store:
        deque(hpcload.Loader(world, store.windows(WINDOW), batch_size=BATCH), 1)
        stats = store.stats(total=True)
    share = 100 * stats.remote_samples / (stats.remote_samples + stats.local_samples)
    Figure("Remote share of an epoch of windows", share, "%").tell()


with hpcload.init() as world:
    if world.num_nodes > 1:
        locality()
    else:
        speed((64, 128), 4000, BATCH)
        speed((32, 32), 32_000, BATCH)
        speed((64,), 200_000, 256)
        speed((64,), 200_000, BATCH)
