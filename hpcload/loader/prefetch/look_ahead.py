"""Tell a store's rows what this rank's coming steps will take, so that slow storage is in time.

Steps are numbered on through the epochs, from the one at which the look-ahead began.
"""

import heapq
import threading
from collections.abc import Callable

import numpy as np

from hpcload.loader.assignment.epoch import Epoch
from hpcload.loader.batching import Batching
from hpcload.loader.planner import Planner
from hpcload.loader.position.passes import Pass
from hpcload.store.rows import BLIND_ROWS, Rows
from hpcload.store.schema import Indices

_CALLS = 8  # that fill `ahead_bytes`
_ROWS_A_CALL = 1 << 16  # at most
_ROWS_AHEAD = 1 << 18  # at most, unless a round of blocks is longer
_NEVER = 2**62
_NONE = np.empty(0, np.int64)


class _Leg:
    """This rank's steps in one epoch, from step `first`. Only the thread plans and removes rows."""

    def __init__(self, epoch: Epoch, position: int, first: int) -> None:
        self._epoch = epoch.detached()
        self.positions = range(position, epoch.end, epoch.stride)
        self.first = first
        self.stop = first + len(self.positions)
        self._planned = first
        # The rows that are planned and not yet expected, each with its step and its block.
        self.rows = self.steps = self._blocks = _NONE

    def _plan(self, stop: int, block_numbers: Callable[[Indices], Indices] | None) -> None:
        positions = self.positions[self._planned - self.first : stop - self.first]
        if not positions:
            return
        shares = [self._epoch.share(position) for position in positions]
        rows = np.concatenate(shares)
        steps = np.arange(self._planned, self._planned + len(shares)).repeat([*map(len, shares)])
        blocks = rows if block_numbers is None else block_numbers(rows)
        self.rows = np.concatenate([self.rows, rows])
        self.steps = np.concatenate([self.steps, steps])
        self._blocks = np.concatenate([self._blocks, blocks])
        self._planned += len(shares)

    def next_step(self, delivered: int) -> int:
        """Forget the steps before `delivered`, and return the first that may have rows left."""
        self.remove(np.arange(self.steps.searchsorted(delivered)))
        self._planned = max(self._planned, delivered)
        return int(self.steps[0]) if len(self.steps) else self._planned

    def choose(
        self, stop: int, reach: int, block_numbers: Callable[[Indices], Indices] | None
    ) -> Indices:
        """Pick the planned rows before step `stop`, and their blocks' in `reach` more steps."""
        self._plan(stop + reach, block_numbers)
        due, near = self.steps.searchsorted([stop, stop + reach])
        later = np.flatnonzero(np.isin(self._blocks[due:near], self._blocks[:due]))
        return np.concatenate([np.arange(due), due + later])

    def remove(self, chosen: Indices) -> None:
        """Forget some planned rows."""
        if len(chosen):
            self.rows = np.delete(self.rows, chosen)
            self.steps = np.delete(self.steps, chosen)
            self._blocks = np.delete(self._blocks, chosen)


