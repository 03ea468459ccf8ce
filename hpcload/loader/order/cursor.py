"""How far a loader or sampler has come, and the stored form of that."""

from __future__ import annotations

import itertools
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from hpcload.errors import ArgumentError, ArgumentTypeError, integer
from hpcload.gate import Participant

# Version 1 fixes these keys, Permutation's order, and Rows.fingerprint. Version 2 adds the keys
# of `Planner.state`.
VERSION = 2
_MOST = 2**64 - 1


_serials = itertools.count(1)
_unstepped: weakref.WeakSet[Pass] = weakref.WeakSet()


def note_step() -> bool:
    """Tell the passes under way that a Run has taken a step, so they are for training.

    Return whether it was on the last batch of one.
    """
    if not _unstepped:
        return False
    passes = sorted(_unstepped, key=lambda each: each.serial)
    _unstepped.clear()
    for each in passes:
        each.note_step()
    return any(each.moves and each.stepped and each.spent and not each.ahead for each in passes)


class Pass:
    """One walk through an epoch, for as long as its `holder` lives.

    It moves the position of `cursor`, unless it has none. `within` is as in `Cursor`.
    """

    def __init__(
        self,
        cursor: Cursor | None,
        holder: object,
        seed: int,
        epoch: int,
        position: int,
        within: Any,
    ) -> None:
        self._cursor, self._holder = cursor, weakref.ref(holder)
        self.seed, self.epoch, self.position, self.within = seed, epoch, position, within
        self.serial = next(_serials)
        self.found = 0  # the cursor's position before this pass
        self.batches, self.stepped, self._at_end = 0, False, False
        self.ahead = False  # of training, as under a DataLoader that prefetches
        self.interrupted = False  # by preemption, so that it is to go on after a resume

    @property
    def dropped(self) -> bool:
        """Whether no more batches can be asked of it."""
        return self._holder() is None

    @property
    def moves(self) -> bool:
        """Whether it moves a cursor, as no peek and no second pass does."""
        return self._cursor is not None

    @property
    def used(self) -> bool:
        """Whether it has been more than a look at one batch."""
        return self.batches > 1 or self.stepped

    @property
    def spent(self) -> bool:
        """Whether it is over, though `zip` and counted `next` calls never ask past the end."""
        return self._at_end and (self.used or not self.batches)

    def plan(self, end: int) -> None:
        """Note where the epoch ends, since a restored one may have no batch left."""
        if self._cursor and self.position >= end:
            self._at_end = True
            self._cursor.follow(self)

    def advance(self, position: int, end: int) -> None:
        """Note that a batch has been delivered."""
        self.position, self._at_end = position, position == end
        self.batches += 1
        if self.batches == (1 if self._cursor else 2) or (self._at_end and self._cursor):
            _unstepped.add(self)
        if self._cursor:
            self._cursor.follow(self)

    def note_step(self) -> None:
        """Hear of a step of a Run."""
        if self._cursor and self._cursor.may_run_ahead and not self.stepped:
            self.ahead = self.batches > 1
        self.stepped = not self.dropped
        if self.stepped and self._cursor:
            self._cursor.trains = True
            self._cursor.follow(self)  # an evaluation may have come between
        elif self.stepped and not self._at_end:
            warnings.warn(
                "run.step() was called in a second pass within one epoch of loader.epochs(), which "
                "moves no saved position, so a resume would leave it out. Train in the first pass.",
                RuntimeWarning,
                stacklevel=4,
            )

    def finish(self) -> None:
        """Note that there is no batch left."""
        self._at_end = True
        _unstepped.discard(self)
        if self._cursor:
            self._cursor.finish(self.epoch)


class _Epochs:
    """Each `for` gets an iterator that ends with it, though a progress bar may keep this."""

    def __init__(
        self, epochs: Iterator[int], loop: Callable[[Iterator[int]], Iterator[int]]
    ) -> None:
        self._epochs, self._loop = epochs, loop

    def __iter__(self) -> Iterator[int]:
        return self._loop(self._epochs)

    def __next__(self) -> int:
        return next(self._epochs)


