"""Tell a store which rows this rank's coming steps will take, so that it can prefetch them.

This hides the latency of object storage and of cold disks, and decodes chunks before they are due.
Steps are numbered on through the epochs, from the one at which the look-ahead began.
"""

import heapq
import threading
from collections.abc import Callable

import numpy as np

from hpcload.loader.assignment.epoch import Epoch
from hpcload.loader.batching import Batching, divide_up
from hpcload.loader.planner import Planner
from hpcload.loader.position.passes import Pass
from hpcload.store.rows import BLIND_ROWS, Rows
from hpcload.store.schema import Indices, distinct

_CALLS = 8  # of `Rows.expect`, that together fill `Rows.ahead_bytes`
_MOST_ROWS_A_CALL = 1 << 16
_MOST_ROWS_AHEAD = 1 << 18  # unless a round of blocks is longer
_NEVER = 2**62
_NO_ROWS = np.empty(0, np.int64)


class _EpochRows:
    """This rank's rows in one epoch, from `position` on, which is step number `first`.

    Rows are listed as the look-ahead comes to their steps, and removed once the store expects them.
    Only the look-ahead's thread does either.
    """

    def __init__(
        self, epoch: Epoch, position: int, first: int, block_numbers: Callable[[Indices], Indices]
    ) -> None:
        self.positions = range(position, epoch.end, epoch.stride)
        self.first = first
        self.stop = first + len(self.positions)
        self.rows = _NO_ROWS
        self.steps = _NO_ROWS  # of each row, in rising order
        self._blocks = _NO_ROWS  # of each row
        self._epoch = epoch.detached()
        self._block_numbers = block_numbers
        self._listed = first  # the first step whose rows have not been listed

    def _list_up_to(self, stop: int) -> None:
        positions = self.positions[self._listed - self.first : stop - self.first]
        if not positions:
            return
        shares = [self._epoch.share(position) for position in positions]
        rows = np.concatenate(shares)
        steps = self._listed + np.arange(len(shares)).repeat([len(share) for share in shares])
        self.rows = np.concatenate([self.rows, rows])
        self.steps = np.concatenate([self.steps, steps])
        self._blocks = np.concatenate([self._blocks, self._block_numbers(rows)])
        self._listed += len(shares)

    def next_step(self, delivered: int) -> int:
        """Forget the steps before `delivered`, and return the first that may have rows left."""
        self.remove(np.arange(self.steps.searchsorted(delivered)))
        self._listed = max(self._listed, delivered)
        if len(self.steps):
            return int(self.steps[0])
        return self._listed

    def choose(self, stop: int, reach: int) -> Indices:
        """Return the places in `rows` of those before step `stop`.

        The rows that the same blocks give in `reach` further steps come too, so that a block is
        fetched in one request.
        """
        self._list_up_to(stop + reach)
        due, near = self.steps.searchsorted([stop, stop + reach])
        in_same_blocks = np.isin(self._blocks[due:near], self._blocks[:due])
        return np.concatenate([np.arange(due), due + np.flatnonzero(in_same_blocks)])

    def remove(self, places: Indices) -> None:
        """Forget the listed rows at some places."""
        if len(places):
            self.rows = np.delete(self.rows, places)
            self.steps = np.delete(self.steps, places)
            self._blocks = np.delete(self._blocks, places)


