"""Which loaders' batches a step consumes, and the Run that watches their requests.

Each world has one `Feed`. A `Position` reports its deliveries to it. `opt.step` and `grads.reduce`
reach `on_update` through the world's `Updates`, and `run.step` reaches `finish_step`. It is not
thread-safe.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterable, Iterator
from typing import Any, Generic, Literal, Protocol, TypeVar

from hpcload.comm.context import Context
from hpcload.loader.position.passes import Pass
from hpcload.loader.position.shares import Shares, Supplier
from hpcload.steps import Share, Updates
from hpcload.streams.rank_streams import STREAMS

LoopKind = Literal["epochs", "steps"]
_MOST_WAITING = 64  # a program that makes loaders and never steps must not pile them up


class Source(Supplier, Protocol):
    """A loader's position, as the feed calls it on the loop's thread."""

    feed: Feed[Any]

    @property
    def in_pass(self) -> bool:
        """Whether its latest pass has batches and has not ended."""

    def consume(self, alone: bool) -> None:
        """Mark its batches as trained on. `alone` says that no other loader fed the step."""

    def pass_over(self) -> None:
        """Called when its batches were only looked at."""


S = TypeVar("S", bound=Source)
Heard = TypeVar("Heard", bound=Source, contravariant=True)


class Observer(Protocol[Heard]):
    """A Run. It is called on the loop's thread, and may save, restore or exit within a call."""

    @property
    def finished(self) -> bool:
        """Whether loops must end."""

    def before_batch(self, source: Heard, walk: Pass) -> None:
        """Called when a pass is asked for a batch, but only while the feed's `alert` is set."""

    def before_turn(self, source: Heard, kind: LoopKind, limit: int, first: bool) -> bool:
        """Called when `epochs` or `steps` is asked for more. Returns whether it may go on.

        After its `first` turn, `steps` calls this only while the feed's `alert` is set.
        """

    def after_loop(self, source: Heard) -> None:
        """Called when `epochs` or `steps` has run out."""


