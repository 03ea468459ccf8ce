"""What a loader's passes share: the way from a position in an epoch to a batch."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from hpcload.errors import ArgumentError
from hpcload.kernels.timer import Timer
from hpcload.loader.batches.builder import Builder, Work
from hpcload.loader.batches.collated import Collated, Pieces
from hpcload.loader.batches.device import Device
from hpcload.loader.batches.empty import emptied
from hpcload.loader.batches.from_rows import WORTH_SHARING, FromRows
from hpcload.loader.batches.padding import padded
from hpcload.loader.batches.tolerant import Short
from hpcload.loader.ledger import Ledger
from hpcload.loader.order.epoch import Batching, Epoch
from hpcload.loader.order.planner import Planner
from hpcload.loader.position.delivery import Delivery
from hpcload.loader.position.passes import Pass
from hpcload.loader.position.position import Position
from hpcload.loader.prefetch.gather_threads import GatherThreads
from hpcload.loader.prefetch.look_ahead import LookAhead
from hpcload.loader.prefetch.watched import Habits, Makers, WatchedWorkers
from hpcload.loader.prefetch.workers import Workers
from hpcload.loader.stats import LoaderStats
from hpcload.store.rows import Rows

Threads = Workers | WatchedWorkers | GatherThreads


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
    check_reads: Callable[[], None]  # raises if a file has changed under the rows delivered
    rows: Rows | None  # the data, if it is a store
    ledger: Ledger | None = None  # if the builder may leave samples out
    last_with_rows: Delivery | None = None  # kept only with a ledger
    stacks: bool = True  # whether the loader collates, and not the user's function
    habits: Habits = field(default_factory=Habits)
    pieces: Pieces | None = None  # of the batch just delivered, if they were collated
    stats: LoaderStats = field(default_factory=LoaderStats)
    latest: tuple[Epoch, int, int] | None = None
    running: list[Threads] = field(default_factory=list)  # for unfinished passes
    closes: int = 0  # how often those passes have been told to stop
    ahead: LookAhead | None = None  # the latest, which the next pass may take over
    epochs: int | None = None  # that the latest loop over `epochs` goes up to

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

    def look_ahead(self, walk: Pass, epoch: Epoch) -> LookAhead | None:
        """Return what has the rows expect a planned pass's steps, if that is of use now."""
        if self.rows is None or not self.rows.ahead_bytes:
            return None
        if self.ahead is None or not self.ahead.leads_to(walk, self.batching):
            self.stop_looking()
            self.ahead = LookAhead(self.rows, self.planner, self.batching, walk, epoch)
        if walk.epoch + 1 != self.epochs:
            self.ahead.go_beyond(walk)
        return self.ahead

    def stop_looking(self) -> None:
        """End the look-ahead, as when the order may have changed."""
        if self.ahead is not None:
            self.ahead.close()
        self.ahead = None

    def stop(self, threads: Threads) -> None:
        """End the threads of one pass."""
        if threads in self.running:
            self.running.remove(threads)
            threads.close()

    def close(self) -> None:
        """End all threads and processes. Unfinished passes cannot go on."""
        self.closes += 1
        self.stop_looking()
        self.builder.close()
        for threads in list(self.running):
            self.stop(threads)

    def start(self, walk: Pass, epoch: Epoch) -> Threads | None:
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

        def start_workers(left: range) -> Workers:
            return Workers(begin, iter(left), self.prefetch, self.stats)

        def inline(position: int) -> Any:
            return self.build(epoch, position, seed, number)

        self.builder.prepare()
        if not self.stats.workers:
            return None
        threads: Threads
        generators = self.builder.generators
        if copier := self.copier():
            threads = GatherThreads(copier, epoch, positions, self.prefetch, self.stats)
        elif generators is not None:
            makers = Makers(start_workers, inline, self._give_up_threads)
            threads = WatchedWorkers(makers, positions, generators, self.habits, self.threads_asked)
        else:
            threads = start_workers(positions)
            threads.run_ahead()
        self.running.append(threads)
        return threads

    def _give_up_threads(self) -> None:
        assert self.builder.generators is not None
        if self.threads_asked:
            raise ArgumentError(
                f"Making a batch draws from {min(self.builder.generators.drawn)}, on which threads "
                "would race, and workers=, pin= and timeout= ask for threads. Leave those out, or "
                "pass processes=n in place of workers= and pin=, or draw from a transform's rng."
            )
        self.stats.workers = []

    def build(self, epoch: Epoch, position: int, seed: int, number: int) -> Any:
        """Make and complete a batch on this thread."""
        batch = self.builder.build(epoch, position, seed, number)
        return self.complete(batch, epoch, position, seed, number)

    def complete(self, batch: Any, epoch: Epoch, position: int, seed: int, number: int) -> Any:
        """Pad a batch, and send it to the device."""
        if type(batch) is Short:
            count = int(batch.kept.sum())
            done = self._complete(batch.batch, count, epoch, position, seed, number)
            return batch._replace(batch=done)
        count = len(epoch.draws(position)) if self.pad else 0
        return self._complete(batch, count, epoch, position, seed, number)

    def _complete(
        self, batch: Any, count: int, epoch: Epoch, position: int, seed: int, number: int
    ) -> Any:
        if self.pad and not self.builder.pads:
            if not count:
                batch = self.builder.filler(epoch, position, seed, number)
            batch = padded(batch, count, epoch.largest_share)
        return self.device.send(batch) if self.device else batch

    def filler(self, epoch: Epoch, position: int, seed: int, number: int) -> Any:
        """Return a batch of one real sample on the device, for a trainer's rank that has none."""
        batch = self.builder.filler(epoch, position, seed, number)
        return self.device.send(batch) if self.device else batch

    def unwrap(self, made: Collated) -> tuple[Any, Pieces | None]:
        """Return what the user's collate function has made, as the loop gets it."""
        if self.device:
            made = self.device.place_objects(made)
        if not made.rows:
            return emptied(made.batch), None
        return made.batch, Pieces(made) if made.pieces else None
