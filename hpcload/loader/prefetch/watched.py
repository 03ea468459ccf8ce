"""Prefetch on threads that run the user's code, for as long as that draws no random numbers.

Threads that draw from a shared generator would race, and the batches would not be reproducible. A
generator does not tell which thread has drawn from it. So the threads run ahead only if the
training loop itself draws nothing, and otherwise they work while the loop waits. Then any draw is
theirs, and can be undone. From that batch on, all are made inline, with a seed for each sample.
"""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from hpcload.errors import DataError
from hpcload.loader.batches.maker import Maker
from hpcload.loader.prefetch.prefetcher import Prefetcher
from hpcload.loader.prefetch.threads import WorkerThreads
from hpcload.store.datasets.seeding import Marks, changed


@dataclass
class LoopDraws:
    """Which generators the training loop itself draws from. It lasts from pass to pass."""

    names: set[str] = field(default_factory=set)
    is_known: bool = False  # whether the loop's body has run once


@dataclass
class ThreadPolicy:
    """How a loader starts and gives up its threads."""

    start: Callable[[range], WorkerThreads]  # idle ones, for these positions
    give_up: Callable[[], None]  # for good. It raises if the user has asked for threads
    always_ahead: bool  # whether the user has asked for them
    timeout: float


class WatchedThreads(Prefetcher):
    """Compares the generators' states before and after each wait for the threads.

    A batch that is made inline records in `Generators.drawn` which generators it has drawn from.
    """

    def __init__(
        self, maker: Maker, positions: range, policy: ThreadPolicy, loop_draws: LoopDraws
    ) -> None:
        assert maker.builder.generators is not None
        self._generators = maker.builder.generators
        self._maker = maker
        self._positions = positions  # those not yet handed over
        self._policy = policy
        self._loop_draws = loop_draws
        self._threads = policy.start(positions)
        self._marks: Marks | None = None  # the generators' states when they were last compared

    def take(self, position: int) -> Any:
        if not self._generators.drawn:
            self._check_since_last_batch()
        batch = None
        if not self._generators.drawn:
            batch = self._take_from_threads(position)
        if self._generators.drawn:
            self._threads.close(self._policy.timeout)
            self._policy.give_up()
            batch = self._maker.make(position)
        self._positions = self._positions[1:]
        return batch

    def _suspects(self, before: Marks) -> set[str]:
        """Name the generators that have changed since `before`, maybe by the threads' doing."""
        self._marks = self._generators.look()
        names = changed(before, self._marks)
        if self._threads.is_ahead:
            return names - self._loop_draws.names
        return names

    def _check_since_last_batch(self) -> None:
        """Find out who has drawn while the loop's body ran: the loop, or threads running ahead."""
        before = self._marks
        if before is None:
            self._marks = self._generators.look()
            return
        suspects = self._suspects(before)
        if suspects and self._threads.admitted_positions():
            self._remake_inline(self._threads.admitted_positions())
            if self._generators.drawn:
                self._generators.restore({k: before[k] for k in self._generators.drawn & suspects})
                return
            self._threads = self._policy.start(self._positions)
        self._loop_draws.names |= suspects
        self._loop_draws.is_known = True

    def _take_from_threads(self, position: int) -> Any:
        """Return the batch, or None if the threads have drawn."""
        before = self._marks
        assert before is not None
        try:
            batch = self._threads.take(position)
        except DataError:  # which may come from a race
            if self._undo_any_draws(before, self._positions):
                return None
            raise
        if self._undo_any_draws(before, self._positions[1:]):
            return None
        loop_draws_nothing = self._loop_draws.is_known and not self._loop_draws.names
        if self._policy.always_ahead or loop_draws_nothing:
            self._threads.run_ahead()
        return batch

    def _undo_any_draws(self, before: Marks, rest: range) -> bool:
        """Tell whether the threads drew while the loop waited. If not, they go on with `rest`."""
        if not self._suspects(before) and not self._generators.has_grown():
            return False
        self._remake_inline([self._positions[0], *self._threads.admitted_positions()])
        if self._generators.drawn:
            self._generators.restore(before)
            return True
        self._threads = self._policy.start(rest)
        return False

    def _remake_inline(self, positions: list[int]) -> None:
        """Stop the threads, and make their batches again to learn whether those draw."""
        self._threads.close(self._policy.timeout)
        for position in positions:
            if not self._generators.drawn:
                with contextlib.suppress(DataError):  # it is raised when that batch is due
                    self._maker.make(position)
        self._marks = self._generators.look()

    def update_stats(self) -> list[int]:
        if self._generators.drawn:
            return []
        return self._threads.update_stats()

    def close(self) -> None:
        self._threads.close()
