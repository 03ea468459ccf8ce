"""A shuffle for chunked data, in which a random row would cost a whole chunk.

The rows are cut into blocks, and the blocks are shared out at random among some lanes. Each lane
goes through its blocks one at a time, each in a random order, and the lanes take turns. So a batch
draws evenly on all lanes, only a block a lane is in use, and no rank count comes into it.

Stored loader states depend on every constant and step of `BlockOrder`.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import psutil

from hpcload.comm.topology import Topology
from hpcload.errors import ArgumentError, CapacityError, integer, size_text
from hpcload.kernels.keyed_random import keys
from hpcload.kernels.permutation import Permutation
from hpcload.loader.order.epoch import Batching, Epoch
from hpcload.store.rows import Rows
from hpcload.store.schema import LANES, PIECE_ROWS, Indices, cuts

_RUN = 8  # neighbours that stay together, so that a chunk that two of them share is read once
_PURPOSE = 2**32 + 2  # that no transform's random numbers have
_RAGGED_BYTES = 2048  # a guess at a row, since its true size would tie the order to the placement
_LEAST_BLOCK_BYTES = 1 << 16  # where the data has no chunks
_MOST_BYTES, _LEAST_LANES = 1 << 31, 8  # in use at a time, over all lanes
_INDEX_BYTES = 20  # that sorting a row takes
_AT_ONCE = 16384  # positions


class Blocks(NamedTuple):
    """The counts that a loader's state records."""

    rows: int  # of a block
    lanes: int

    @classmethod
    def of(cls, data: Rows | None, n: int) -> "Blocks":
        """Choose the counts from the files' chunks and the size of a row."""
        infos = data.schema.values() if data is not None else ()
        width = sum(_RAGGED_BYTES if info.ragged else info.width for info in infos) or _RAGGED_BYTES
        rows = max(_LEAST_BLOCK_BYTES // width, 1)
        if data is not None and data.block_rows > 1 and n:
            places = data.places(_probes(n))  # a subset has only some rows of each chunk
            density = n / (int(places.max() - places.min()) + 1)
            rows = max(round(data.block_rows * min(density, 1)), 1)
        lanes = min(
            max(_MOST_BYTES // (rows * width), _LEAST_LANES), LANES if data is None else data.lanes
        )
        return cls(rows, max(min(lanes, -(-n // rows)), 1))

    @classmethod
    def restore(cls, stored: Any, n: int) -> "Blocks":
        """Return the counts of a state."""
        if not isinstance(stored, list | tuple) or len(stored) != 2:
            raise ArgumentError(f"The state's blocks must be two counts, not {stored!r}.")
        rows = integer("The state's rows of a block", stored[0], 1)
        return cls(rows, integer("The state's lanes", stored[1], 1, max(-(-n // rows), 1)))


def _probes(n: int) -> Indices:
    return np.linspace(0, n - 1, min(n, 1024)).astype(np.int64).clip(0, n - 1)


class Scattered(NamedTuple):
    """Rows that do not lie in their own order. Each function is of an array of them."""

    rows_at: Callable[[Indices], Indices]  # given their positions in the order of the files
    positions: Callable[[Indices], Indices]


def stored_order(data: Rows | None) -> Scattered | None:
    """Return the order of the files, if a view such as `split` or a grid's tiles differ from it."""
    if data is None or data.block_rows == 1:
        return None
    if data.tiling is not None:
        return Scattered(data.tiling.rows_at, data.tiling.places)
    if (np.diff(data.places(_probes(len(data)))) >= 0).all():
        return None
    if len(data) * _INDEX_BYTES > psutil.virtual_memory().available:
        raise CapacityError(
            f'shuffle="blocks" must sort the {len(data):,} rows of this view by where they lie, '
            f"which needs {size_text(len(data) * _INDEX_BYTES)}. Take patches of each split's own "
            "arrays, give them a larger stride, or use shuffle=True."
        )
    places = np.empty(len(data), np.int64)
    for start, stop in cuts(0, len(data), PIECE_ROWS):
        places[start:stop] = data.places(np.arange(start, stop))
    order = places.argsort(kind="stable")
    inverse = functools.cache(order.argsort)
    return Scattered(order.__getitem__, lambda rows: inverse()[rows])


def warn_of_cost(data: Rows | None, blocks: Blocks | None, nodes: int) -> None:
    """Say if a shuffle will read chunks many times: a full one, if there are no `blocks`."""
    if data is None or data.cached_blocks is None or data.block_rows == 1:
        return
    if blocks is None:
        text = (
            f"A full shuffle of chunked data on disk reads a chunk of up to {data.block_rows:,} "
            'rows for each sample that is not in the cache. shuffle="blocks" reads each once, '
            "but takes no weights= or sampler=."
        )
    elif data.cached_blocks * nodes < blocks.lanes < -(-len(data) // blocks.rows):
        text = (
            f'shuffle="blocks" has {blocks.lanes} chunks in use at a time, but a node\'s cache '
            f"holds about {data.cached_blocks}, so they will be read many times. Raise the "
            "store's cache_bytes."
        )
    else:
        return
    warnings.warn(text, RuntimeWarning, stacklevel=4)


class BlockOrder:
    """An epoch's samples by position. `scattered` is what `stored_order` gives.

    In a round, each lane gives one row for each block that it has, so all lanes end together.
    """

    def __init__(
        self, n: int, blocks: Blocks, seed: int, epoch: int, scattered: Scattered | None = None
    ) -> None:
        self._n, (self._rows, self.lanes), self._scattered = n, blocks, scattered
        self._full, self._rest = divmod(n, self._rows)
        self._count = max(self._full + bool(self._rest), 1)
        runs, first, second, short, shift, self._key = keys(
            seed, epoch, _PURPOSE, np.arange(6)
        ).tolist()
        self._runs = Permutation(self._full // _RUN, runs)
        self._within = Permutation(self._rows, first), Permutation(self._rows, second)
        self._short = Permutation(self._rest, short)
        self._shift = shift % max(self._full, 1)
        self._sizes = (self._count - 1 - np.arange(self.lanes)) // self.lanes + 1  # in blocks
        # The short block falls to the lane that has a round's last turn, and loses that turn.
        self._last = (self._count - 1) % self.lanes if self._rest else -1
        self._short_at = short % int(self._sizes[self._last])
        full = self._sizes - (np.arange(self.lanes) == self._last)
        self._firsts = np.cumsum(full) - full

    def __len__(self) -> int:
        return self._n

    def _turns(self, positions: Indices) -> tuple[Indices, Indices]:
        """Return the round of each position, and its turn in that round."""
        whole = (self._rest or self._rows) * self._count  # the positions of rounds with all turns
        late = np.divmod(positions - whole, max(self._count - 1, 1))
        early = np.divmod(positions, self._count)
        rounds = np.where(positions < whole, early[0], whole // self._count + late[0])
        return rounds, np.where(positions < whole, early[1], late[1])

    def taken(self, positions: Indices, lanes: Indices) -> Indices:
        """Return how many rows the lanes have given before the positions."""
        rounds, turns = self._turns(positions)
        lost = (lanes == self._last) * np.maximum(rounds - self._rest, 0)
        whole: Indices = rounds * self._sizes[lanes] - lost
        within: Indices = (turns - lanes - 1) // self.lanes + 1
        return whole + within

    def position(self, lanes: Indices, taken: Indices) -> Indices:
        """Return where each lane gives its next row, having given `taken`."""
        sizes, early = self._sizes[lanes], self._rest or self._rows  # rounds with all turns
        late = np.maximum(taken - early * sizes, 0)
        rounds, turn = np.divmod(taken - late, sizes)
        more, later = np.divmod(late, np.maximum(sizes - (lanes == self._last), 1))
        start: Indices = rounds * self._count + more * (self._count - 1)
        within: Indices = (turn + later) * self.lanes + lanes
        return start + within

    def __getitem__(self, positions: Indices) -> Indices:
        rounds, turns = self._turns(positions.reshape(-1))
        turn, lanes = np.divmod(turns, self.lanes)
        steps, last = rounds * self._sizes[lanes] + turn, lanes == self._last
        steps -= last * np.maximum(rounds - self._rest, 0)
        past = steps - self._short_at * self._rows
        short = last & (past >= 0) & (past < self._rest)
        steps -= self._rest * (last & (past >= self._rest))
        result = np.empty(len(steps), np.int64)
        result[short] = self._full * self._rows + self._short[past[short]]
        slots, rows = np.divmod(steps[~short], self._rows)
        slots += self._firsts[lanes[~short]]
        whole = slots < len(self._runs) * _RUN
        slots[whole] = self._runs[slots[whole] // _RUN] * _RUN + slots[whole] % _RUN
        numbers = (slots + self._shift) % max(self._full, 1)
        # A turn between two permutations gives each block an order of its own.
        turned = (keys(self._key, 0, _PURPOSE, numbers) % np.uint64(self._rows)).astype(np.int64)
        rows = self._within[1][(self._within[0][rows] + turned) % self._rows]
        result[~short] = numbers * self._rows + rows
        result = result if self._scattered is None else self._scattered.rows_at(result)
        return result.reshape(positions.shape)


class LaneEpoch(Epoch):
    """The same global batches, assigned so that a node keeps to its own lanes."""

    def __init__(self, order: BlockOrder, batching: Batching, start: int, topology: Topology):
        super().__init__(order, batching, start)
        self._blocks = order
        self._before = topology.by_node[: topology.by_node.tolist().index(batching.rank)]
        # With their bits reversed, any stretch of lanes spreads evenly over the nodes.
        self._lanes = np.argsort([int(f"{lane:032b}"[::-1], 2) for lane in range(order.lanes)])
        self._planned: tuple[int, list[Indices]] = 0, []

    def draws(self, position: int) -> Indices:
        first, shares = self._planned
        if 0 <= (step := (position - first) // self.stride) < len(shares):
            return shares[step]
        left, size = len(self._blocks) - position, self._batching.size
        count = min(self.stride, left)
        low, high = self._batching.share(count)
        steps = max(min(left // self.stride, _AT_ONCE // (high - low + len(self._lanes))), 1)
        skip = int((count // size + (self._before < count % size)).sum())
        # Laid out lane after lane and step after step, the rows go to the ranks in stretches.
        starts = count * np.arange(steps + 1)[:, None]
        taken = self._blocks.taken(position + starts, self._lanes)
        ends, mine = np.diff(taken, axis=0).cumsum(), starts[:-1] + skip + np.arange(high - low)
        runs = ends.searchsorted(mine, "right")
        lanes, taken = self._lanes[runs % len(self._lanes)], taken[1:].ravel()[runs]
        shares = list(
            self._blocks[np.sort(self._blocks.position(lanes, taken - ends[runs] + mine))]
        )
        self._planned = position, shares
        return shares[0]
