"""What all passes over one loader share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from hpcload.kernels.timer import Timer
from hpcload.loader.assignment.epoch import Epoch
from hpcload.loader.batches.builder import Builder
from hpcload.loader.batches.collated import Collated, Pieces
from hpcload.loader.batches.device import Device
from hpcload.loader.batches.empty import emptied
from hpcload.loader.batches.maker import Maker
from hpcload.loader.batching import Batching
from hpcload.loader.ledger import Ledger
from hpcload.loader.planner import Planner
from hpcload.loader.position.delivery import Delivery
from hpcload.loader.position.passes import Pass
from hpcload.loader.position.position import Position
from hpcload.loader.prefetch.executor import Executor
from hpcload.loader.prefetch.look_ahead import LookAhead
from hpcload.store.rows import Rows


@dataclass
class Pipeline:
    """The stages between a loader's position and its batches. For the thread that uses the loader.

    The `planner` gives a pass its steps, the `builder` makes a step's batch, and the `executor`
    decides on which thread.
    """

    position: Position
    planner: Planner
    batching: Batching
    builder: Builder
    executor: Executor
    device: Device | None
    pad: bool
    stacks: bool  # whether the loader collates, and not the user's function
    rows: Rows | None  # the data, if it is a store
    ledger: Ledger | None  # if the builder may leave bad samples out
    timer: Timer
    check_reads: Callable[[], None]  # raises if a file has changed since rows were read from it

    # Of the batch just delivered: its epoch, its position there, and the epoch's number.
    latest: tuple[Epoch, int, int] | None = None
    pieces: Pieces | None = None  # its micro-batches, if the user's function collated them
    last_with_rows: Delivery | None = None  # the last batch with a good sample, given a ledger
    closes: int = 0  # how often `close` was called, by which a pass learns that it cannot go on
    stop_epoch: int | None = None  # the `n` of the latest `loader.epochs(n)`
    _look_ahead: LookAhead | None = None  # the latest, which the next pass may take over

    def plan(self, walk: Pass) -> Epoch:
        """Return the steps that a pass has left, and tell it where they end."""
        epoch = self.planner.epoch(walk, self.batching)
        walk.end = epoch.end
        walk.stride = epoch.stride
        walk.planned = True
        return epoch

    def maker(self, walk: Pass, epoch: Epoch) -> Maker:
        """Return the maker of a planned pass's batches."""
        pads = self.pad and not self.builder.pads
        return Maker(self.builder, self.device, pads, epoch, walk.seed, walk.epoch)

    def look_ahead(self, walk: Pass, epoch: Epoch) -> LookAhead | None:
        """Return a look-ahead for a planned pass, or None if the store has no use for one now."""
        if self.rows is None or not self.rows.ahead_bytes:
            return None
        if self._look_ahead is None or not self._look_ahead.leads_to(walk, self.batching):
            self.stop_looking()
            self._look_ahead = LookAhead(self.rows, self.planner, self.batching, walk, epoch)
        if walk.epoch + 1 != self.stop_epoch:
            self._look_ahead.include_next_epoch(walk)
        return self._look_ahead

    def stop_looking(self) -> None:
        """End the look-ahead, as when the order may have changed."""
        if self._look_ahead is not None:
            self._look_ahead.close()
        self._look_ahead = None

    def close(self) -> None:
        """End all threads and processes. Unfinished passes cannot go on."""
        self.closes += 1
        self.stop_looking()
        self.builder.close()
        self.executor.stop_all()

    def unwrap(self, made: Collated) -> tuple[Any, Pieces | None]:
        """Return the batch that the user's collate function has made, and its micro-batches."""
        if self.device:
            made = self.device.place_objects(made)
        if not made.rows:
            return emptied(made.batch), None
        if not made.pieces:
            return made.batch, None
        return made.batch, Pieces(made)
