"""What all ways of summing gradients share: the layout, the sync point, and its rare outcomes."""

import abc
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpcload.comm.call import Call
from hpcload.comm.channel import shared_by_all
from hpcload.comm.world import World, channel_of, context_of
from hpcload.errors import NonFiniteError
from hpcload.gradients.options import Options
from hpcload.kernels.accumulate import spread

_EARLY, _UNUSUAL = 1, 2
_STAMP_BITS = 60


class Slot(NamedTuple):
    """Where one array lies in the flat buffer of its dtype, which is float32 or float64."""

    dtype: np.dtype[Any]
    start: int
    stop: int


class Slice(NamedTuple):
    """The elements of one array whose mean only `rank` needs."""

    rank: int
    start: int
    stop: int


class Part(NamedTuple):
    """A stretch of the flat buffer of one dtype, from `start` on, whose mean this rank forms."""

    start: int
    mean: NDArray[Any]
    rows: NDArray[Any]  # the same stretch of every rank of the node


class Shard(NamedTuple):
    """This rank's parts of the mean, which `clip` is still to multiply. A node's cover it all."""

    parts: list[Part]
    clip: float


class Reducer(abc.ABC):
    """Weighted sums of flat arrays, given as name -> (length, dtype). Collective to make.

    An add is `begin`, then `put` for any of the arrays. After `reduce`, or its halves
    `reduce_scatter` and `all_gather`, `results` hold the mean until the next `put`, and `used` says
    which arrays any rank had.
    """

    results: list[NDArray[Any]]
    parts: list[Part]
    has_threads = False  # which only `close` ends
    _summed: NDArray[Any] | None = None  # by the sync point of a step

    def __init__(
        self, world: World, what: str, forms: Mapping[Any, tuple[int, Any]], options: Options
    ) -> None:
        self._world, self._channel, self.options = world, channel_of(world), options
        self._names = list(forms)
        self.call = Call(what, {"arrays": dict(forms), **options._asdict()})
        self.lengths: dict[np.dtype[Any], int] = {}
        self.slots: list[Slot] = []
        for length, kind in forms.values():
            start = self.lengths.get(dtype := np.dtype(kind), 0)
            self.lengths[dtype] = start + length
            self.slots.append(Slot(dtype, start, start + length))
        self.norm: float | None = None
        self.skipped, self.marked = 0, False
        self.stamp, self.stamps_agree = 0, True  # a hash that each step compares between ranks
        self.used = self._all = [True] * len(forms)
        self.early = self.spoilt = False  # an exchange has begun; the sums changed after that
        self.clear()

    def clear(self) -> None:
        """Forget the adds so far."""
        self.weight, self.adds, self.weightless = 0.0, 0, 0
        self.closed = False  # the caller has said that no add follows
        self.old_adds = 0  # from before a Run began, which does not wait for them
        self._have = [False] * len(self.slots)
        self._not_finite: int | None = None

    @property
    def finite(self) -> bool:
        """Whether what this rank has `put` so far is free of NaN and infinity."""
        return self._not_finite is None

    def begin(self, weight: float) -> None:
        """Start an add of `weight`, which is above 0."""
        self.weight += weight
        self.adds += 1

    def put(self, k: int, values: NDArray[Any], scale: float = 1.0) -> None:
        """Add `scale` times array `k`, given contiguous and in its slot's dtype."""
        if not self._put(k, values, scale):
            self._flag(k)
        self._have[k] = True

    def takes_at_once(self, last: bool) -> bool:
        """Tell whether an add's arrays are best `put` one by one, as they are computed."""
        return False

    def start(self) -> None:  # noqa: B027 - only some exchange early
        """Hear that the add which has just begun is the last."""

    def lend(self, k: int, values: NDArray[Any]) -> None:
        """`put` an array that stays unchanged until `reduce`."""
        self.put(k, values)

    def _flag(self, k: int) -> None:
        if self._not_finite is None:
            self._not_finite = k

    def _culprit(self) -> int:
        """Name this rank's array that is not finite, or 0. The lowest rank has the highest."""
        channel, bad = self._channel, self._not_finite
        return 0 if bad is None else (channel.size - channel.rank) * len(self.slots) + bad

    def _late_culprit(self) -> int:
        """Return the highest `_culprit` among lent arrays, after the exchange. Collective."""
        return 0

    @abc.abstractmethod
    def _put(self, k: int, values: NDArray[Any], scale: float) -> bool:
        """Add an array, and return whether the sum is finite."""

    @abc.abstractmethod
    def _prepare(self) -> None:
        """Make this rank's sums ready for the others to read."""

    @abc.abstractmethod
    def _scatter(self, early: bool, spoilt: bool) -> float:
        """Fill the means of `parts`, and return the norm of the whole. Collective."""

    def _gather(self, clip: float) -> None:
        for part in self.parts:
            spread(part.mean, clip, part.rows)
        self._channel.mailboxes.barrier()

    def _allreduce(self, early: bool, spoilt: bool) -> float:
        """Take both halves, which a subclass may fuse. Return the norm before clipping."""
        self._gather(self.options.clip(norm := self._scatter(early, spoilt)))
        return norm

    def _clip_own(self, means: list[NDArray[Any]], norm: float) -> float:
        """Stand in for `_gather` where each rank has the whole mean already."""
        for mean in means if (clip := self.options.clip(norm)) != 1 else ():
            spread(mean, clip, mean[None])
        return norm

    def _abandon(self, early: bool) -> None:  # noqa: B027 - only an early exchange leaves work
        """Give up this step. Collective."""

    def reduce(self, *, skip: bool = False, mark: bool = False) -> bool:
        """Take the clipped mean. Return false if there is none; `skip` forces that. Collective.

        `marked` then tells whether any rank passed `mark`, which spares the caller a sync point.
        """
        return self._step(self._allreduce, skip, mark)

    def reduce_scatter(self, *, skip: bool = False, mark: bool = False) -> Shard | None:
        """Take the first half of `reduce`, after which the shard may be changed. Collective."""
        found = self._step(self._scatter, skip, mark)
        return Shard(self.parts, self.options.clip(self.norm or 0)) if found else None

    def all_gather(self, shard: Shard) -> None:
        """Give every rank all shards, as its `results`. Collective."""
        with self._channel:
            self._gather(shard.clip)

    def _step(self, exchange: Callable[[bool, bool], float], skip: bool, mark: bool) -> bool:
        channel, have = self._channel, self._have
        self._prepare()
        unusual = skip or mark or self.spoilt or self._not_finite is not None or not all(have)
        state, stamp = _UNUSUAL if unusual else _EARLY * self.early, self.stamp % (1 << _STAMP_BITS)
        least, most = channel.synchronize(self.call, state << _STAMP_BITS | stamp, self._summed)
        early, spoilt, self.used, culprit = state == _EARLY, False, self._all, 0
        self.stamps_agree = least == most
        if unusual or least != most:
            mine = [stamp, -stamp, self._culprit(), skip, mark, self.early, self.spoilt, *have]
            facts = np.array(mine, np.int64)
            context_of(self._world).allreducer.allreduce(facts, "max", "auto")
            most, least, culprit, skip, mark, early, spoilt, *self.used = facts.tolist()
            self.stamps_agree = most == -least
        self.marked = mark
        try:
            if culprit or skip or not any(self.used):
                self._abandon(early)
            else:
                with channel:
                    self.norm = exchange(early, spoilt)
                if not (culprit := self._late_culprit()):
                    return True
            self.norm = None
            if culprit and not skip and self.options.nonfinite == "raise":
                raise self._blame(culprit)
            self.skipped += bool(culprit or skip)
            return False
        finally:
            self.early = self.spoilt = False
            self.clear()

    def close(self) -> None:
        """Forget the adds so far, and stop any threads. Collective."""
        self.clear()

    def _blame(self, culprit: int) -> Exception:
        back, k = divmod(culprit, len(self.slots))
        where = self._channel.topology.name(self._channel.size - back)
        return shared_by_all(
            NonFiniteError(
                f"The gradient of {self._names[k]!r} holds NaN or infinity on {where}. Lower the "
                'learning rate, check that rank\'s data, or pass nonfinite="skip".'
            )
        )