class Feed(Generic[S]):
    """The loaders of one world that have delivered batches since its last step.

    A step consumes the batches of the loaders that train. Another loader's batches are a look, as
    for evaluation, unless nothing else can have fed the step or a Run saves that loader.
    A round is the time between two steps that each follow some batch.
    """

    def __init__(self) -> None:
        self.observer: Observer[S] | None = None
        self.alert = False  # whether the observer wants to hear of every request for a batch
        self.saved: tuple[S, ...] = ()  # in the observer's state
        self.busy = False  # whether `finish_step` has anything to do
        self.updated = False  # since the last `finish_step`
        self.leaving = False  # whether the observer is taking its last checkpoint
        self.round = 0
        self.run_steps = 0
        self.epochs_begun = 0
        self.waiting: dict[S, None] = {}  # an ordered set: who has delivered since the last step
        self.leader: S | None = None  # the first to have fed the last step
        self._before_step: list[S] = []  # those that were waiting at the last step
        self._fed: list[S] = []  # those consumed since the last `finish_step`
        self.clock = 0  # counts updates, and a Run's steps on batches
        self.updates = Updates()
        self.rank = 0
        self.size = 1
        self.shares = Shares(self.waiting)

    def connect(self, context: Context) -> None:
        """Serve a world."""
        self.rank = context.channel.rank
        self.size = context.channel.size
        self.shares.doubts.size = self.size
        updates = context.attribute(Updates)
        self.updates = updates
        updates.on_update = self.on_update
        updates.share = self.share
        updates.weighed_share = self.weighed_share
        updates.on_trainer = self.on_trainer
        updates.newest_share = self.newest_share

    @contextlib.contextmanager
    def watched(self, observer: Observer[S], saved: Iterable[S]) -> Iterator[None]:
        """Report to `observer` in this block, and serve its loaders whatever their world."""
        outer = (self.observer, self.saved, self.alert)
        homes = {each: each.feed for each in saved}
        for each, home in homes.items():
            home.waiting.pop(each, None)
            each.feed = self
        for each in list(self.waiting):
            self.pass_over(each)
        self.observer = observer
        self.saved = tuple(homes)
        self.alert = self.updated = False
        self.leader = None
        self.shares.forget()
        STREAMS.abandon()
        self.epochs_begun += 1
        try:
            yield
        finally:
            self.observer, self.saved, self.alert = outer
            self.shares.forget()
            STREAMS.abandon()
            self.leaving = False
            self._fed = []
            for each, home in homes.items():
                each.feed = home

    def note_delivery(self, source: S) -> None:
        """List a loader that is not yet `waiting`."""
        self.busy = True
        self.waiting[source] = None
        if len(self.waiting) > _MOST_WAITING:
            self.pass_over(next(iter(self.waiting)))

    def pass_over(self, source: S) -> None:
        """Have no step consume what a loader has delivered so far."""
        self.waiting.pop(source, None)
        source.pass_over()

    def pass_over_looks(self, only_saved: bool = False) -> None:
        """Call this as training goes on: what other loaders delivered before was for no step.

        With `only_saved`, the others may yet show that they feed every step.
        """
        for each in [each for each in self.waiting if not (each.role.trains or each.loops)]:
            if each in self.saved or not only_saved:
                self.pass_over(each)

    def forget_looks(self) -> None:
        """Call this as a rerun takes back what it has done: its looks are evidence of nothing."""
        for each in (*self.waiting, *self._before_step):
            if each not in self.saved:
                self.pass_over(each)

    def was_last(self, source: S) -> bool:
        """Tell whether no other loader came between this one and the last step."""
        return self._before_step[-1:] == [source]

    def share(self) -> Share | None:
        """Return the share that the coming step will consume, or else that the last one has."""
        return self.shares.current(self.clock, self.updates.thread)

    def weighed_share(self) -> Share | None:
        """Return the share for a gradient that names no weight."""
        return self.shares.current(self.clock, self.updates.thread, weighs=True)

    def on_trainer(self) -> None:
        """Called for a new optimizer. After earlier steps, it begins another phase."""
        if self.clock:
            self.shares.forget_steps()

    def newest_share(self) -> Share | None:
        """Return the share of the batch last delivered, or else that of the steps."""
        return self.shares.newest(self.updates.thread)

    def on_update(self) -> None:
        """Called by `opt.step` and `grads.reduce`."""
        self.clock += 1
        self.updates.thread = threading.get_ident()
        if self.waiting:
            self._consume(counted=False)
        self.busy = self.updated = True

    def finish_step(self) -> list[S]:
        """Called by `run.step`. Return the loaders that have fed it, in order."""
        STREAMS.on_run_step()
        if self.waiting:
            self._consume(counted=self.updated)
        fed = self._fed
        if fed:
            self.clock += 1
        self._fed = []
        self.busy = self.updated = False
        return fed

    def _consume(self, counted: bool) -> None:
        """`counted` says that an update has come first, so this step only counts it."""
        waiting = list(self.waiting)
        self.shares.note_step(waiting, self.updates.thread)
        self.waiting.clear()
        self.round += 1
        chosen = waiting
        if len(waiting) > 1 or not waiting[0].role.trains:
            chosen = self._choose(waiting, counted)
        self._before_step = waiting
        if chosen and not counted:
            first = chosen[0]
            first.role.leads |= len(chosen) == 1 or first is self.leader
            self.leader = first
        alone = len(chosen) == 1 and not self.updated
        for each in chosen:
            each.consume(alone)
            if self.observer is not None and each not in self._fed:
                self._fed.append(each)

    def _choose(self, waiting: list[S], counted: bool) -> list[S]:
        """Return those of the waiting loaders whose batches the step has trained on."""
        chosen = [
            each for each in waiting if self._feeds(each, counted, waiting == self._before_step)
        ]
        leader = self.leader
        if chosen or counted or (leader is not None and (leader.in_pass or leader.loops)):
            return chosen
        # A Run may train on other data and only evaluate on this. If not, it will be asked again.
        last = waiting[-1]
        if self.observer is None and last.in_pass:
            return [last]
        if self.observer is not None and last in self.saved:
            return [last]
        return []

    def _feeds(self, source: S, counted: bool, as_before: bool) -> bool:
        if source.role.trains or source.loops:
            return True
        recurs = source.role.recurs and as_before
        return source.in_pass and not counted and (recurs or source in self.saved)


def feed_of(context: Context) -> Feed[Any]:
    """Return a world's feed, which hears of its updates."""
    feed: Feed[Any] = context.attribute(Feed)
    feed.connect(context)
    return feed
