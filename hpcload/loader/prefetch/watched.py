"""Threads that run the user's code, for as long as that draws no random numbers.

A generator does not tell which thread has drawn. So the threads work ahead only beside a loop that
leaves the generators alone, and otherwise while the loop waits. Then any draw is theirs, and can
be taken back. The batch is made again on the loop's thread, with a seed for each sample.
"""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from hpcload.errors import DataError
from hpcload.loader.prefetch.workers import Workers
from hpcload.store.datasets.seeding import Generators, Marks, changed


@dataclass
class Habits:
    """What a loader has learnt of the loop that it feeds."""

    draws_from: set[str] = field(default_factory=set)
    is_known: bool = False  # whether its body has run once


@dataclass
class Makers:
    """The ways to a pass's batches."""

    start: Callable[[range], Workers]  # idle threads, for these positions
    inline: Callable[[int], Any]  # which tells `Generators` of any draw
    give_up_threads: Callable[[], None]  # raises if the user has asked for them


class WatchedWorkers:
    """The threads of one pass. If the user has `asked` for them, they work ahead in any case."""

    def __init__(
        self, makers: Makers, positions: range, generators: Generators, habits: Habits, asked: bool
    ) -> None:
        self._makers = makers
        self._positions = positions  # still to deliver
        self._generators = generators
        self._habits = habits
        self._asked = asked
        self._workers = makers.start(positions)
        self._marks: Marks | None = None  # at the last delivery

    def next(self, timeout: float) -> Any:
        """Return the oldest batch. After an error or a time-out it is still the oldest."""
        if not self._generators.drawn:
            self._review_the_loop(timeout)
        batch = None
        if not self._generators.drawn:
            batch = self._from_threads(timeout)
        if self._generators.drawn:
            self._workers.close(timeout)
            self._makers.give_up_threads()
            batch = self._makers.inline(self._positions[0])
        self._positions = self._positions[1:]
        return batch

    def _news(self, before: Marks) -> set[str]:
        """Look at the generators, and name those whose change may be the threads' doing."""
        self._marks = self._generators.look()
        names = changed(before, self._marks)
        return names - self._habits.draws_from if self._workers.is_ahead else names

    def _review_the_loop(self, timeout: float) -> None:
        before = self._marks
        if before is None:
            self._marks = self._generators.look()
            return
        names = self._news(before)
        if names and self._workers.positions():
            self._try_inline(self._workers.positions(), timeout)
            if self._generators.drawn:
                self._generators.restore({k: before[k] for k in self._generators.drawn & names})
                return
            self._workers = self._makers.start(self._positions)
        self._habits.draws_from |= names
        self._habits.is_known = True

    def _from_threads(self, timeout: float) -> Any:
        before = self._marks
        assert before is not None
        try:
            batch = self._workers.next(timeout)
        except DataError:  # which may come from a race
            if self._has_drawn(before, self._positions, timeout):
                return None
            raise
        if self._has_drawn(before, self._positions[1:], timeout):
            return None
        if self._asked or (self._habits.is_known and not self._habits.draws_from):
            self._workers.run_ahead()
        return batch

    def _has_drawn(self, before: Marks, rest: range, timeout: float) -> bool:
        """Tell whether the threads have drawn while the loop waited, and take that back."""
        if not (self._news(before) or self._generators.has_grown()):
            return False
        self._try_inline([self._positions[0], *self._workers.positions()], timeout)
        if self._generators.drawn:
            self._generators.restore(before)
            return True
        self._workers = self._makers.start(rest)
        return False

    def _try_inline(self, positions: list[int], timeout: float) -> None:
        """Stop the threads, and learn whether the batches that they may have begun draw."""
        self._workers.close(timeout)
        for position in positions:
            if not self._generators.drawn:
                with contextlib.suppress(DataError):  # it is raised in its turn
                    self._makers.inline(position)
        self._marks = self._generators.look()

    def settle(self) -> list[int]:
        """Return the lengths of the queues, which are gone once the threads are given up."""
        return [] if self._generators.drawn else self._workers.settle()

    def close(self) -> None:
        """Stop the threads."""
        self._workers.close()
