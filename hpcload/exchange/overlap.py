"""Send buckets of gradients between nodes while the rest are still being computed."""

import contextlib
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcload.comm.background import Background
from hpcload.comm.hierarchy import Hierarchy
from hpcload.comm.shared import allocate_rows
from hpcload.comm.world import World
from hpcload.exchange.sums import Options
from hpcload.exchange.weighted import Piece, WeightedSums

_BUCKET_BYTES = 1 << 21
_CARRIERS = 2  # so that the link stays busy while one of them sums a bucket


def worth_overlapping(nbytes: int) -> bool:
    """A single bucket is complete only when backward ends, so a thread would just delay it."""
    return nbytes > _BUCKET_BYTES


class _Carrier(Background):
    """A thread that exchanges buckets, one at a time."""

    shares: NDArray[np.float64]

    def __init__(self, world: World, what: str) -> None:
        super().__init__(world, "gradients")
        self.heads = allocate_rows(world._channel, 16, what).view(np.float64)
        self.hierarchy = Hierarchy(self.channel)


class OverlappedSums(WeightedSums):
    """After `start`, a bucket goes out once it and all before it are complete.

    The early exchange only reads the sums. If a rank changes them afterwards, it is `spoilt`, and
    `reduce` exchanges them again.
    """

    def __init__(
        self, world: World, what: str, forms: Mapping[Any, tuple[int, Any]], options: Options
    ) -> None:
        self._sent = 0
        super().__init__(world, what, forms, options)
        self._carriers = [_Carrier(world, what) for _ in range(_CARRIERS)]
        self._early_pieces: list[list[Piece]] = []
        for b, pieces in enumerate(self._pieces):
            pieces[:] = [piece._replace(mean=np.empty_like(piece.mean)) for piece in pieces]
            rings = [
                piece.ring for piece in self._share(b, self._carriers[b % _CARRIERS].hierarchy)
            ]
            self._early_pieces.append(
                [piece._replace(ring=ring) for piece, ring in zip(pieces, rings, strict=True)]
            )
        world._closers.append(self.close)

    def _cut(self) -> list[NDArray[Any]]:
        members: list[list[int]] = []
        filling: dict[np.dtype[Any], list[int]] = {}
        for k, (dtype, _, stop) in enumerate(self.slots):
            bucket = filling.setdefault(dtype, [])
            bucket.append(k)
            full = (stop - self.slots[bucket[0]].start) * dtype.itemsize >= _BUCKET_BYTES
            if full:
                members.append(filling.pop(dtype))
        self._members = members + list(filling.values())
        self._bucket_of = {k: b for b, bucket in enumerate(self._members) for k in bucket}
        ends = [(self.slots[bucket[0]], self.slots[bucket[-1]]) for bucket in self._members]
        return [self._rows[first.dtype][:, first.start : last.stop] for first, last in ends]

    def clear(self) -> None:
        self.spoilt = self.early
        super().clear()

    def begin(self, weight: float) -> None:
        self.spoilt = self.early
        super().begin(weight)

    def start(self) -> None:
        """Take the add that has just begun for the last, and start the exchange."""
        if not self.early:
            self.early, self._sent = True, 0
            self._missing = [set(bucket) for bucket in self._members]
            for carrier in self._carriers:
                carrier.submit(functools.partial(self._weigh, carrier, self.weight, self._unit))

    def put(self, k: int, values: NDArray[Any], scale: float = 1.0) -> None:
        super().put(k, values, scale)
        if self.early:
            self.spoilt |= self._bucket_of[k] < self._sent
            self._missing[self._bucket_of[k]].discard(k)
            while self._sent < len(self._members) and not self._missing[self._sent]:
                self._send()

    def _send(self) -> None:
        carrier = self._carriers[self._sent % _CARRIERS]
        carrier.submit(functools.partial(self._carry, carrier, self._sent))
        self._sent += 1

    def _weigh(self, carrier: _Carrier, weight: float, unit: float) -> None:
        side, heads = carrier.channel, carrier.heads
        heads[self._local, :2] = weight, unit
        side.meet(self.call)
        with side:
            carrier.shares = self._shares(side, heads[:, 0], heads[:, 1])

    def _carry(self, carrier: _Carrier, bucket: int) -> None:
        with (side := carrier.channel):
            side.board.sync()
            self._blend(self._early_pieces[bucket], carrier.shares)

    def _complete(self) -> None:
        self.start()
        while self._sent < len(self._members):
            self._send()
        with contextlib.ExitStack() as joins:  # all of them, though one may raise
            for carrier in self._carriers:
                joins.callback(carrier.join)

    def _abandon(self, early: bool) -> None:
        if early:
            with self._channel:
                self._complete()
                self._channel.board.sync()

    def _exchange(self, early: bool, spoilt: bool) -> float:
        if early:
            self._complete()
        return self._finish() if early and not spoilt else super()._exchange(early, spoilt)

    def close(self) -> None:
        """Finish an exchange that only some ranks began, and stop the thread. Collective."""
        if self.close in self._world._closers:
            self._world._closers.remove(self.close)
        self._abandon(bool(self._channel.agree(self.call.what, self.early)[1]))
        for carrier in self._carriers:
            carrier.close()
