"""One pass over an epoch, its states, and the table of their transitions.

`Position.begin` makes a `Pass` for each `iter(loader)`. The iterator plans it, which sets its `end`
and `stride`, and the position reports the events to it.
"""

from __future__ import annotations

import enum
import threading
from typing import Any, NamedTuple

from hpcload.loader.position.delivery import Delivery


class Place(NamedTuple):
    """A point between two global batches."""

    epoch: int
    offset: int = 0
    within: Any = None  # what else the offset depends on, such as a user's order
    batches: int = 0  # trained on before it, in all epochs
    at_end: bool = False

    def onward(self) -> Place:
        """Return where the next batch lies, which after an epoch's last is in the next epoch."""
        if self.at_end:
            return self.next_epoch()
        return self

    def next_epoch(self) -> Place:
        """Return the start of the next epoch."""
        return Place(self.epoch + 1, batches=self.batches)


class State(enum.IntEnum):
    """What a pass has done. Checkpoints store these numbers."""

    NEW = 0  # it has delivered no batch
    LOOKING = 1  # it has delivered batches, and no step has followed any
    CONSUMED = 2  # a step has followed every batch that it has delivered
    DELIVERED = 3  # steps have followed its batches, but not yet the latest
    READ = 4  # it has ended, with no step
    TRAINED = 5  # it has ended, with steps


class Event(enum.IntEnum):
    """What happens to a pass."""

    DELIVER = 0
    STEP = 1
    END = 2


TRANSITIONS = {
    # A state, and the next one after DELIVER, STEP and END.
    State.NEW: (State.LOOKING, State.NEW, State.READ),
    State.LOOKING: (State.LOOKING, State.CONSUMED, State.READ),
    State.CONSUMED: (State.DELIVERED, State.CONSUMED, State.TRAINED),
    State.DELIVERED: (State.DELIVERED, State.CONSUMED, State.TRAINED),
    State.READ: (State.LOOKING, State.TRAINED, State.READ),
    State.TRAINED: (State.DELIVERED, State.TRAINED, State.TRAINED),
}
ENDED = frozenset({State.READ, State.TRAINED})
PENDING = frozenset({State.LOOKING, State.DELIVERED})
OPEN = PENDING | {State.CONSUMED}
STEPPED = frozenset({State.CONSUMED, State.DELIVERED, State.TRAINED})
_DELIVER = int(Event.DELIVER)
_make = tuple.__new__  # for every batch: it takes half as long as calling the class


class Pass:
    """One walk through an epoch. Only the thread that iterates it may use it.

    One that `moves` is followed by its loader's position. Any other is a peek or a second pass.
    """

    cut = False  # it must end at the next request, short of the epoch's end
    abandoned = False  # its iterator is gone, which only `peek`, `state_dict` and refusals heed
    is_weighed = False  # a gradient has taken its weight from it
    is_read_ahead = False  # the first of those came only after a further batch
    is_looped_over = False  # its iterator was kept until then, unlike in `next(iter(loader))`
    was_uneven = False  # a batch that was read ahead did not divide evenly among the ranks
    is_work = False  # its batches count as done without a step, as in inference
    restored = False  # it stands in for the pass that a checkpoint has under way
    followed = False  # a step has followed it in this job
    in_steps = False  # it serves `loader.steps`
    ordinal = 0  # among its loader's passes in this epoch of a loop, or else in this job
    lead_in = 0  # likewise, among those since the last step

    def __init__(self, seed: int, start: Place, moves: bool, generation: int = 0) -> None:
        self.seed = seed
        self.moves = moves
        self.generation = generation
        self.state = State.NEW
        self.thread = threading.get_ident()
        self.token = object()  # stands for it where its epoch must not be kept alive
        self.round = -1  # the feed's, at its latest delivery
        self.delivered = 0
        self.jump(start)
        self.round_start = start  # before the batches of that round

    def jump(self, place: Place) -> None:
        """Go on from `place`. The iterator must plan again, and set `end` and `stride`."""
        self.epoch = place.epoch
        self.position = place.offset
        self.within = place.within
        self.batches = place.batches
        self.end = place.offset if place.at_end else -1
        self.stride = 1
        self.planned = False
        self.delivery: Delivery | None = None  # the latest
        self.first: Delivery | None = None  # once there is a later one

    def place(self) -> Place:
        """Return the place after the last batch that the loop has taken."""
        at_end = 0 <= self.end <= self.position
        return _make(Place, (self.epoch, self.position, self.within, self.batches, at_end))

    def in_hand(self, asked: bool) -> Delivery | None:
        """Return the batch that the loop has. `asked` says that the program has worked on it."""
        if self.state in OPEN:
            return self.delivery
        return None

    @property
    def runs_ahead(self) -> bool:
        """Whether it is asked for batches before the loop takes them."""
        return False

    @property
    def is_exact(self) -> bool:
        """Whether `place` is known for certain."""
        return True

    @property
    def batches_left(self) -> int:
        """How many more batches the loop will take from it, once it has been planned."""
        if self.cut:
            return 0
        return max(-(-(self.end - self.place().offset) // self.stride), 0)

    @property
    def is_spent(self) -> bool:
        """Whether it is over, though `zip` and counted `next` calls never ask past the end."""
        return self.place().at_end and (self.delivered > 1 or self.state in STEPPED)

    def take_over(self, other: Pass) -> None:
        """Go on as `other` would."""
        self.jump(other.place())
        self.seed = other.seed
        self.state = other.state
        self.round = other.round
        self.round_start = other.round_start
        self.moves = True
        self.cut = False

    def deliver(self, reached: int, round_: int) -> None:
        """Note that the batch up to offset `reached` has been handed over."""
        if round_ != self.round:
            self.round = round_
            start = (self.epoch, self.position, self.within, self.batches, False)
            self.round_start = _make(Place, start)
        if self.first is None and self.delivery is not None:
            self.first = self.delivery
            self.first.whole()  # while its assignment is at hand
        self.position = reached
        self.batches += 1
        self.delivered += 1
        self.state = TRANSITIONS[self.state][_DELIVER]

    def note(self, event: Event) -> None:
        """Take the transition for a step or for the end."""
        self.state = TRANSITIONS[self.state][event]
