"""Send buckets of gradients between nodes while the rest are still being computed."""

import contextlib
import functools
import itertools
import threading
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcload.comm.background import Background
from hpcload.comm.call import Call
from hpcload.comm.hierarchy import Hierarchy
from hpcload.comm.world import World, channel_of
from hpcload.gradients.accumulators.weighted import Scales, WeightedAccumulator
from hpcload.gradients.layout import Layout
from hpcload.gradients.options import Options
from hpcload.gradients.transports.lanes import LaneTransport, Piece
from hpcload.kernels.accumulate import spread

_BUCKET_BYTES = 1 << 21
_SENDERS = 2  # so that the link stays busy while one of them sums a bucket


def worth_overlapping(layout: Layout) -> bool:
    """A single bucket is complete only when backward ends, so a thread would just delay it."""
    return layout.nbytes > _BUCKET_BYTES


def _fill_buckets(layout: Layout) -> list[list[int]]:
    """Return each bucket's arrays, in the order in which the buckets become full."""
    full: list[list[int]] = []
    filling: dict[np.dtype[Any], list[int]] = {}
    for k, (dtype, _, stop) in enumerate(layout.slots):
        members = filling.setdefault(dtype, [])
        members.append(k)
        if (stop - layout.slots[members[0]].start) * dtype.itemsize >= _BUCKET_BYTES:
            full.append(filling.pop(dtype))
    return full + list(filling.values())


class _Sender(Background):
    """A thread that exchanges buckets, one at a time."""

    shares: NDArray[np.float64]

    def __init__(self, world: World, what: str) -> None:
        super().__init__(world, "gradients")
        self._call = Call(what)
        self._scales = Scales(self.channel, what)
        self.hierarchy = Hierarchy(self.channel)

    def weigh(self, weight: float, unit: float) -> None:
        """Begin a step. Each sender synchronises, to learn of a rank that will not come."""
        self._scales.post(weight, unit)
        self.channel.synchronize(self._call, 0, self._scales.total)
        self.shares = self._scales.shares()


class OverlapTransport:
    """An `EarlyTransport` whose threads take the buckets of `lanes`. Collective to make.

    A bucket goes out once it and all before it are complete. The threads only read the sums, so
    if a rank changes them afterwards, `lanes` can simply exchange them again.
    """

    def __init__(
        self, world: World, what: str, sums: WeightedAccumulator, options: Options
    ) -> None:
        self._mailboxes = channel_of(world).mailboxes
        self._sums = sums
        self._options = options
        self._members = _fill_buckets(sums.layout)
        self._bucket_of = {k: b for b, members in enumerate(self._members) for k in members}
        slots = sums.layout.slots
        buckets = [slots[each[0]]._replace(stop=slots[each[-1]].stop) for each in self._members]
        self.lanes = LaneTransport(world, what, sums, options, buckets, in_place=False)
        self._senders = [_Sender(world, what) for _ in range(_SENDERS)]
        self._routes: list[tuple[_Sender, list[Piece]]] = []
        for span, pieces, sender in zip(buckets, self.lanes.pieces, itertools.cycle(self._senders)):
            pairs = zip(pieces, sender.hierarchy.slices(span.stop - span.start), strict=True)
            self._routes.append((sender, [one._replace(lane=lane) for one, (*_, lane) in pairs]))
        self.started = False

    def start(self, total: float) -> None:
        self.started = True
        self._sent: list[threading.Event] = []
        self._missing = [set(members) for members in self._members]
        for sender in self._senders:
            sender.submit(functools.partial(sender.weigh, total, self._sums.unit))

    def offer(self, k: int) -> bool:
        bucket = self._bucket_of[k]
        in_time = bucket >= len(self._sent)
        self._missing[bucket].discard(k)
        while len(self._sent) < len(self._members) and not self._missing[len(self._sent)]:
            self._send()
        return in_time

    def discard(self) -> None:
        """Let the buckets go on, since a stale exchange is repeated anyway."""

    def prepare(self) -> None:
        """Do nothing: only the sync point tells whether any rank has started."""

    def finish(self, stale: bool) -> float:
        if stale:
            self._send_rest()
            self._join()
            return self.lanes.exchange()
        self._send_rest()
        for arrived, (sender, pieces) in zip(self._sent, self._routes, strict=True):
            arrived.wait()
            if sender.error:
                break
            for piece in pieces:  # while the later buckets are still on the link
                spread(piece.mean, 1, piece.rows)
        self._join()
        norm = self.lanes.norms.whole()
        factor = self._options.clip(norm)
        if factor != 1:
            self.lanes.hand_out(factor)
        return norm

    def abandon(self) -> None:
        self._send_rest()
        self._join()
        self._mailboxes.barrier()

    def close(self) -> None:
        for sender in self._senders:
            sender.close()

    def _send(self) -> None:
        sender, pieces = self._routes[len(self._sent)]
        self._sent.append(sender.submit(functools.partial(self._exchange_bucket, sender, pieces)))

    def _exchange_bucket(self, sender: _Sender, pieces: list[Piece]) -> None:
        with sender.channel:
            sender.channel.mailboxes.barrier()
            self.lanes.reduce(pieces, sender.shares)

    def _send_rest(self) -> None:
        if not self.started:
            self.start(self._sums.total)
        while len(self._sent) < len(self._members):
            self._send()

    def _join(self) -> None:
        self.started = False
        with contextlib.ExitStack() as joins:  # all of them, though one may raise
            for sender in self._senders:
                joins.callback(sender.join)