class Cursor(Participant):
    """An epoch and a position in it. `identity` is what a stored state must have in common."""

    may_run_ahead = False  # where other code loads the batches

    def __init__(self, seed: int, **identity: Any) -> None:
        self.seed, self.identity = integer("seed", seed, 0, _MOST), identity
        self.restores, self._epoch = 0, 0
        self.trains = False  # whether a Run has taken a step in one of its passes
        self.evaluates = False  # whether it has been given to `run.preemptible`
        self._start = 0  # where a pass begins: not 0 only in a restored epoch
        self._position = 0  # after the last batch delivered
        self._within: Any = None  # what else the position depends on, such as a user's order
        self._last: Pass | None = None  # that has moved the position in this epoch
        self._loops = 0  # over `epochs`, under way
        self._turn = 0  # the serial number at which their latest epoch began, or they ended
        self._finished: int | None = None  # the epoch that has been left in this iteration of them

    @property
    def epoch(self) -> int:
        """The epoch of the position. A pass that was dropped at its end has finished it."""
        if (last := self._last) and last.spent and last.dropped:
            self.finish(last.epoch)
        return self._epoch

    @property
    def place(self) -> tuple[int, int]:
        """The epoch, and the position in it after the last batch delivered."""
        return self.epoch, self._position

    @property
    def progress(self) -> object:
        """What changes when the training loop moves on, so that a resume would come this way."""
        leads = self.trains and (self._turn or not self.evaluates) and not self.run_finished
        return self._turn, self.place if leads else None

    @property
    def ahead_of_loop(self) -> bool:
        """Whether it has left the epoch that a loop over `epochs` is still in."""
        return self._loops > 0 and self._finished is not None

    def _finish_spent(self) -> None:
        if self._last and self._last.spent:
            self.finish(self._epoch)

    def note_preemption(self) -> None:
        """Hear that the program has been told to stop, and may leave its pass for that."""
        if self._last and not self._last.dropped:
            self._last.interrupted = True

    def before_save(self) -> None:
        """Go back before batches that were only looked at.

        Several batches without a step count as work, unless steps have come in other passes.
        """
        last = self._last
        if not last or not last.dropped or last.stepped or last.spent or last.interrupted:
            return
        if last.batches == 1 or self.trains:
            self._position, self._last = last.found, None

    def begin(self, holder: object) -> Pass:
        """Start a pass. Within `epochs`, a further one repeats the epoch and moves nothing."""
        last = self._last
        begun = last and last.used and (last.stepped or last.spent or not last.dropped)
        begun = last and begun and last.serial > self._turn
        if self._loops and (begun or self._finished is not None):
            number = self._epoch if self._finished is None else self._finished
            return Pass(None, holder, self.seed, number, 0, None)
        self._finish_spent()
        self.before_save()
        new = Pass(self, holder, self.seed, self._epoch, self._start, self._within)
        new.found, self._position = self._position, self._start
        return new

    def upcoming(self) -> Iterator[Pass]:
        """Yield where the next batch lies, and then where it does if that epoch has none left."""
        last, number = self._last, self._epoch
        position = last.position if last and (last.spent or not last.dropped) else self._start
        yield Pass(None, self, self.seed, number, position, self._within)
        yield Pass(None, self, self.seed, number + 1, 0, None)

    def follow(self, mover: Pass) -> None:
        """Go to where a pass stands, unless its epoch has been left for good."""
        if mover.epoch == self._epoch or (self._loops and mover.epoch == self._finished):
            self._epoch, self._position, self._within = mover.epoch, mover.position, mover.within
            self._last = mover

    def finish(self, epoch: int) -> None:
        """Move on, unless `epoch` has been left already."""
        if epoch == self._epoch:
            self._epoch, self._start, self._position, self._within = epoch + 1, 0, 0, None
            self._last, self._finished = None, epoch

    def epochs(self, n: int) -> Iterator[int]:
        """Return the epochs still to do below `n`, moving on after each."""
        return _Epochs(self._epochs(n), self._loop)

    def _epochs(self, n: int) -> Iterator[int]:
        n = integer("n", n)
        self._finish_spent()
        while (epoch := self._epoch) < n and not self.run_finished:
            self._finished, self._turn = None, next(_serials)
            yield epoch
            self.finish(epoch)
        self._turn = next(_serials)

    def _loop(self, epochs: Iterator[int]) -> Iterator[int]:
        self._loops += 1
        try:
            for epoch in epochs:  # noqa: UP028 - `yield from` would close them at a `break`
                yield epoch
        finally:
            self._loops -= 1

    def state(self) -> dict[str, Any]:
        """Return the stored form."""
        place = {"seed": self.seed, "epoch": self.epoch, "position": self._position}
        within = self._within if self._position else None
        return {"version": VERSION, **self.identity, **place, "within": within}

    def check(self, state: Mapping[str, Any]) -> None:
        """Refuse a state that is not of this data and this kind of order."""
        if not isinstance(state, Mapping):
            raise ArgumentTypeError(f"A loader state is a dict, not a {type(state).__name__}.")
        if state.get("version", VERSION) not in range(1, VERSION + 1):
            raise ArgumentError(
                f"The loader state has format version {state['version']!r}, and this hpcload "
                f"reads up to version {VERSION}. Upgrade hpcload."
            )
        if missing := [key for key in self.state() if key not in state]:
            raise ArgumentError(f"This is no loader state: it lacks {', '.join(missing)}.")
        for key, ours in self.identity.items():
            if state[key] != ours:
                other = "kind of order" if key == "shuffle" else "data set"
                raise ArgumentError(
                    f"The state is of another {other}: its {key} is {state[key]!r}, not {ours!r}."
                )
        integer("seed", state["seed"], 0, _MOST)
        integer("epoch", state["epoch"])
        most = 2**63 - 1 if state["within"] else self.identity["length"]
        integer("position", state["position"], 0, most)

    def restore(self, state: Mapping[str, Any]) -> None:
        """Go to a state that `check` has passed, taking its seed."""
        self.seed, self._epoch = int(state["seed"]), int(state["epoch"])
        self._start = self._position = int(state["position"])
        self._within, self._last, self._finished = state["within"], None, None
        self.restores += 1
