"""`shuffle="local"`: each rank shuffles its own shard, and reads no other."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import xxhash

from hpcload.comm.channel import Channel
from hpcload.errors import ArgumentError
from hpcload.kernels.keyed_random import keys
from hpcload.kernels.permutation import Permutation
from hpcload.kernels.shards import Shards, bounds_of
from hpcload.loader.batching import Batching
from hpcload.loader.orders.ordering import Ordering, pin
from hpcload.loader.orders.shuffle import Shuffle
from hpcload.loader.position.passes import Pass
from hpcload.store.rows import Rows
from hpcload.store.schema import PIECE_ROWS, Indices, cuts
from hpcload.streams.purposes import Purpose


class _Shard(NamedTuple):
    """This rank's samples."""

    samples_at: Callable[[Indices], Indices]  # given their places in the shard
    counts: Indices  # the length of every rank's shard
    name: str  # differs if the data is divided in another way


class ShardOrder:
    """The order of this rank's shard alone. `counts` has the length of every rank's."""

    def __init__(self, shard: _Shard, permutation: Permutation) -> None:
        self.counts = shard.counts
        self._samples_at = shard.samples_at
        self._permutation = permutation

    def __len__(self) -> int:
        return len(self._permutation)

    def __getitem__(self, positions: Indices) -> Indices:
        return self._samples_at(self._permutation[positions])


class LocalOrdering(Ordering):
    """A position counts the rows of one shard, so a step advances it by one rank's batch."""

    kind = "local"

    def __init__(self, channel: Channel, data: Any) -> None:
        self._rank = channel.rank
        self._size = channel.size
        self._n = len(data)
        self._full_shuffle = Shuffle(data, True)  # which reads chunks as often as this does
        self._rows = None
        if isinstance(data, Rows) and data.shards.size == channel.size:  # and not another world's
            self._rows = data

    @functools.cached_property
    def _shard(self) -> _Shard:
        rows = self._rows
        shards = Shards(self._n, self._size) if rows is None else rows.shards
        samples_at: Callable[[Indices], Indices]
        if rows is None or rows.whole:
            samples_at = functools.partial(shards.indices, self._rank)
            counts = np.diff(bounds_of(shards))
        else:
            samples, counts = self._scan_owners(rows)
            samples_at = samples.__getitem__
        digest = xxhash.xxh32_hexdigest(counts.data)
        return _Shard(samples_at, counts, f"{self._size} {shards.kind} shards ({digest})")

    def _scan_owners(self, rows: Rows) -> tuple[Indices, Indices]:
        """Return this rank's samples of a view, and how many each rank has."""
        mine = [np.empty(0, np.int64)]
        counts = np.zeros(self._size, np.int64)
        for start, stop in cuts(0, self._n, PIECE_ROWS):
            owners = rows.owners(np.arange(start, stop))
            counts += np.bincount(owners, minlength=self._size)
            mine.append(start + np.flatnonzero(owners == self._rank))
        return np.concatenate(mine), counts

    def length(self, batching: Batching) -> int:
        if batching.drop_last:
            return int(self._shard.counts.min())
        return int(self._shard.counts.max())

    def stride(self, batching: Batching) -> int:
        return batching.total // batching.size

    def check(self, batching: Batching) -> None:
        if batching.total % batching.size:
            raise ArgumentError(
                f'With shuffle="local" all ranks take equal batches, so the global batch size must '
                f"be a multiple of {batching.size}, not {batching.total}."
            )
        dropped = self._n - self.steps(batching) * batching.total
        if dropped >= batching.total:
            counts = self._shard.counts
            raise ArgumentError(
                f'With shuffle="local", drop_last ends an epoch with the smallest shard, which '
                f"would leave out {dropped:,} of {self._n:,} samples: shards have {counts.min():,} "
                f"to {counts.max():,}. Leave drop_last out, or use a global shuffle."
            )

    def speed_warnings(self, nodes: int) -> list[str]:
        return self._full_shuffle.speed_warnings(nodes)

    def order(self, walk: Pass) -> ShardOrder:
        shard = self._shard
        pin(walk, shard.name)
        seed = keys(walk.seed, 0, Purpose.SHARD_ORDER, np.array([self._rank]))[0]
        permutation = Permutation(int(shard.counts[self._rank]), int(seed), walk.epoch)
        return ShardOrder(shard, permutation)
