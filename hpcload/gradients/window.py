"""The accumulation window: the gradients added since the last update, and their reduction.

`Gradients` and `DistributedOptimizer` each own one. It sums locally through an `Accumulator`, and
between the ranks through a `Transport`.
"""

import functools
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from hpcload.comm.call import Call
from hpcload.comm.channel import Channel, shared_by_all
from hpcload.comm.world import World, channel_of, context_of
from hpcload.errors import NonFiniteError
from hpcload.gate import Gate, Participant
from hpcload.gradients.accumulators.accumulator import Accumulator
from hpcload.gradients.layout import Layout
from hpcload.gradients.options import Options
from hpcload.gradients.transports.transport import EarlyTransport, Transport
from hpcload.reproducibility import AddCheck, Reproducibility
from hpcload.steps import Updates

# A rank's state at the step's sync point. It travels above the bits of the stamp.
_EARLY = 1
_UNUSUAL = 2
_STAMP_BITS = 60
_WATCHED = 2  # updates before the first early exchange: one alone may have a short batch
_HISTORY = 100  # updates


class Sums(NamedTuple):
    """An accumulator, composed with the transport of its sums."""

    layout: Layout
    accumulator: Accumulator
    transport: Transport
    early: EarlyTransport | None = None
    takes_at_once: bool = False  # whether arrays are best put one by one, as they are computed


class _Facts(NamedTuple):
    """What the ranks report of an unusual step. An allreduce takes the maximum of each."""

    stamp: int
    negated_stamp: int
    culprit: int
    marked: int
    early: int
    stale: int


class _LastAddPredictor:
    """Guesses which add is a step's last, where each says `last=True`, as by default."""

    def __init__(self) -> None:
        self.count = 0
        self._counts: deque[int] = deque(maxlen=_HISTORY)

    def is_credible(self) -> bool:
        """Count an add that claims to be last. Return whether no recent update has had more."""
        self.count += 1
        return len(self._counts) >= _WATCHED and self.count >= max(self._counts, default=1)

    def note_update(self) -> None:
        self._counts.append(self.count)
        self.count = 0


