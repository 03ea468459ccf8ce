"""What a store costs in memory and load time, as summed PSS above idle."""

import gc
import tempfile
import time
from collections import deque
from pathlib import Path

import numpy as np
import psutil

import hpcload
from benchmarks.measure import COMM, Figure

GIB, ROW = 1 << 30, 1024


def pss() -> int:
    """Return the ranks' memory, with each shared page counted once."""
    gc.collect()
    COMM.Barrier()
    return int(COMM.allreduce(psutil.Process().memory_full_info().pss))


def cost(world: hpcload.World, path: Path, workers: int) -> tuple[float, int]:
    """Return the seconds to load a file, and the bytes held late in an epoch over it."""
    idle, began = pss(), time.perf_counter()
    with hpcload.Store.open(world, {"x": path}) as store:
        seconds = time.perf_counter() - began
        with hpcload.Loader(world, store, batch_size=256, workers=workers) as loader:
            batches = iter(loader)
            deque((next(batches) for _ in range(len(loader) - 8)), 1)
            return seconds, pss() - idle


with hpcload.init() as world, tempfile.TemporaryDirectory() as own:
    folder = Path(world.broadcast(own))
    large, small = folder / "large.npy", folder / "small.npy"
    if world.rank == 0:
        np.save(large, np.ones((GIB // ROW, ROW), np.uint8))
        np.save(small, np.ones((GIB // ROW // 10, ROW), np.uint8))
    world.barrier()
    for workers in 0, 8:
        work = f"A 1 GiB store, ranks: {world.size}, threads: {workers}"
        Figure(work, cost(world, large, workers)[1] / GIB, "GiB").tell()
    if world.size == 1:
        costs = [[cost(world, path, 0) for path in (large, small)] for _ in range(7)]
        seconds, nbytes = np.divide(*np.median(costs, 0))
        Figure("Ten times the data: load time", seconds, "times").tell()
        Figure("Ten times the data: memory", nbytes, "times").tell()
    world.barrier()
