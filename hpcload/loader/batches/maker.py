"""From a position to a finished batch: build it, pad it, and send it to the device."""

from dataclasses import dataclass
from typing import Any

from hpcload.loader.assignment.epoch import Epoch
from hpcload.loader.batches.builder import Builder, Work
from hpcload.loader.batches.device import Device
from hpcload.loader.batches.padding import padded
from hpcload.loader.batches.tolerant import Short


@dataclass(frozen=True, slots=True)
class Maker:
    """Makes the batches of one planned pass. Any thread may call it, several at once."""

    builder: Builder
    device: Device | None
    pads: bool  # whether batches need padding that the builder does not do
    epoch: Epoch
    seed: int
    number: int  # of the epoch

    def make(self, position: int) -> Any:
        """Make a whole batch on this thread."""
        batch = self.builder.build(self.epoch, position, self.seed, self.number)
        if self.pads or self.device:
            return self.finish(batch, position)
        return batch

    def begin(self, position: int) -> Work:
        """Begin a batch that several threads may share."""
        work = self.builder.begin(self.epoch, position, self.seed, self.number)
        return work._replace(finish=lambda: self.finish(work.finish(), position))

    def filler(self, position: int) -> Any:
        """Return a batch of one real sample on the device, for a trainer's rank that has none."""
        batch = self.builder.filler(self.epoch, position, self.seed, self.number)
        if self.device:
            return self.device.send(batch)
        return batch

    def finish(self, batch: Any, position: int, rows: int | None = None) -> Any:
        """Pad a built batch, and send it to the device. It has `rows`, or else all of its share."""
        if type(batch) is Short:
            return batch._replace(batch=self.finish(batch.batch, position, int(batch.kept.sum())))
        if self.pads:
            if rows is None:
                rows = len(self.epoch.draws(position))
            if not rows:
                batch = self.builder.filler(self.epoch, position, self.seed, self.number)
            batch = padded(batch, rows, self.epoch.largest_share)
        if self.device:
            return self.device.send(batch)
        return batch