class Window(Participant):
    """Counts the adds, and decides with all ranks whether they make a mean. Collective to make.

    After `take`, an add is `begin`, then `put` or `put_stable` for any of the arrays. After
    `reduce`, `results` hold the mean until the next add, and `used` says which arrays any rank had.
    Its owner calls it on the program's thread, and `put` also on autograd's while that one waits.

    No checkpoint holds gradients, so saves wait until it is empty, be it in a Run's state or not.
    Only its owner refers to it, so dropping the owner drops the window. `check` runs before each
    save.
    """

    def __init__(
        self, world: World, what: str, options: Options, check: Callable[[], None] = lambda: None
    ) -> None:
        self._context = context_of(world)
        self._channel = channel_of(world)
        self._what = what
        self._options = options
        self._check = check
        self._check_adds: AddCheck | None = None
        if options.reproducible:
            record = self._context.attribute(Reproducibility)
            record.compare(self._channel)
            self._check_adds = AddCheck(record, self._channel)
        self.updates = self._context.attribute(Updates)
        self.steps = 0  # of the owner's, since the last update
        self.skipped = 0
        self.norm: float | None = None
        self.marked = False
        self.stamp = 0  # a hash that each `reduce` compares between the ranks
        self.stamps_agree = True

    def take(self, make: Callable[[], Sums]) -> None:
        """Make new sums, in the memory of those that have been dropped. Collective.

        Any earlier ones must have been closed.
        """
        self._context.close_dropped()
        layout, self._accumulator, self._transport, self._early, self.takes_at_once = make()
        self._names = layout.names
        self._call = Call(self._what, {"arrays": layout.signature, **self._options._asdict()})
        self._predictor = _LastAddPredictor()
        self._all = [True] * len(layout.slots)
        self._stale = False  # whether the sums have changed since an early exchange began
        self.slots = layout.slots
        self.results = self._accumulator.results
        self.used = self._all
        self.norm = None
        self.overlaps = self._early is not None
        if self._early is not None:
            self._close_early = functools.partial(_close, self._channel, self._what, self._early)
            self._context.on_close(self._close_early, self)
        self._context.attribute(Gate).watch(self)
        self.clear()

    def clear(self) -> None:
        """Forget the adds so far."""
        if self._early is not None and self._predictor.count:
            self.start()  # other ranks may have started, and all must take part
            self._early.discard()
            self._stale = True
        self._accumulator.clear()
        self.weight = 0.0
        self.adds = 0
        self.weightless = 0  # adds of weight 0, which the owner has skipped
        self.closed = False  # the owner has said that no add follows
        self._old_adds = 0  # from before a Run began, which does not wait for them
        self._have = [False] * len(self.slots)

    def begin(self, weight: float) -> None:
        """Start an add of `weight`. With 0, its arrays have been weighted already."""
        self._accumulator.begin(weight or 1.0, self.weight + weight)
        self.weight += weight
        self.adds += 1
        if self._early is not None and self._early.started:
            self._stale = True

    def expects_no_more(self) -> bool:
        """Call before an add that may be the last. Return whether to `start` the exchange early.

        An add that follows all the same still counts, at the cost of a second exchange.
        """
        return self._predictor.is_credible()

    def start(self) -> None:
        """Send the add that has just begun as its arrays are put, if the window `overlaps`."""
        if self._early is not None and not self._early.started:
            self._early.start(self.weight)

    def put(self, k: int, values: Any, scale: float = 1.0) -> None:
        """Add `scale` times array `k`. On the host it is contiguous, and in its slot's dtype."""
        self._accumulator.put(k, values, scale)
        self._have[k] = True
        if self._early is not None and self._early.started and not self._early.offer(k):
            self._stale = True

    def put_stable(self, k: int, values: Any) -> None:
        """As `put`, for an array that stays unchanged until `reduce`."""
        if self._early is None:
            self._accumulator.put_stable(k, values)
            self._have[k] = True
        else:
            self.put(k, values)

    def flush(self) -> None:
        """Release the arrays that have been put, which the accumulator may still refer to."""
        self._accumulator.flush()

    def disown(self, k: int) -> None:
        """Say that this rank has not used array `k`, though it has added to it for others."""
        self._have[k] = False

    def reduce(self, *, tolerant: bool = False, mark: bool = False) -> bool:
        """Take the clipped mean, and return whether there is one. Collective.

        If `tolerant`, NaN and infinity skip the step whatever the options say. `marked` then tells
        whether any rank passed `mark`, which spares the caller a sync point.
        """
        culprit, early, stale = self._synchronize(mark)
        try:
            if not culprit and any(self.used):
                with self._channel:
                    if early and self._early is not None:
                        self.norm = self._early.finish(bool(stale))
                    else:
                        self.norm = self._transport.exchange()
                if self.norm < np.inf:
                    return True
                _, culprit = self._channel.agree(self._what, self._culprit())
                if not culprit:  # only the norm has overflowed
                    return True
            elif early and self._early is not None:
                with self._channel:
                    self._early.abandon()
            self.norm = None
            if culprit and not tolerant and self._options.nonfinite == "raise":
                raise self._blame(culprit)
            self.skipped += bool(culprit)
            return False
        finally:
            self._stale = False
            self.clear()

    def _synchronize(self, mark: bool) -> tuple[int, int, int]:
        """Return the culprit, whether any rank started early, and whether any sent stale sums.

        An ordinary step takes one sync point. Only an unusual one needs an allreduce of the facts.
        """
        if self._check_adds is not None:
            self._check_adds(self.adds, self.weightless)
        summed = self._accumulator.seal(self.weight)
        early = False
        if self._early is not None:
            self._predictor.note_update()
            self._early.prepare()
            early = self._early.started
        finite = self._accumulator.not_finite is None
        unusual = mark or self._stale or not finite or not all(self._have)
        state = _EARLY * early
        if unusual:
            state = _UNUSUAL
        stamp = self.stamp % (1 << _STAMP_BITS)
        least, most = self._channel.synchronize(self._call, state << _STAMP_BITS | stamp, summed)
        if least == most and not unusual:
            self.used = self._all
            self.marked = False
            self.stamps_agree = True
            return 0, early, False
        mine = _Facts(stamp, -stamp, self._culprit(), mark, early, self._stale)
        greatest = np.array([*mine, *self._have], np.int64)
        self._context.allreducer.allreduce(greatest, "max", "auto")
        facts = _Facts(*greatest[: len(mine)].tolist())
        self.used = greatest[len(mine) :].tolist()
        self.marked = bool(facts.marked)
        self.stamps_agree = facts.stamp == -facts.negated_stamp
        return facts.culprit, facts.early, facts.stale

    def _culprit(self) -> int:
        """Encode this rank and its non-finite array, or 0. A maximum picks the lowest rank."""
        k = self._accumulator.not_finite
        if k is None:
            return 0
        return (self._channel.size - self._channel.rank) * len(self.slots) + k

    def _blame(self, culprit: int) -> Exception:
        back, k = divmod(culprit, len(self.slots))
        where = self._channel.topology.name(self._channel.size - back)
        return shared_by_all(
            NonFiniteError(
                f"The gradient of {self._names[k]!r} holds NaN or infinity on {where}. Lower the "
                'learning rate, check that rank\'s data, or pass nonfinite="skip".'
            )
        )

    def close(self) -> None:
        """Forget the adds so far, wait for what is on its way, and stop any threads. Collective."""
        if self._early is not None:
            self._context.forget(self._close_early)
            self._close_early()
            self._early = None
            del self._close_early
        self.clear()

    def before_save(self) -> None:
        self._check()

    def before_run(self) -> None:
        self._old_adds = self.adds

    def discard(self) -> None:
        if not self.at_boundary():
            self.steps = 0
            self.clear()

    def at_boundary(self) -> bool:
        return not self.steps and self.adds <= self._old_adds


def _close(channel: Channel, what: str, early: EarlyTransport) -> None:
    """Finish an exchange that any rank has begun, and close the transport. Collective."""
    if channel.agree(what, early.started)[1]:
        with channel:
            early.abandon()
    early.close()
