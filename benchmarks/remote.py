"""A store sharded over two hosts that talk TCP."""

import time
from collections import deque

import numpy as np
from mpi4py import MPI

import hpcload
from benchmarks import fashion
from benchmarks.measure import COMM, OURS, Figure, race, speed_up

BATCH = 256


def epoch(world: hpcload.World, store: hpcload.Store, mine: fashion.Array) -> None:
    """The peer reads its own rows from memory, and one image a lock from the other host."""
    loader = hpcload.Loader(world, store, batch_size=BATCH)
    window, rng = MPI.Win.Create(mine, mine.shape[1], comm=COMM), np.random.default_rng(0)

    def by_sample() -> None:
        order = rng.permutation(len(store))[world.rank :: world.size]
        for start in range(0, len(order), BATCH):
            owners, places = np.divmod(order[start : start + BATCH], len(mine))
            batch = mine.take(places, 0)
            for k in np.flatnonzero(owners != world.rank).tolist():
                window.Lock(owners[k], MPI.LOCK_SHARED)
                window.Get(batch[k], owners[k], int(places[k]))
                window.Unlock(owners[k])

    # Alone, or our progress thread would share its cores.
    times = race({OURS: lambda: deque(loader, 1)}, 9)
    stats = store.stats(total=True)
    store.close()
    times |= race({"a Get a sample": by_sample}, 3)
    window.Free()
    share = 100 * stats.remote_samples / (stats.remote_samples + stats.local_samples)
    Figure(f"Remote share of an epoch, {LIBRARY}", share, "%").tell()
    speed_up(f"Sharded epoch over TCP, {LIBRARY}", times, "a Get a sample")


def asleep(world: hpcload.World, store: hpcload.Store) -> None:
    """Rank 0 reads while rank 1 has long been outside MPI."""
    rng, times = np.random.default_rng(0), []
    world.barrier()
    for _ in range(9):
        time.sleep(0.1 if world.rank == 0 else 0.2)
        if world.rank == 0:
            rows, began = rng.integers(len(store) // 2, len(store), BATCH), time.perf_counter()
            store[rows]
            times.append(time.perf_counter() - began)
    slowest = 1000 * max(times, default=0)
    Figure(f"256 rows from a sleeping owner, {LIBRARY}", slowest, "ms").tell()


def idle_threads(world: hpcload.World) -> None:
    """Compute with and without a progress thread and eight workers that have nothing to do."""
    matrix, alive = np.ones((256, 256), np.float32), []

    def arrange(name: str) -> None:
        while alive:
            alive.pop().close()
        if name == "with":
            store = hpcload.Store.from_arrays(world, {"x": matrix}, placement="sharded")
            loader = hpcload.Loader(world, store, batch_size=8, workers=8)
            alive.extend([store, loader, batches := iter(loader)])
            next(batches)
        time.sleep(0.02)

    def compute() -> None:
        for _ in range(200):
            matrix @ matrix
            sum(range(10_000))

    times = race({"with": compute, "without": compute}, 41, arrange)
    slowdown = 100 * (times["with"] / times["without"] - 1)
    Figure(f"Slow-down from idle threads, {LIBRARY}", slowdown, "%", times).tell()


LIBRARY = MPI.get_vendor()[0]
with hpcload.init() as world:
    x, y = (np.split(each, world.size)[world.rank] for each in fashion.arrays())
    store = hpcload.Store.from_arrays(world, {"x": x, "y": y}, placement="sharded")
    asleep(world, store)
    store.close()
    epoch(world, hpcload.Store.from_arrays(world, {"x": x, "y": y}, placement="sharded"), x)
    idle_threads(world)
