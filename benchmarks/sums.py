"""The CPU time of a sum within a node, for each byte that a rank brings, on 2, 3, 4 and 8 ranks.

All ranks make the buffers, and then sleep. Rank 0 runs the real calls over all their buffers, with
mailboxes at which it never waits. So no waiting is counted, and no traffic between cores either.
"""

import contextlib
import functools
import time
from collections.abc import Iterator, Mapping

import numpy as np

import hpcload
from benchmarks.measure import COMM, Action, Figure
from hpcload.comm.world import channel_of
from hpcload.kernels.mailboxes import MAILBOX_BYTES, Mailboxes, until

COUNTS, ARRAYS, ROUNDS = (2, 3, 4, 8), 4, 15
SIZES = {"4 MiB": 1 << 22, "64 MiB": 1 << 26}
WORKS = "world.empty", "a plain array", "Gradients", "Gradients, last=True"
WORKS += "Gradients, clipped", "Gradients, clipped, last=True"
POST = [("number", "i8"), ("words", "i8", 15), ("note", "V4096")]  # as in mailboxes.pxd
MAILBOX = np.dtype([("barriers", "i8", 16), ("posts", POST, 2), ("stage", "V262144")])


def prepare(world: hpcload.World, work: str, given: np.ndarray) -> Action:
    """Return a mean of float32, after taking it once on all ranks."""
    if work.startswith("Gradients"):
        arrays = dict(enumerate(np.split(given, ARRAYS)))
        grads = hpcload.Gradients(world, arrays, max_norm=1 if "clipped" in work else None)

        def mean() -> object:
            grads.add(arrays, 64, last="last" in work)
            return grads.reduce()
    else:
        array = world.empty(len(given)) if work == "world.empty" else np.empty_like(given)
        array[:] = given
        mean = functools.partial(world.allreduce, array, "mean")
    mean()
    return mean


@contextlib.contextmanager
def unhindered(world: hpcload.World) -> Iterator[None]:
    """Let this rank take collectives by itself."""
    channel = channel_of(world)
    kept = channel.mailboxes, channel.sync_points
    boxes, limits = np.zeros(world.size, MAILBOX), np.iinfo(np.int64)
    assert MAILBOX.itemsize == MAILBOX_BYTES
    boxes["barriers"] = boxes["posts"]["number"] = limits.max  # the others are always there
    boxes["posts"]["words"] = limits.min
    channel.mailboxes = Mailboxes(boxes.view(np.uint8).reshape(world.size, -1), 0, str, False)
    yield
    channel.mailboxes, channel.sync_points = kept


def cpu_seconds(means: Mapping[int, Action]) -> dict[int, float]:
    """Return each one's median. They take turns, and each timed call follows one like it."""
    times = np.empty((ROUNDS, len(means)))
    for row in times:
        for k, mean in enumerate(means.values()):
            mean()
            began = time.thread_time()
            mean()
            row[k] = time.thread_time() - began
    return dict(zip(means, np.median(times, 0).tolist(), strict=True))


def compare(worlds: list[hpcload.World], work: str, size: str) -> None:
    """Tell what a byte costs on 2 ranks, and how many times that on more."""
    given = np.full(SIZES[size] // 4, COMM.rank + 1, np.float32)
    means = {world.size: prepare(world, work, given) for world in worlds}
    if COMM.rank == 0:
        with contextlib.ExitStack() as alone:
            for world in worlds:
                alone.enter_context(unhindered(world))
            seconds = cpu_seconds(means)
        work, pair = f"Mean of {size}, {work}", seconds.pop(2)
        Figure(f"{work}: CPU on 2 ranks", pair / SIZES[size] * 1e12, "ps a byte").tell()
        for count, spent in seconds.items():
            Figure(f"{work}: CPU on {count} ranks", spent / pair, "times that on 2").tell()
    until(COMM.Ibarrier().Test, True)


with contextlib.ExitStack() as stack:
    comms = [COMM.Split(COMM.rank < count) for count in COUNTS]
    worlds = [
        stack.enter_context(hpcload.init(comm))
        for comm, count in zip(comms, COUNTS, strict=True)
        if COMM.rank < count
    ]
    for size in SIZES:
        for work in WORKS:
            compare(worlds, work, size)
