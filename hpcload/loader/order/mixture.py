"""The order of a mixture: which source has each position, and which of its rows comes there.

The sources are the leaves of a Huffman tree. Of the first n positions that reach a node, its
lighter child takes the whole number nearest to its share, so any position is found by one descent.
A leaf inherits each ancestor's rounding, of 1/2 at most, scaled by its share of that ancestor. In
a Huffman tree those shares fall at least as fast as 1, 1, 1/2, 1/3, 1/5, so a source's count is
always within 1.7 of its due, and within 3.4 over any stretch.

Stored loader states depend on every step here.
"""

import heapq
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from hpcload.errors import ArgumentError, integer
from hpcload.kernels.interleave import descend
from hpcload.kernels.keyed_random import keys
from hpcload.loader.order.epoch import as_draws
from hpcload.loader.order.shuffle import Shuffle
from hpcload.store.ragged import offsets_of
from hpcload.store.rows import Blend
from hpcload.store.schema import Indices, runs_of

_SOURCE_ORDER = 2**32 + 3  # a purpose that no transform's random numbers have


def _nearest(counts: Any, shares: Any) -> Any:
    return np.floor(counts * shares + 0.5).astype(np.int64)


class Interleaving:
    """Gives positions to sources in the proportions of `shares`."""

    def __init__(self, shares: Sequence[float]) -> None:
        self._leaves = len(shares)
        heap = sorted((share, k) for k, share in enumerate(shares) if share)
        children, fractions = [(0, 0)] * self._leaves, [0.0] * self._leaves
        while len(heap) > 1:
            (light, first), (heavy, second) = heapq.heappop(heap), heapq.heappop(heap)
            heapq.heappush(heap, (light + heavy, len(children)))
            children.append((first, second))
            fractions.append(light / (light + heavy))
        self._root, self._children = heap[0][1], np.array(children)
        self._fractions: NDArray[np.float64] = np.array(fractions)

    def locate(self, positions: Indices) -> tuple[Indices, Indices]:
        """Return the source of each position, and how many earlier ones that source has had."""
        return descend(positions, self._children, self._fractions, self._root, self._leaves)

    def counts(self, n: int) -> Indices:
        """Return how many of the first `n` positions each source has."""
        counts, nodes = np.zeros(len(self._children), np.int64), np.array([self._root])
        counts[self._root] = n
        while len(nodes := nodes[nodes >= self._leaves]):
            light, heavy = self._children[nodes].T
            counts[light] = _nearest(counts[nodes], self._fractions[nodes])
            counts[heavy] = counts[nodes] - counts[light]
            nodes = np.concatenate([light, heavy])
        return counts[: self._leaves]


@dataclass
class _Order:
    """One epoch, of draws. It begins at position `origin` of the interleaving."""

    mixer: "Mixer"
    seed: int
    before: Indices
    origin: int

    def __len__(self) -> int:
        return self.mixer.samples

    def __getitem__(self, positions: Indices) -> Indices:
        draws = self.mixer.draws(self.seed, self.before, self.origin + positions.reshape(-1))
        return draws.reshape(positions.shape)


class Mixer:
    """A loader's way through a mixture. One interleaving runs on through all epochs.

    New weights begin a new one, from where each source stands.
    """

    def __init__(self, blend: Blend, shuffles: Sequence[Shuffle]) -> None:
        self.samples, self._names, self._shuffles = blend.samples, blend.names, shuffles
        self._interleaving = Interleaving(blend.shares)
        self._weights = xxhash.xxh3_64_hexdigest(np.array(blend.shares).data)
        self._sizes = np.array([len(rows) for rows in blend.sources])
        self._bounds = offsets_of(self._sizes)
        self._before: Indices = np.zeros_like(
            self._sizes
        )  # each source's rows under earlier weights
        self._origins = {0: 0}  # where some epochs begin in the interleaving

    def _origin(self, epoch: int) -> int:
        known = max((k for k in self._origins if k <= epoch), default=min(self._origins))
        return self._origins[known] + (epoch - known) * self.samples

    def order(self, seed: int, epoch: int) -> _Order:
        """Return the order of an epoch."""
        return _Order(self, seed, self._before, self._origin(epoch))

    def note_end(self, epoch: int, end: int, final: bool) -> None:
        """Have the next epoch go on from position `end`, so that `drop_last` loses no rows."""
        if final or epoch + 1 not in self._origins:
            origin = self._origin(epoch)
            kept = {k: each for k, each in self._origins.items() if epoch - 1 <= k <= epoch}
            self._origins = kept | {epoch: origin, epoch + 1: origin + end}

    def draws(self, seed: int, before: Indices, positions: Indices) -> Indices:
        """Return the draws at some positions of the interleaving."""
        sources, counts = self._interleaving.locate(positions)
        passes, draws = np.divmod(counts + before[sources], self._sizes[sources])
        seeds = keys(seed, 0, _SOURCE_ORDER, np.arange(len(self._sizes)))
        for _, chosen in runs_of(passes * len(self._sizes) + sources):
            first = chosen[0]
            order = self._shuffles[sources[first]].order(
                int(seeds[sources[first]]), int(passes[first]) % 2**64
            )
            draws[chosen] = order[draws[chosen]]
        return as_draws(draws + self._bounds[sources], passes, int(self._bounds[-1]))

    def _taken(self, epoch: int, position: int) -> Indices:
        return self._before + self._interleaving.counts(self._origin(epoch) + position)

    def passes(self, epoch: int, position: int) -> dict[str, float]:
        """Return how often each source has been through, up to a position."""
        passes = self._taken(epoch, position) / np.maximum(self._sizes, 1)
        return dict(zip(self._names, passes.tolist(), strict=True))

    def state(self, epoch: int, position: int) -> dict[str, Any]:
        """Return each source's place, and how far the present weights have come."""
        taken, since = self._taken(epoch, position).tolist(), self._origin(epoch) + position
        return {"taken": taken, "weights": self._weights, "since": since}

    def restore(self, state: Any, epoch: int, position: int) -> None:
        """Undo `state`."""
        taken = state.get("taken") if isinstance(state, Mapping) else None
        if not isinstance(taken, list | tuple) or len(taken) != len(self._sizes):
            raise ArgumentError(f"The state lacks the places of the {len(self._sizes):,} sources.")
        since = integer("since", state.get("since"), -(2**62))
        if state.get("weights") != self._weights:
            since = 0
        places = np.array([integer("A source's place", count, -(2**62)) for count in taken])
        self._before = places - self._interleaving.counts(since)
        self._origins = {epoch: since - position}
