"""The order of a mixture: which source has each position, and which of its rows comes there.

The sources are the leaves of a Huffman tree. Of the first n positions that reach a node, its
lighter child takes the whole number nearest to its share, so any position is found by one descent.
A leaf inherits each ancestor's rounding, of 1/2 at most, scaled by its share of that ancestor. In
a Huffman tree those shares fall at least as fast as 1, 1, 1/2, 1/3, 1/5, so a source's count is
always within 1.7 of its due, and within 3.4 over any stretch.

Stored loader states depend on every step here.
"""

import heapq
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from hpcload.kernels.interleave import descend
from hpcload.kernels.keyed_random import keys
from hpcload.loader.orders.order import as_draws
from hpcload.loader.orders.shuffle import Shuffle
from hpcload.store.ragged import offsets_of
from hpcload.store.rows import Blend
from hpcload.store.schema import Indices, runs_of
from hpcload.streams.purposes import Purpose

WITHIN = "a mixture"  # what an offset in its epoch depends on


def _nearest(counts: Any, shares: Any) -> Any:
    return np.floor(counts * shares + 0.5).astype(np.int64)


def weights_digest(numbers: Iterable[int], shares: Iterable[float]) -> str:
    """Return a name for the interleaving of sources that have these numbers and shares."""
    drawn = sorted(pair for pair in zip(numbers, shares, strict=True) if pair[1])
    return xxhash.xxh3_64_hexdigest(np.array(drawn, "<f8").tobytes())


class Interleaving:
    """Gives positions to sources in the proportions of `shares`."""

    def __init__(self, shares: Sequence[float]) -> None:
        self._leaves = len(shares)
        heap = sorted((share, k) for k, share in enumerate(shares) if share)
        children = [(0, 0)] * self._leaves  # of each node: the lighter, then the heavier
        fractions = [0.0] * self._leaves  # the lighter child's share of each node
        while len(heap) > 1:
            light, first = heapq.heappop(heap)
            heavy, second = heapq.heappop(heap)
            heapq.heappush(heap, (light + heavy, len(children)))
            children.append((first, second))
            fractions.append(light / (light + heavy))
        self._root = heap[0][1]
        self._children = np.array(children)
        self._fractions: NDArray[np.float64] = np.array(fractions)

    def locate(self, positions: Indices) -> tuple[Indices, Indices]:
        """Return the source of each position, and how many earlier ones that source has had."""
        return descend(positions, self._children, self._fractions, self._root, self._leaves)

    def counts(self, n: int) -> Indices:
        """Return how many of the first `n` positions each source has."""
        counts = np.zeros(len(self._children), np.int64)
        counts[self._root] = n
        level = np.array([self._root])
        while len(level):
            inner = level[level >= self._leaves]
            light, heavy = self._children[inner].T
            counts[light] = _nearest(counts[inner], self._fractions[inner])
            counts[heavy] = counts[inner] - counts[light]
            level = np.concatenate([light, heavy])
        return counts[: self._leaves]


class _Streams:
    """The sources' endless orders, interleaved. Immutable, since threads read it.

    A source's entry in `numbers` seeds its order and breaks ties between weights, so its place in
    the user's dict does neither. `taken` has its rows before position `since`.
    """

    def __init__(
        self,
        blend: Blend,
        shuffles: Sequence[Shuffle],
        numbers: Indices,
        taken: Indices,
        since: int,
    ) -> None:
        self._shuffles = shuffles
        self._numbers = numbers
        self._source_of_leaf = numbers.argsort()
        self._leaf_of_source = self._source_of_leaf.argsort()
        self._interleaving = Interleaving([blend.shares[k] for k in self._source_of_leaf])
        self.sizes = np.array([len(rows) for rows in blend.sources])
        self._bounds = offsets_of(self.sizes)
        self._before = taken - self._interleaving.counts(since)[self._leaf_of_source]

    def taken(self, position: int) -> Indices:
        """Return each source's rows before a position."""
        return self._before + self._interleaving.counts(position)[self._leaf_of_source]

    def draws(self, seed: int, positions: Indices) -> Indices:
        """Return the draws at some positions."""
        leaves, counts = self._interleaving.locate(positions)
        sources = self._source_of_leaf[leaves]
        passes, draws = np.divmod(counts + self._before[sources], self.sizes[sources])
        seeds = keys(seed, 0, Purpose.SOURCE_ORDER, self._numbers)
        for _, chosen in runs_of(passes * len(self.sizes) + sources):  # one pass of one source
            source = sources[chosen[0]]
            pass_number = int(passes[chosen[0]]) % 2**64  # `set_epoch` can make it negative
            order = self._shuffles[source].order(int(seeds[source]), pass_number)
            draws[chosen] = order[draws[chosen]]
        return as_draws(draws + self._bounds[sources], passes, int(self._bounds[-1]))