class _Budget:
    """Tracks the bytes that are expected and not yet delivered, and the mean bytes of a row."""

    def __init__(self) -> None:
        self._outstanding: list[tuple[int, int]] = []  # a heap of (step, the bytes that it frees)
        self._total_bytes = 0
        self._total_rows = 0

    def rows_in(self, nbytes: int) -> int | None:
        """Return about how many rows take so many bytes, or None if none has taken any."""
        if not self._total_bytes:
            return None
        return nbytes * self._total_rows // self._total_bytes

    def spend(self, nbytes: int, steps: Indices) -> None:
        """Count a call that has cost `nbytes`, given its rows' steps in rising order."""
        self._total_bytes += nbytes
        self._total_rows += len(steps)
        if not nbytes:
            return
        for k in range(1, _CALLS + 1):  # the bytes are freed bit by bit, as the rows are delivered
            last_step = int(steps[(len(steps) * k - 1) // _CALLS])
            heapq.heappush(self._outstanding, (last_step, divide_up(nbytes, _CALLS)))

    def ready_at(self, rows: int, delivered: int, limit: int) -> int:
        """Return how many steps must be delivered before a call for `rows` keeps within `limit`.

        It goes by the mean bytes of a row. A call that begins new chunks may pass the limit.
        """
        while self._outstanding and self._outstanding[0][0] < delivered:
            heapq.heappop(self._outstanding)
        cost = rows * self._total_bytes // max(self._total_rows, 1)
        outstanding = sum(nbytes for _, nbytes in self._outstanding)
        if outstanding + cost <= limit:
            return delivered
        room = max(cost, limit // 4)  # for several calls, so that the thread is seldom started
        ready = delivered
        for step, nbytes in sorted(self._outstanding):
            if outstanding + room <= limit:
                break
            outstanding -= nbytes
            ready = step + 1
        return ready


class LookAhead:
    """Calls `rows.expect` for the steps of a planned pass, and of later passes that continue it.

    The loop's thread calls its methods. It makes no MPI call, and changes no position. Its own
    thread ends whenever it is far enough ahead, so a loop that is broken off leaves none behind.
    """

    def __init__(
        self, rows: Rows, planner: Planner, batching: Batching, walk: Pass, epoch: Epoch
    ) -> None:
        self.is_closed = False
        self._rows = rows
        self._planner = planner
        self._batching = batching
        self._order_key = (walk.seed, walk.within, batching)
        # By epoch number. The thread reads it, so it is replaced and never changed.
        self._epochs = {walk.epoch: self._epoch_rows(epoch, walk.position, 0)}
        self._rows_a_step = max(batching.total // batching.size, 1)
        # A lane with fewer blocks than another takes up to twice as long over each.
        self._steps_a_block = divide_up(2 * planner.ordering.block_round(), batching.total)
        self._most_steps = max(_MOST_ROWS_AHEAD // self._rows_a_step, self._steps_a_block, _CALLS)
        self._budget = _Budget()
        self._steps_a_call = 1  # it grows, so that the first batch waits for no others
        self._delivered = 0  # the step that the loop is at
        self._wake_at = 0  # the step at which the thread is needed again
        self._thread: threading.Thread | None = None

    def _epoch_rows(self, epoch: Epoch, position: int, first: int) -> _EpochRows:
        return _EpochRows(epoch, position, first, self._planner.ordering.block_numbers)

    def _step_of(self, walk: Pass) -> int | None:
        known = self._epochs.get(walk.epoch)
        if known is None or walk.position not in known.positions:
            return None
        return known.first + known.positions.index(walk.position)

    def leads_to(self, walk: Pass, batching: Batching) -> bool:
        """Tell whether a planned pass stands at one of the steps to come."""
        step = self._step_of(walk)
        is_same_order = self._order_key == (walk.seed, walk.within, batching)
        return is_same_order and step is not None and step >= self._delivered

    def include_next_epoch(self, walk: Pass) -> None:
        """Look into the epoch after that of its pass too, if the order there is known."""
        if walk.epoch + 1 in self._epochs:
            return
        following = self._planner.next_epoch(walk, self._batching)
        if following is not None:
            present = self._epochs[walk.epoch]
            self._epochs = {
                walk.epoch: present,
                walk.epoch + 1: self._epoch_rows(following, 0, present.stop),
            }

    def advance(self, walk: Pass) -> None:
        """Call this as a pass is asked for the batch at its position. It does not wait."""
        step = self._step_of(walk)
        if step is None:
            return
        self._delivered = step
        if step < self._wake_at or (self._thread is not None and self._thread.is_alive()):
            return
        if self._rows.ahead_bytes:
            self._thread = threading.Thread(target=self._run, name="hpcload-ahead", daemon=True)
            self._thread.start()

    def close(self, patience: float = 1) -> None:
        """Stop looking ahead, and wait `patience` seconds at most for the thread."""
        self.is_closed = True
        if self._thread is not None:
            self._thread.join(patience)

    def _run(self) -> None:
        self._wake_at = _NEVER  # so that a failure is not repeated at every step
        wake_at = None
        while wake_at is None and not self.is_closed:
            wake_at = self._expect_more()
        self._wake_at = wake_at or 0

    def _expect_more(self) -> int | None:
        """Make one call. If it is too early for that, return the step at which to try again."""
        delivered = self._delivered
        limit = self._rows.ahead_bytes
        if not limit:
            return delivered + 1
        epochs = list(self._epochs.values())
        unfinished = (each for each in epochs if each.next_step(delivered) < each.stop)
        epoch = next(unfinished, None)
        if epoch is None:
            last = epochs[-1]
            if delivered < last.first:  # by then a further epoch will have been included
                return last.first
            return last.stop
        first = epoch.next_step(delivered)
        if first > delivered + self._most_steps:
            return first - self._most_steps * 3 // 4
        chosen = epoch.choose(first + self._steps_a_call, self._reach(limit))
        if not len(chosen):
            return None
        ready_at = self._budget.ready_at(len(chosen), delivered, limit)
        if ready_at > delivered:
            return ready_at
        nbytes = self._rows.expect(distinct(epoch.rows[chosen]))
        self._budget.spend(nbytes, epoch.steps[chosen])
        epoch.remove(chosen)
        self._grow_calls(limit, nbytes)
        return None

    def _reach(self, limit: int) -> int:
        """Return over how many further steps a block's rows are gathered into one call."""
        rows = self._budget.rows_in(limit // 2) or 0  # nothing is known before the first call
        return min(min(rows, _MOST_ROWS_AHEAD) // self._rows_a_step, self._steps_a_block)

    def _grow_calls(self, limit: int, last_bytes: int) -> None:
        """Double the steps of a call, up to its part of the `limit`."""
        rows = self._budget.rows_in(limit // _CALLS)
        if rows is None:
            rows = BLIND_ROWS
        # After a call that cost nothing, the next rows may be of any size.
        rows = min(rows, _MOST_ROWS_A_CALL if last_bytes else BLIND_ROWS)
        self._steps_a_call = max(min(2 * self._steps_a_call, rows // self._rows_a_step), 1)
