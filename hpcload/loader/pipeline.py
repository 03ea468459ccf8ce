"""What a loader's passes share: the way from a position in an epoch to a batch."""

import warnings
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hpcload.kernels.timer import Timer
from hpcload.loader.batches.builder import Builder, Work
from hpcload.loader.batches.device import Device
from hpcload.loader.batches.from_rows import WORTH_SHARING, FromRows
from hpcload.loader.batches.padding import padded
from hpcload.loader.order.epoch import Batching, Epoch
from hpcload.loader.order.planner import Planner
from hpcload.loader.position.passes import Pass
from hpcload.loader.position.position import Position
from hpcload.loader.prefetch.gather_threads import GatherThreads
from hpcload.loader.prefetch.workers import Workers
from hpcload.loader.stats import LoaderStats

_ALONE = Batching(0, 1, 1, None, False)


@dataclass
class Pipeline:
    """`latest` is the epoch, position and epoch number of the batch just delivered."""

    position: Position
    planner: Planner
    batching: Batching
    builder: Builder
    device: Device | None
    prefetch: int
    timeout: float
    timer: Timer
    pad: bool
    threads_asked: bool  # by the user, and not just by default
    unjudged: bool = True  # whether threads may be drawing from global generators
    stats: LoaderStats = field(default_factory=LoaderStats)
    latest: tuple[Epoch, int, int] | None = None
    running: list[Workers | GatherThreads] = field(default_factory=list)  # for unfinished passes
    closes: int = 0  # how often those passes have been told to stop

    def copier(self, most: int = WORTH_SHARING) -> FromRows | None:
        """Return the builder if a rank's batches are mere copies of under `most` bytes."""
        builder, batching = self.builder, self.batching
        if not isinstance(builder, FromRows) or (self.device and self.device.copies):
            return None
        small = builder.row_bytes * batching.total < most * batching.size
        return builder if small and builder.only_copies else None

    def plan(self, walk: Pass) -> Epoch:
        """Return the steps that a pass has left, and tell it where they end."""
        epoch = self.planner.epoch(walk, self.batching)
        walk.end = epoch.end
        walk.stride = epoch.stride
        walk.planned = True
        return epoch

    def stop(self, threads: Workers | GatherThreads) -> None:
        """End the threads of one pass."""
        if threads in self.running:
            self.running.remove(threads)
            threads.close()

    def close(self) -> None:
        """End all threads and processes. Unfinished passes cannot go on."""
        self.closes += 1
        self.builder.close()
        for threads in list(self.running):
            self.stop(threads)

    def start(self, walk: Pass, epoch: Epoch) -> Workers | GatherThreads | None:
        """Start the threads that make the rest of a pass, if there are any."""
        seed, number, positions = (
            walk.seed,
            walk.epoch,
            range(walk.position, epoch.end, epoch.stride),
        )

        def begin(position: int) -> Work:
            work = self.builder.begin(epoch, position, seed, number)
            return work._replace(
                finish=lambda: self.complete(work.finish(), epoch, position, seed, number)
            )

        self.builder.prepare()
        if not self.stats.workers:
            return None
        threads: Workers | GatherThreads
        if copier := self.copier():
            threads = GatherThreads(copier, epoch, positions, self.prefetch, self.stats)
        else:
            threads = Workers(begin, iter(positions), self.prefetch, self.stats)
        self.running.append(threads)
        return threads

    def complete(self, batch: Any, epoch: Epoch, position: int, seed: int, number: int) -> Any:
        """Pad a batch, and send it to the device."""
        if self.pad:
            if not (count := len(epoch.draws(position))):
                one = Epoch(np.array([epoch.first_sample(position)]), _ALONE, 0)
                batch = self.builder.build(one, 0, seed, number)
            batch = padded(batch, count, epoch.largest_share)
        return self.device.send(batch) if self.device else batch

    def judge(self, drawn: list[str]) -> bool:
        """Hear which global generators the threads have drawn from. Return whether they must go."""
        self.unjudged = False
        if not drawn:
            return False
        inline = not self.threads_asked
        outcome = "it loads without threads" if inline else "a resume will not repeat their draws"
        if self.batching.rank == 0:
            warnings.warn(
                f"Making a sample draws from {drawn[0]} global random generator, on which the "
                f"loader's threads would race, so {outcome}. Pass processes=n, which seeds those "
                "generators for each sample, or workers=0, or draw from a transform's rng.",
                RuntimeWarning,
                stacklevel=4,
            )
        return inline
