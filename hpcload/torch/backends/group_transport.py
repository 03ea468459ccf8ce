"""Sum buckets in place through PyTorch's process group, while backward still runs.

This is the transport of `DeviceBackend`. With overlap, `offer` is called as each gradient becomes
ready, and starts an asynchronous reduction for each bucket that is then complete. `opt.step` sends
the rest and waits. A *round* is one reduction of all buckets, in the same order on every rank.
"""

import math
from typing import Any

import numpy as np
import torch

from hpcload.comm.channel import shared_by_all
from hpcload.comm.world import World, channel_of, context_of
from hpcload.gradients.layout import Stretch
from hpcload.gradients.options import Options
from hpcload.torch import compat, refusals
from hpcload.torch.backends.backend import STEP
from hpcload.torch.backends.device_accumulator import DeviceAccumulator, Flats
from hpcload.torch.backends.device_norm import Norm
from hpcload.torch.process_group import Group

EVERY_RANK = -1  # as the owner of a bucket


class _Round:
    """Sends the buckets of `flats`, in the order that all ranks keep."""

    def __init__(self, group: Group, buckets: list[Stretch], flats: Flats) -> None:
        self._group = group
        self._buckets = buckets
        self.views = [flats.view(bucket.span) for bucket in buckets]
        # Read only to say whose gradient was not finite. New ones would fragment the heap.
        self._totals = [view.new_zeros(()) for view in self.views]
        self.works: list[Any] = []

    def send_next(self) -> None:
        number = len(self.works)
        view = self.views[number]
        torch.sum(view, 0, out=self._totals[number])
        owner = self._buckets[number].owner
        if owner == EVERY_RANK or not self._group.is_nccl:  # Gloo's reduce is the slower
            self.works.append(self._group.backend.allreduce(view))
        else:
            self.works.append(self._group.backend.reduce(view, owner))

    def send_rest(self) -> None:
        while len(self.works) < len(self.views):
            self.send_next()

    def wait(self) -> None:
        works = self.works
        self.works = []
        for work in works:
            work.wait()  # on a GPU it is the stream that waits

    def suspects(self) -> list[int]:
        """Return the arrays of those buckets that were not finite when they left this rank."""
        pairs = zip(self._buckets, self._totals, strict=True)
        return [k for bucket, total in pairs if not total.isfinite() for k in bucket.members]


class GroupTransport:
    """A `Transport` and an `EarlyTransport`. A bucket's mean is formed only on its owner.

    If gradients were added after their bucket had left, a second round reduces those.
    """

    def __init__(
        self,
        world: World,
        group: Group,
        sums: DeviceAccumulator,
        buckets: list[Stretch],
        options: Options,
    ) -> None:
        self._channel = channel_of(world)
        self._allreducer = context_of(world).allreducer
        self._group = group
        self._sums = sums
        self._buckets = buckets
        self._options = options
        self._round = _Round(group, buckets, sums.flats)
        self._buckets_of: dict[int, list[int]] = {}
        self._needed = []
        counted = []
        for number, (_, owner, members) in enumerate(buckets):
            for k in members:
                self._buckets_of.setdefault(k, []).append(number)
            view = self._round.views[number]
            if owner == EVERY_RANK:
                self._needed.append(view)
                counted.append(view.tensor_split(world.size)[world.rank])
            elif owner == world.rank:
                self._needed.append(view)
                counted.append(view)
        self._norm = Norm(world, counted)
        self._reset()

    def _reset(self) -> None:
        self.started = False
        self._discarded = False  # whether the program has dropped what this rank sent
        self._sent_sums = False  # rather than zeros

    def start(self, total: float) -> None:
        self.started = True
        self._sent_sums = True
        self._missing = [set(bucket.members) for bucket in self._buckets]

    def offer(self, k: int) -> bool:
        works = self._round.works
        if self._buckets_of[k][0] < len(works):
            return False
        for number in self._buckets_of[k]:
            self._missing[number].discard(k)
        while len(works) < len(self._buckets) and not self._missing[len(works)]:
            self._sums.hand_over(self._buckets[len(works)].members)
            self._round.send_next()
        return True

    def discard(self) -> None:
        self._send_rest()
        self._discarded = True

    def prepare(self) -> None:
        """Send the remaining buckets: another rank may be blocked on its device until they come."""
        if not self.started:
            self.started = True
            self._sent_sums = self._sums.total > 0
        self._send_rest()

    def _send_rest(self) -> None:
        self._sums.seal(self._sums.total)
        self._sums.hand_over(self._buckets_of)
        self._round.send_rest()

    def exchange(self) -> float:
        return self.finish(False)

    def finish(self, stale: bool) -> float:
        is_kept = self._sent_sums and not self._discarded
        flags = np.array([self._discarded, is_kept], np.int64)
        self.abandon()
        rounds = [self._round]
        if stale:
            rounds = self._add_late(flags)
        norm, weight = self._norm.with_weight(self._sums.total)
        norm /= weight
        if math.isfinite(norm):
            compat.scale_each(self._needed, self._options.clip(norm) / weight)
        else:
            self._find_culprit(rounds)
        return norm

    def _add_late(self, flags: Any) -> list[_Round]:
        """Take the second round, and return those that count. Collective."""
        self._allreducer.allreduce(flags, "max", "auto")
        discarded, kept = flags.tolist()
        if discarded and kept:
            raise shared_by_all(refusals.CLEARED_IN_FLIGHT())
        second = _Round(self._group, self._buckets, self._sums.late())
        second.send_rest()
        second.wait()
        if discarded:
            compat.copy_each(self._round.views, second.views)
            return [second]
        compat.add_each(self._round.views, second.views, 1.0)
        return [self._round, second]

    def _find_culprit(self, rounds: list[_Round]) -> None:
        """NaN and infinity stay in a sum, so the results show which of the suspects it was."""
        self._sums.blame({k for each in rounds for k in each.suspects()})
        _, found = self._channel.agree(STEP, self._sums.not_finite is not None)
        if not found:  # only the ranks' sum has overflowed
            self._sums.blame(self._buckets_of)

    def abandon(self) -> None:
        self._send_rest()
        self._round.wait()
        self._sums.take_back()
        self._reset()

    def close(self) -> None:
        """Do nothing, since the group's threads are the backend's."""
