"""Streams between two hosts."""

import os
import resource

import numpy as np
import psutil
from mpi4py import MPI

import hpcload
from benchmarks.measure import COMM, OURS, Figure, race, speed_up

LIBRARY = MPI.get_vendor()[0]


def huge(world: hpcload.World) -> None:
    """Hold the peak memory against that before, plus the tensor."""
    count, before = (5 << 29) // 4, psutil.Process().memory_info().rss
    sent = {"w": np.arange(count, dtype=np.uint32)} if world.rank == 0 else None
    held = hpcload.stream(world, sent)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    assert not hpcload.check_replicas(world, held)
    extra = COMM.allreduce(peak - before - 4 * count, MPI.MAX) / 2**20
    Figure(f"Extra memory to stream 2.5 GiB intact, {LIBRARY}", extra, "MiB").tell()


def speed(world: hpcload.World) -> None:
    """A receiver of either kind gets a new array."""
    array = np.empty((4096, 4096), np.float32)
    contenders = {
        OURS: lambda: hpcload.stream(world, None if world.rank else {"w": array}),
        "Bcast": lambda: COMM.Bcast(np.empty_like(array) if world.rank else array),
        "Bcast, into the same array": lambda: COMM.Bcast(array),
    }
    times = race(contenders, 15, lambda _: array.fill(1))
    speed_up(f"Stream 4096 x 4096 float32, {LIBRARY}{LINK}", times, "Bcast")


LINK = f", {os.environ['RATE']}" if "RATE" in os.environ else ""
with hpcload.init() as world:
    (huge if "MEMORY" in os.environ else speed)(world)
