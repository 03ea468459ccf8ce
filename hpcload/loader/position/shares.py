"""Which of the batches that loaders have delivered is the one that the program trains on.

The `Feed` owns one `Shares`, and asks it for this rank's rows of that batch. Those are the default
weight of a gradient or a logged value.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple, Protocol

from hpcload.loader.position.delivery import Delivery
from hpcload.loader.position.doubts import Doubts
from hpcload.loader.position.passes import Pass, State
from hpcload.loader.position.role import Role
from hpcload.steps import Share


class Supplier(Protocol):
    """A loader's position, as `Shares` reads it. The thread that computes gradients calls it."""

    loops: int
    role: Role

    @property
    def is_saved(self) -> bool:
        """Whether it is in the state of an open Run."""

    def pass_at_work(self) -> Pass | None:
        """Return the pass that a step would follow now."""


class _Candidate(NamedTuple):
    source: Supplier
    walk: Pass
    delivery: Delivery
    goes_on: bool  # its pass has fed an earlier step


class Shares:
    """Chooses among the loaders that are `waiting` for a step. It moves no position."""

    def __init__(self, waiting: Collection[Supplier]) -> None:
        self.newest_pass: Pass | None = None  # the last to deliver since a step
        self.doubts = Doubts()
        self._waiting = waiting
        self._fed: Collection[Supplier] = ()  # those that were waiting at the last step
        self._at_last_step: Collection[Supplier] = ()  # looks too
        self._main: Supplier | None = None  # the last to lead a step within a pass

    def forget(self) -> None:
        """Have no step consume what has been delivered so far."""
        self.newest_pass = None
        self._fed = ()
        self._main = None

    def forget_steps(self) -> None:
        """Have no gradient be weighted by a batch that a step has consumed."""
        self._fed = ()
        self.doubts.forget()

    def note_step(self, waiting: Sequence[Supplier], thread: int) -> None:
        """Called at a step, before it consumes the batches of those `waiting`."""
        self.newest_pass = None
        self._at_last_step = waiting
        if len(waiting) == 1 and waiting[0] is self._main:
            self._fed = waiting
            return
        candidates = self._candidates(waiting, thread, asked=False)
        if not candidates:
            return
        leader = self._leader(candidates)
        self._fed = [each.source for each in candidates if each is leader or each.goes_on]
        if leader.goes_on:
            self._main = leader.source

    def current(self, clock: int, thread: int, weighs: bool = False) -> Share | None:
        """Return the share of the coming step, or else of the last. It `weighs` a gradient."""
        candidates = self._at_work(thread)
        if not candidates:
            if weighs:
                return self._out_of_sight(clock)
            return None
        leader = self._leader(candidates)
        share = leader.delivery.share()
        stepped = leader.delivery.clock != clock
        mixed = len(candidates) > 1 and self._is_mixed(leader, candidates)
        if stepped or mixed:
            share = Share(*share[:5], stepped, mixed, earlier=share.earlier)
        if weighs:
            return self.doubts.judge(leader.walk, share, clock)
        return share

    def newest(self, thread: int) -> Share | None:
        """Return the share of the batch last delivered. Once its pass has ended, `current`'s."""
        delivery = None if self.newest_pass is None else self.newest_pass.in_hand(True)
        if delivery is not None and delivery.thread == thread:
            return delivery.share()
        candidates = self._at_work(thread)
        if not candidates:
            return None
        return self._leader(candidates).delivery.share()

    def _out_of_sight(self, clock: int) -> Share | None:
        """Return the share of a batch that another thread has fetched, or of an ended pass."""
        for source in (*self._waiting, *self._fed):
            walk = source.pass_at_work()
            if walk is None:
                continue
            delivery = walk.in_hand(asked=False)
            if delivery is not None:
                return self.doubts.equal_share(walk, delivery)
        return self.doubts.after_end(clock)

    def _at_work(self, thread: int) -> list[_Candidate]:
        return self._candidates(self._waiting, thread) or self._candidates(self._fed, thread)

    def _candidates(
        self, sources: Collection[Supplier], thread: int, asked: bool = True
    ) -> list[_Candidate]:
        found = []
        for source in tuple(sources):  # another thread may deliver meanwhile
            walk = source.pass_at_work()
            if walk is None:
                continue
            delivery = walk.in_hand(asked)
            # Another thread reads ahead, by nobody knows how much.
            if delivery is not None and delivery.thread == thread:
                goes_on = walk.state is State.DELIVERED or (walk.followed and walk.delivered > 1)
                found.append(_Candidate(source, walk, delivery, goes_on))
        return found

    def _is_mixed(self, leader: _Candidate, candidates: list[_Candidate]) -> bool:
        """Tell whether zipped loaders give this rank different fractions of their batches."""
        ours = leader.delivery.whole()
        # In passes of one batch, only coming again tells a zipped loader from a look.
        is_single = not (leader.goes_on or leader.walk.batches_left)
        for each in candidates:
            theirs = each.delivery.whole()
            is_zipped = each.goes_on or (is_single and each.source in self._at_last_step)
            if is_zipped and theirs.rows * ours.total != ours.rows * theirs.total:
                return True
        return False

    def _leader(self, candidates: list[_Candidate]) -> _Candidate:
        """Return the candidate that has shown most clearly that it is trained on."""
        if len(candidates) == 1:
            return candidates[0]
        best = max(candidates, key=self._evidence)
        if any(self._evidence(best)):
            return best
        # At a first step, a look at another loader may have come before the batch or after it.
        return max(reversed(candidates), key=lambda each: each.delivery.cuts.end)

    def _evidence(self, candidate: _Candidate) -> tuple[bool, ...]:
        source = candidate.source
        is_main = source is self._main
        return is_main, source.loops > 0, candidate.goes_on, source.role.trains, source.is_saved