@dataclass
class _Order:
    """One epoch, of draws. It begins at position `origin` of the interleaving."""

    streams: _Streams
    seed: int
    origin: int
    length: int

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, positions: Indices) -> Indices:
        draws = self.streams.draws(self.seed, self.origin + positions.reshape(-1))
        return draws.reshape(positions.shape)


class Mixer:
    """Maps a loader's epochs onto one interleaving, which runs on through all of them.

    New weights or sources begin a new one, from where each source stands.
    """

    def __init__(self, blend: Blend, shuffles: Sequence[Shuffle]) -> None:
        self.samples = blend.samples
        self._blend = blend
        self._shuffles = shuffles
        by_name = sorted(range(len(blend.names)), key=blend.names.__getitem__)
        self.restore(np.argsort(by_name).tolist(), [0] * len(by_name), 0, 0, 0)

    def restore(
        self, numbers: list[int], taken: list[int], since: int, epoch: int, position: int
    ) -> None:
        """Put a position of an epoch at `since` in the interleaving, with `taken` rows before."""
        self.numbers = numbers
        self._streams = _Streams(
            self._blend, self._shuffles, np.array(numbers), np.array(taken), since
        )
        self._origins = {epoch: since - position}  # where some epochs begin in the interleaving
        self._closed: dict[int, int] = {}  # the length of an epoch that `close` has ended

    def close(self, epoch: int, length: int) -> None:
        """End an epoch after `length` samples, whatever the others have."""
        self._closed = {epoch: length}
        self.note_end(epoch, length, True)

    def length(self, epoch: int) -> int:
        """Return the samples of an epoch."""
        return self._closed.get(epoch, self.samples)

    def _origin(self, epoch: int) -> int:
        known = max((k for k in self._origins if k <= epoch), default=min(self._origins))
        return self._origins[known] + (epoch - known) * self.samples

    def order(self, seed: int, epoch: int) -> _Order:
        """Return the order of an epoch."""
        return _Order(self._streams, seed, self._origin(epoch), self.length(epoch))

    def note_end(self, epoch: int, end: int, final: bool) -> None:
        """Have the next epoch go on from position `end`, so that `drop_last` loses no rows."""
        if final or epoch + 1 not in self._origins:
            origin = self._origin(epoch)
            kept = {k: each for k, each in self._origins.items() if epoch - 1 <= k <= epoch}
            self._origins = kept | {epoch: origin, epoch + 1: origin + end}

    def since(self, epoch: int, position: int) -> int:
        """Return how far the present interleaving has come at a position."""
        return self._origin(epoch) + position

    def taken(self, epoch: int, position: int) -> Indices:
        """Return how many rows each source has given, up to a position."""
        return self._streams.taken(self.since(epoch, position))

    def passes(self, epoch: int, position: int) -> dict[str, float]:
        """Return how often each source has been through, up to a position."""
        passes = self.taken(epoch, position) / np.maximum(self._streams.sizes, 1)
        return dict(zip(self._blend.names, passes.tolist(), strict=True))
