"""A loader's position: the place after the last batch that a step has consumed.

Each `Loader` and `Sampler` has one. Its iterator reports requests and deliveries. The `Feed` calls
`consume` when a step has trained on those batches, and `pass_over` when none will.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from hpcload.loader.position.delivery import Delivery
from hpcload.loader.position.doubts import records_gradients
from hpcload.loader.position.feed import Feed
from hpcload.loader.position.ordinals import Ordinals
from hpcload.loader.position.passes import ENDED, OPEN, PENDING, STEPPED, Event, Pass, Place, State
from hpcload.loader.position.role import Role
from hpcload.loader.position.stored import Marks
from hpcload.probe.probe import PROBE

P = TypeVar("P", bound=Pass)
# For what runs at every batch, since an enum's members are slow to look up.
_CONSUMED = State.CONSUMED
_STEP = Event.STEP


@dataclass
class Turn:
    """One iteration of `epochs`, or a whole loop over `steps`, which has no `epoch`."""

    epoch: int | None = None
    used: bool = False  # a further pass is a second pass
    stepped_again: bool = False  # a step has followed a second pass, which no checkpoint holds
    left_in_round: int = -1  # by `break`


class Position:
    """Follows the passes of one loader or sampler. Only the loop's thread may use it.

    An iterator calls `begin` once, and then `request` and either `deliver` or `end` for each batch.
    `loops.py`, `skipping.py` and `resuming.py` move it in the other ways that there are.
    """

    def __init__(self, seed: int, feed: Feed[Position]) -> None:
        self.seed = seed
        self.feed = feed
        self.made_at = feed.clock
        self.consumed = Place(0)
        self.latest: Pass | None = None  # the pass that it follows
        self.delivery: Delivery | None = None  # the latest, of whichever pass
        self.generation = 0  # passes of an earlier one must find their place again
        self.loops = 0  # over `epochs` or `steps`, under way
        self.turn = Turn()
        self.role = Role()
        self.ordinals = Ordinals()
        self.marks = Marks()  # from a checkpoint, for as long as they hold
        self.source_changes: dict[str, object] = {}  # of a mixture, since the restored state
        self._second: Pass | None = None  # a second pass that has delivered since `latest`

    @property
    def is_saved(self) -> bool:
        """Whether it is in the state of an open Run."""
        return self in self.feed.saved

    @property
    def in_pass(self) -> bool:
        """Whether its latest pass has batches and has not ended."""
        return self.latest is not None and self.latest.state in OPEN

    @property
    def open_epoch(self) -> int | None:
        """The epoch of `epochs` that the program is in, if any."""
        if self.loops:
            return self.turn.epoch
        return None

    def start(self) -> Place:
        """Return where a new pass begins. One that is within an epoch of `epochs` stays in it."""
        place = self.consumed
        if place.epoch == self.open_epoch:
            return place
        return place.onward()

    def place_after(self, walk: Pass) -> Place:
        """Return a pass's place. Batches that no step has followed do not count as trained on."""
        if walk.state in STEPPED or walk.in_steps:
            return walk.place()
        return walk.place()._replace(batches=self.consumed.batches)

    def delivered(self) -> Place:
        """Return the place after the last batch delivered, for the user's own `state_dict`."""
        walk = self.latest
        if self.consumed.epoch == self.marks.iteration:  # a rerun is to enter that epoch again
            return self.consumed
        if walk is None or walk.state in ENDED or walk.state is State.NEW:
            if self.turn.used:
                return self.consumed.onward()
            return self.start()
        is_over = walk.state is State.CONSUMED and self.open_epoch is None
        place = self.place_after(walk)
        if is_over or (walk.abandoned and walk.is_spent):
            return place.onward()
        return place

    def upcoming(self) -> Place:
        """Return the place of the next batch, for a peek."""
        walk = self.latest
        if walk is not None and self.in_pass and (not walk.abandoned or walk.is_spent):
            return walk.place().onward()
        return self.consumed.onward()

    def pass_at_work(self) -> Pass | None:
        """Return the pass that a step would follow now."""
        walk = self.latest
        second = self._second
        if second is None or walk is None:
            return second or walk
        if walk.state in PENDING or walk.in_steps:
            return walk
        return second

    def begin(self, make: Callable[[int, Place, bool, int], P], in_steps: bool = False) -> P:
        """Return a new pass. Within an epoch of a loop, a further one repeats that epoch."""
        if self.loops and not in_steps and self._is_second_pass():
            epoch = self.consumed.epoch if self.turn.epoch is None else self.turn.epoch
            start = Place(epoch, batches=self.consumed.batches)
            return make(self.seed, start, False, self.generation)
        self.leave_look()
        walk = make(self.seed, self.start(), True, self.generation)
        walk.in_steps = in_steps
        self._adopt(walk)
        return walk

    def _adopt(self, walk: Pass) -> None:
        self.latest = walk
        walk.cut = self.open_epoch not in (None, walk.epoch)  # a skip has left that epoch

    def _is_second_pass(self) -> bool:
        """Tell whether a new pass within a loop only reads again an epoch that is trained on."""
        if self.turn.epoch is None:
            return True
        if self.turn.used:
            # A rerun may have come back in at a look that only this rank makes before it trains.
            walk = self.latest
            is_look = walk is not None and not walk.followed and 0 < walk.ordinal < self.marks.entry
            return not (is_look and self.in_pass)
        walk = self.latest
        if walk is not None and walk.state is State.LOOKING and walk.delivered > 1:
            return self.consumed.offset == 0
        # A rerun that finds nothing left to train must still get the batches that it looks at.
        return self.consumed.at_end and self.ordinals.asked(self.feed) + 1 < self.marks.entry

    def leave_look(self) -> None:
        """Settle a pass from which no step has consumed, since another is to begin."""
        walk = self.latest
        if walk is None or walk.state is not State.LOOKING:
            return
        feed = self.feed
        self.role.note_new_pass(feed.run_steps, feed.round - walk.round)
        if self.role.recurs and feed.observer is None and feed.was_last(self):
            self._follow(walk)  # as with `next(iter(loader))` in every step
        elif walk.is_spent:
            self.consumed = self.place_after(walk)

    def request(self, walk: Pass) -> None:
        """Call this as a pass is asked for a batch. A Run may save, restore or exit here."""
        feed = self.feed
        if walk.generation != self.generation:
            self._relocate(walk)
        if not walk.ordinal:
            self.ordinals.number(walk, feed)
        elif walk.round != feed.round and (walk is not self.latest or walk.state is not _CONSUMED):
            self._go_on(walk)
        if feed.waiting and self.role.leads and walk.moves:
            feed.pass_over_looks(only_saved=walk.state is State.NEW)
        if feed.alert and feed.observer is not None:
            feed.observer.before_batch(self, walk)
            if walk.generation != self.generation:
                self._relocate(walk)

    def _relocate(self, walk: Pass) -> None:
        """Find the place of a pass that began before a restore, a skip or a new epoch."""
        walk.generation = self.generation
        saved = self.latest
        if saved is not None and saved.restored:
            began_there = walk.round_start[:2] == saved.round_start[:2]
            if not (saved.state is State.NEW and walk.state is State.LOOKING and began_there):
                walk.take_over(saved)
            self._adopt(walk)
        elif self._may_start_anew(walk):
            walk.take_over(Pass(self.seed, self.start(), True))
            self._adopt(walk)
        else:
            walk.moves = False

    def _may_start_anew(self, walk: Pass) -> bool:
        """Tell whether an outdated pass is to go on from the new position, and not as a look."""
        if walk.state is State.NEW:
            return walk.moves or not self.turn.used
        return walk.in_steps or (walk.moves and not self.loops)

    def _go_on(self, walk: Pass) -> None:
        """A pass that goes on after a step has fed that step, whatever came between."""
        if walk.state is State.NEW:
            return
        if not walk.moves and self.turn.used:
            self.turn.stepped_again = True
        else:
            self._follow(walk)

    def deliver(self, walk: Pass, reached: int) -> None:
        """Call this as a pass hands over the batch up to offset `reached`."""
        feed = self.feed
        walk.deliver(reached, feed.round)
        feed.shares.newest_pass = walk
        if walk.moves:
            self.latest = walk
            self._second = None
        else:
            self._second = walk
        if self not in feed.waiting:
            self.role.note_delivery(feed.run_steps)
            feed.note_delivery(self)

    def end(self, walk: Pass) -> None:
        """Call this as a pass finds no batch left."""
        if walk.moves and not walk.cut and walk.epoch >= self.consumed.epoch:
            self.consumed = self.place_after(walk)._replace(at_end=True)
            self.latest = walk
        elif walk.moves and walk.state in PENDING and walk is self.latest:  # a skip has cut it
            self.consumed = self.place_after(walk)
        self.turn.used |= walk.moves
        self.feed.busy = True
        walk.note(Event.END)
        doubts = self.feed.shares.doubts
        doubts.note_end(walk, self._may_be_kept(), self.feed.updates.thread)
        if not self.loops:
            doubts.note_possible_cycle(walk)
        if walk is self._second:
            self._second = None

    def _may_be_kept(self) -> bool:
        """Tell whether a pass with no step may have been read into a list to train on."""
        is_new = self.made_at == self.feed.clock
        return (is_new or self.role.trains or self.loops > 0) and records_gradients()

    def consume(self, alone: bool) -> None:
        """Mark its batches as trained on. `alone` says that no other loader fed the step."""
        walk = self.latest
        second = self._second
        self._second = None
        if second is None and walk is not None and walk.state in PENDING:
            self._follow(walk)
        elif walk is None:
            if second is not None:
                self._follow(second)
        elif second is not None and not (walk.state is State.DELIVERED or walk.in_steps):
            if walk.state in STEPPED:
                self.turn.stepped_again |= alone
            else:
                self._follow(second)  # the passes before it were the looks
        elif walk.state in PENDING or (self.loops and walk.state is State.READ):
            self._follow(walk)
        elif walk.state is State.READ:  # one step for a whole pass, or else after an evaluation
            walk.note(Event.STEP)
            self.ordinals.note_trained(walk, self.feed)

    def _follow(self, walk: Pass) -> None:
        """Count all that a pass has delivered as consumed, and move the position with it."""
        if not walk.followed:
            walk.followed = True
            walk.moves = True
            self.role.trains = True
            self.ordinals.note_trained(walk, self.feed)
            self.marks = self.marks._replace(iteration=None)
        walk.note(_STEP)
        self.latest = walk
        if PROBE is not None:
            delivery = walk.in_hand(asked=False)
            if delivery is not None and walk.is_exact:
                PROBE.consume(self, delivery.cuts.share(delivery.offset))
        self.consumed = walk.place()
        self.turn.used = True

    def pass_over(self) -> None:
        """Called when the batches delivered so far were only looked at."""
        self._second = None
        self.role.pass_over()
