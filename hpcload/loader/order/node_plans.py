"""Let a node's ranks take turns at assigning global batches, with no lock and no wait.

A rank that assigns a step leaves the plan of each of the node's ranks in a ring in shared memory.
An entry has a checksum that also covers the order, the step and the rank. So one that is stale,
torn or of another pass is simply missing, and a rank that misses its plan assigns the step itself.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import xxhash

from hpcload.store.schema import Indices

RING_BYTES = 1 << 20  # for each rank
_LEAD = 8  # steps: more than loaders prefetch as a rule, so that a plan is there when it is wanted
_HEAD = 2  # words of an entry: the checksum and the length

_Assign = Callable[[int, Sequence[int]], list[Indices]]  # from a position, some ranks' plans


class Node(NamedTuple):
    """The ranks that share work, in rising order, with a row of `memory` each."""

    ranks: Sequence[int]
    memory: Indices
    order: str  # a name for all that the plans depend on, beside the batching

    @classmethod
    def of_one(cls, rank: int) -> "Node":
        """Return a node whose one rank shares no plans."""
        return cls([rank], np.empty((1, 0), np.int64), "")


class Plans:
    """One rank's plans for the steps at `positions`. Plans of over `words` are not shared."""

    def __init__(self, node: Node, rank: int, positions: range, words: int, name: str) -> None:
        self._ranks, self._positions, self._local = node.ranks, positions, node.ranks.index(rank)
        self._name = xxhash.xxh3_128_hexdigest(f"{node.order} {name}".encode())
        self._slots = node.memory.shape[1] // (width := _HEAD + words)
        self._ring = node.memory[:, : self._slots * width].reshape(
            len(node.ranks), self._slots, width
        )
        # Half the ring is left for ranks that lag.
        self._turns, self._lead = (min(n, self._slots // 4) for n in (len(node.ranks), _LEAD))

    def alone(self) -> "Plans":
        """Return the same plans without the ring, in which far steps would displace near ones."""
        rank = self._ranks[self._local]
        return Plans(Node.of_one(rank), rank, self._positions, 0, "")

    def _checksum(self, position: int, local: int, plan: Indices) -> int:
        hashed = xxhash.xxh3_64(f"{self._name} {position} {local} ".encode())
        hashed.update(plan.data)
        return hashed.intdigest() >> 1

    def _entry(self, position: int, local: int) -> Indices:
        entry: Indices = self._ring[local, position // self._positions.step % self._slots]
        return entry

    def get(self, position: int, assign: _Assign) -> Indices:
        """Return this rank's plan for a step."""
        if self._slots:
            entry = self._entry(position, self._local)
            plan = entry[_HEAD:][: entry[1]].copy()
            if entry[0] == self._checksum(position, self._local, plan):
                return plan
        plans = assign(position, self._ranks)
        for local, plan in enumerate(plans if self._slots else ()):
            if len(plan) <= len(entry := self._entry(position, local)) - _HEAD:
                entry[_HEAD:][: len(plan)] = plan
                entry[:_HEAD] = self._checksum(position, local, plan), len(plan)
        return plans[self._local]

    def work_ahead(self, position: int, assign: _Assign) -> None:
        """Assign a later step, if it is time to.

        All ranks do so at the same step, each for another, so that they delay one step together
        and not all in turn. That is never the first, which may be only a peek.
        """
        step = (position - self._positions.start) // self._positions.step
        if self._local < self._turns > 1 and step % self._turns == 1:
            for later in self._positions[step + self._lead + self._local :][:1]:
                self.get(later, assign)