class _Budget:
    """The bytes that are expected and not yet delivered, and what rows have cost so far."""

    def __init__(self) -> None:
        self._owed: list[tuple[int, int]] = []  # a heap of steps, with the bytes that each frees
        self._bytes = 0
        self._rows = 0

    def rows_in(self, nbytes: int) -> int | None:
        """Return about how many rows cost so much, or None if none has cost anything."""
        return nbytes * self._rows // self._bytes if self._bytes else None

    def spend(self, cost: int, steps: Indices) -> None:
        """Count a call, given its rows' steps in rising order."""
        self._bytes += cost
        self._rows += len(steps)
        if cost:
            for k in range(1, _CALLS + 1):
                last = int(steps[(len(steps) * k - 1) // _CALLS])
                heapq.heappush(self._owed, (last, -(-cost // _CALLS)))

    def ready_at(self, rows: int, delivered: int, most: int) -> int:
        """Return how many steps must be delivered before a call of `rows` keeps within `most`.

        It goes by the mean cost of a row. A call that begins new chunks may cost more, and pass it.
        """
        while self._owed and self._owed[0][0] < delivered:
            heapq.heappop(self._owed)
        cost = rows * self._bytes // max(self._rows, 1)
        owed = sum(nbytes for _, nbytes in self._owed)
        ready = delivered
        if owed + cost > most:
            room = max(cost, most // 4)  # for several calls, so that the thread is seldom needed
            for step, nbytes in sorted(self._owed):
                if owed + room <= most:
                    break
                owed -= nbytes
                ready = step + 1
        return ready


class LookAhead:
    """Has `rows` expect the steps of a planned pass, and of later passes that go on from it.

    The loop's thread calls it. It makes no MPI call, and changes no position. Its own thread ends
    whenever it is far enough ahead, so a loop that is broken off leaves none behind.
    """

    def __init__(
        self, rows: Rows, planner: Planner, batching: Batching, walk: Pass, epoch: Epoch
    ) -> None:
        self.is_closed = False
        self._rows = rows
        self._planner = planner
        self._order = walk.seed, walk.within, batching
        self._legs = {walk.epoch: _Leg(epoch, walk.position, 0)}  # replaced, never changed
        self._share = max(batching.total // batching.size, 1)  # rows a step
        block_round = planner.ordering.block_round()
        self._block_numbers = planner.ordering.block_numbers if block_round else None
        # A lane with fewer blocks than another takes up to twice as long over each.
        self._block_steps = -(-2 * block_round // batching.total)
        self._most_steps = max(_ROWS_AHEAD // self._share, self._block_steps, _CALLS)
        self._budget = _Budget()
        self._count = 1  # steps of the next call
        self._delivered = 0
        self._wake_at = 0
        self._thread: threading.Thread | None = None

    def _step(self, walk: Pass) -> int | None:
        leg = self._legs.get(walk.epoch)
        if leg is None or walk.position not in leg.positions:
            return None
        return leg.first + leg.positions.index(walk.position)

    def leads_to(self, walk: Pass, batching: Batching) -> bool:
        """Tell whether a planned pass stands at one of the steps to come."""
        step = self._step(walk)
        is_same = self._order == (walk.seed, walk.within, batching)
        return is_same and step is not None and step >= self._delivered

    def include_next_epoch(self, walk: Pass) -> None:
        """Look into the epoch after that of its pass too, if the order there is known."""
        if walk.epoch + 1 in self._legs:
            return
        epoch = self._planner.next_epoch(walk, self._order[2])
        if epoch is not None:
            leg = self._legs[walk.epoch]
            self._legs = {walk.epoch: leg, walk.epoch + 1: _Leg(epoch, 0, leg.stop)}

    def advance(self, walk: Pass) -> None:
        """Hear that a pass is asked for the batch at its position. It does not wait."""
        step = self._step(walk)
        if step is None:
            return
        self._delivered = step
        if step < self._wake_at or (self._thread is not None and self._thread.is_alive()):
            return
        if self._rows.ahead_bytes:
            self._thread = threading.Thread(target=self._run, name="hpcload-ahead", daemon=True)
            self._thread.start()

    def close(self, patience: float = 1) -> None:
        """Expect no more."""
        self.is_closed = True
        if self._thread is not None:
            self._thread.join(patience)

    def _run(self) -> None:
        self._wake_at = _NEVER  # which stays if a hint fails
        wake_at = None
        while wake_at is None and not self.is_closed:
            wake_at = self._expect_more()
        self._wake_at = wake_at or 0

    def _expect_more(self) -> int | None:
        """Make one call. If it is too early for that, return the step at which to try again."""
        delivered = self._delivered
        most = self._rows.ahead_bytes
        if not most:
            return delivered + 1
        legs = list(self._legs.values())
        leg = next((leg for leg in legs if leg.next_step(delivered) < leg.stop), None)
        if leg is None:
            return legs[-1].first if delivered < legs[-1].first else legs[-1].stop
        first = leg.next_step(delivered)
        if first > delivered + self._most_steps:
            return first - self._most_steps * 3 // 4
        # Nothing is known of the rows' size at first, and the first batch should not wait.
        held = min(self._budget.rows_in(most // 2) or 0, _ROWS_AHEAD)
        reach = min(held // self._share, self._block_steps)
        chosen = leg.choose(first + self._count, reach, self._block_numbers)
        if not len(chosen):
            return None
        ready_at = self._budget.ready_at(len(chosen), delivered, most)
        if ready_at > delivered:
            return ready_at
        cost = self._rows.expect(np.unique(leg.rows[chosen]))
        self._budget.spend(cost, leg.steps[chosen])
        leg.remove(chosen)
        fitting = self._budget.rows_in(most // _CALLS)
        rows = min(BLIND_ROWS if fitting is None else fitting, _ROWS_A_CALL if cost else BLIND_ROWS)
        self._count = max(min(2 * self._count, rows // self._share), 1)
        return None
