"""Send buckets of gradients between nodes while the rest are still being computed."""

import contextlib
import functools
import itertools
import threading
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcload.comm.background import Background
from hpcload.comm.call import Call
from hpcload.comm.hierarchy import Hierarchy
from hpcload.comm.world import World
from hpcload.gradients.options import Options
from hpcload.gradients.reducers.early import EarlyReducer
from hpcload.gradients.reducers.reducer import Slot
from hpcload.gradients.reducers.weighted import Piece, Scales, WeightedReducer
from hpcload.kernels.accumulate import spread

_BUCKET_BYTES = 1 << 21
_SENDERS = 2  # so that the link stays busy while one of them sums a bucket


def worth_overlapping(nbytes: int) -> bool:
    """A single bucket is complete only when backward ends, so a thread would just delay it."""
    return nbytes > _BUCKET_BYTES


class _Sender(Background):
    """A thread that exchanges buckets, one at a time."""

    shares: NDArray[np.float64]

    def __init__(self, world: World, what: str) -> None:
        super().__init__(world, "gradients")
        self._scales, self.hierarchy = Scales(self.channel, what), Hierarchy(self.channel)

    def weigh(self, call: Call, weight: float, unit: float) -> None:
        """Begin a step. Each sender synchronises, to learn of a rank that will not come."""
        self._scales.post(weight, unit)
        self.channel.synchronize(call, 0, self._scales.total)
        self.shares = self._scales.shares()


class OverlappedReducer(EarlyReducer, WeightedReducer):
    """After `start`, a bucket goes out once it and all before it are complete.

    The early exchange only reads the sums. If a rank changes them afterwards, it is `spoilt`, and
    `reduce` exchanges them again.
    """

    def __init__(
        self, world: World, what: str, forms: Mapping[Any, tuple[int, Any]], options: Options
    ) -> None:
        self._sent: list[threading.Event] = []
        super().__init__(world, what, forms, options)
        self._senders = [_Sender(world, what) for _ in range(_SENDERS)]
        self._routes: list[tuple[_Sender, list[Piece]]] = []
        for (b, pieces), sender in zip(enumerate(self._pieces), itertools.cycle(self._senders)):
            _, start, stop = self._buckets[b]
            beside = zip(pieces, sender.hierarchy.slices(stop - start), strict=True)
            self._routes.append((sender, [one._replace(lane=lane) for one, (*_, lane) in beside]))

    def _mean_of(self, rows: NDArray[Any]) -> NDArray[Any]:
        return np.empty(rows.shape[1], rows.dtype)

    def _cut(self) -> list[Slot]:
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
        return [first._replace(stop=last.stop) for first, last in ends]

    def clear(self) -> None:
        self.spoilt = self.early
        super().clear()

    def begin(self, weight: float) -> None:
        self.spoilt = self.early
        super().begin(weight)

    def takes_at_once(self, last: bool) -> bool:
        return last

    def start(self) -> None:
        """Take the add that has just begun for the last, and start the exchange."""
        if not self.early:
            self.early, self._sent = True, []
            self._missing = [set(bucket) for bucket in self._members]
            for sender in self._senders:
                sender.submit(functools.partial(sender.weigh, self.call, self.weight, self._unit))

    def put(self, k: int, values: NDArray[Any], scale: float = 1.0) -> None:
        super().put(k, values, scale)
        if self.early:
            self.spoilt |= self._bucket_of[k] < len(self._sent)
            self._missing[self._bucket_of[k]].discard(k)
            while len(self._sent) < len(self._members) and not self._missing[len(self._sent)]:
                self._send()

    def _send(self) -> None:
        sender, pieces = self._routes[len(self._sent)]
        self._sent.append(sender.submit(functools.partial(self._exchange_bucket, sender, pieces)))

    def _exchange_bucket(self, sender: _Sender, pieces: list[Piece]) -> None:
        with (side := sender.channel):
            side.mailboxes.barrier()
            self._blend(pieces, sender.shares)

    def _complete(self, *, hand_out: bool = False) -> None:
        self.start()
        while len(self._sent) < len(self._members):
            self._send()
        if hand_out:  # while the later buckets are still on the link
            for arrived, (sender, pieces) in zip(self._sent, self._routes, strict=True):
                arrived.wait()
                if sender.error:
                    break
                for piece in pieces:
                    spread(piece.part.mean, 1, piece.part.rows)
        with contextlib.ExitStack() as joins:  # all of them, though one may raise
            for sender in self._senders:
                joins.callback(sender.join)

    def _abandon(self, early: bool) -> None:
        if early:
            with self._channel:
                self._complete()
                self._channel.mailboxes.barrier()

    def _scatter(self, early: bool, spoilt: bool) -> float:
        if early:
            self._complete()
        return self._norm() if early and not spoilt else super()._scatter(early, spoilt)

    def _allreduce(self, early: bool, spoilt: bool) -> float:
        if spoilt or not early:
            return super()._allreduce(early, spoilt)
        self._complete(hand_out=True)
        if (clip := self.options.clip(norm := self._norm())) != 1:
            self._gather(clip)
        return norm

    def close(self) -> None:
        super().close()
        for sender in self._senders:
            sender.close()
