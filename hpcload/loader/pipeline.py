"""What a loader's passes share: the way from a position in an epoch to a batch."""

from dataclasses import dataclass, field
from typing import Any

from hpcload.kernels.timer import Timer
from hpcload.loader.batches.builder import Builder, Work
from hpcload.loader.batches.device import Device
from hpcload.loader.batches.from_rows import WORTH_SHARING, FromRows
from hpcload.loader.order.cursor import Cursor, Pass
from hpcload.loader.order.epoch import Batching, Epoch
from hpcload.loader.order.planner import Planner
from hpcload.loader.prefetch.gather_threads import GatherThreads
from hpcload.loader.prefetch.workers import Workers
from hpcload.loader.stats import LoaderStats


@dataclass
class Pipeline:
    """`latest` is the epoch, position and epoch number of the batch just delivered."""

    cursor: Cursor
    planner: Planner
    batching: Batching
    builder: Builder
    device: Device | None
    prefetch: int
    timeout: float
    timer: Timer
    stats: LoaderStats = field(default_factory=LoaderStats)
    latest: tuple[Epoch, int, int] | None = None

    def copier(self, most: int = WORTH_SHARING) -> FromRows | None:
        """Return the builder if a rank's batches are mere copies of under `most` bytes."""
        builder, batching = self.builder, self.batching
        if not isinstance(builder, FromRows) or (self.device and self.device.copies):
            return None
        small = builder.row_bytes * batching.total < most * batching.size
        return builder if small and builder.only_copies else None

    def start(self, walk: Pass, epoch: Epoch) -> Workers | GatherThreads | None:
        """Start the threads that make the rest of a pass, if there are any."""
        builder, device, seed, number = self.builder, self.device, walk.seed, walk.epoch
        positions = range(walk.position, epoch.end, epoch.stride)

        def begin(position: int) -> Work:
            work = builder.begin(epoch, position, seed, number)
            return work._replace(finish=lambda: device.send(work.finish())) if device else work

        if not self.stats.workers:
            return None
        if copier := self.copier():
            return GatherThreads(copier, epoch, positions, self.prefetch, self.stats)
        return Workers(begin, iter(positions), self.prefetch, self.stats)

    def to_device(self, batch: Any, sent: bool = False) -> Any:
        """Return a batch as the consumer gets it. Workers have `sent` theirs already."""
        if self.device:
            batch = batch if sent else self.device.send(batch)
            self.device.receive(batch)
        return batch
