"""Give each rank its own random numbers while it trains on a batch.

From a training batch's delivery to its last step, the global generators are reseeded from their
common states, the batch's position and the rank. The common streams stand still meanwhile. So a
checkpoint needs only those, and resumes on any number of ranks.

`loader.position.randomness` reports the batches to `STREAMS`, on more than one rank only.
`DistributedOptimizer` and `Gradients` report their updates, and the loaders' `Feed` reports
`run.step`. Nothing here communicates.
"""

import contextlib
import dataclasses
import gc
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from hpcload.streams.cadence import Cadence
from hpcload.streams.swap import Swap

T = TypeVar("T")
Place = tuple[int, int]  # an epoch, and an offset in it
_SALT = 2**62 - 1
_NOWHERE = (-1, 0)


class RankStreams:
    """Loaders, optimizers and the Run call it, on the thread of the steps. Not thread-safe.

    A *trainer* is an optimizer or a `Gradients`. A *look* is a pass over a loader that does not
    train, such as a peek or an evaluation. Any object can identify a pass.
    """

    def __init__(self) -> None:
        self.batches_in_hand = 0  # since the last step, or the last request to the same pass
        self._swap = Swap()
        self._is_own = False
        self._is_paused = False
        self._is_watching = False  # draws on a batch that did not look like one for training
        self._is_evaluating = False  # from the second batch of a look to its end
        self._pass: object = None  # that delivered the current training batch, if there is one
        self._rank = 0
        self._salt = 0
        self._entries = 0  # into own streams, for this batch
        self._is_sparse = False  # whether a rank may have no row of the batch
        self._place = _NOWHERE
        self._last_stepped = _NOWHERE
        self._laps = 0  # how often the batches of the steps have gone back to an earlier place
        self._cadence = Cadence()
        self._was_updated = False  # since the batch's delivery, or the last `run.step`
        self._zeroes_first = False  # whether `zero_grad` came before the batch's first step
        self._trainers: weakref.WeakSet[object] = weakref.WeakSet()
        self._new_trainers: weakref.WeakSet[object] = weakref.WeakSet()
        self._has_collected = False  # since the trainers last changed or stepped

    # Trainers

    def add_trainer(self, trainer: object) -> None:
        """Register a new trainer. Batches that were delivered before are not for it."""
        self.abandon()
        if self._cadence.is_known:
            self._new_trainers.clear()
        self._cadence = Cadence()
        self._last_stepped = _NOWHERE
        self._laps = 0
        self._trainers.add(trainer)
        self._new_trainers.add(trainer)
        self._has_collected = False

    def remove_trainer(self, trainer: object) -> None:
        """Unregister a trainer that has been closed."""
        self.abandon()
        self._trainers.discard(trainer)
        self._new_trainers.discard(trainer)

    def _count(self, trainers: weakref.WeakSet[object]) -> int:
        if trainers and not self._has_collected:
            gc.collect()  # one that was dropped may live on in a reference cycle
            self._has_collected = True
        return len(trainers)

    def _guess(self, cadence: Cadence) -> None:
        """Expect a step of each new trainer on the first batch."""
        if not cadence.most_updates and len(self._new_trainers) > 1:
            cadence.most_updates = self._count(self._new_trainers)
        cadence.most_updates = max(cadence.most_updates, 1)

    def awaits_first_batch(self) -> bool:
        """Tell whether a trainer has been made that has not yet had a batch."""
        cadence = self._cadence
        has_stepped = cadence.is_known or cadence.updates > 0
        return not has_stepped and self._count(self._new_trainers) > 0

    def has_trainer(self) -> bool:
        """Tell whether any trainer is alive."""
        return self._count(self._trainers) > 0

    # Loaders

    def before_request(self, pass_: object) -> None:
        """Give a loader the common streams, for its sampler and for a checkpoint."""
        if pass_ is self._pass:
            self._leave_look()
            self._leave()
            self._end_batch()
            self.batches_in_hand = 0
        elif self._is_own:
            self._swap.pause()
            self._is_own = False
            self._is_paused = True

    def go_on(self) -> None:
        """Undo `before_request` for a request that was only a look."""
        if self._is_paused:
            self._swap.resume()
            self._is_paused = False
            self._is_own = True

    def begin_batch(self, pass_: object, place: Place, salt: int, rank: int, sparse: bool) -> None:
        """Give a training batch its own numbers. `salt` tells loaders apart."""
        if self._pass is not None:
            self._leave()
            self._end_batch()
        if not self._cadence.is_known:
            self._guess(self._cadence)
        self._pass = pass_
        self._place = place
        self._salt = hash((place, salt, self._laps + (place <= self._last_stepped)))
        self._rank = rank
        self._is_sparse = sparse
        self._entries = 0
        self.batches_in_hand += 1
        self._is_watching = False
        self._was_updated = False
        self._zeroes_first = False
        self._enter()

    def begin_look(self, sparse: bool) -> None:
        """Call at the first batch of a look, which gets the common streams."""
        self._leave_look()
        self._swap.mark()
        self._is_watching = True
        self._is_sparse = sparse

    def look_further(self) -> None:
        """Call at a look's later batches. Unlike a single peek, all ranks get that far."""
        if self._is_watching and not (self._is_own or self._is_paused):
            self._is_evaluating = True

    def _leave_look(self) -> None:
        """End an evaluation that the program has left by `break`."""
        if self._is_evaluating:
            self.end_look()

    def end_look(self) -> None:
        """Call when a look has ended, to make the ranks' streams equal again."""
        self._is_evaluating = False
        if self._is_watching and not self._is_own:
            self._swap.realign(always=False)

    def abandon(self) -> None:
        """Return to the common streams, since the program has left the batch unfinished."""
        self._leave_look()
        if self._is_own:
            self._swap.leave_unless_seeded()
        self._is_own = False
        self._is_paused = False
        self._is_watching = False
        self.batches_in_hand = 0
        self._end_batch()

    def _enter(self) -> None:
        self._entries += 1
        self._swap.enter(hash((self._salt, self._entries)) & _SALT, self._rank)
        self._is_own = True

    def _leave(self) -> None:
        if self._is_own:
            self._swap.leave()
        self._is_own = False
        self._is_paused = False

    def _end_batch(self) -> None:
        self._pass = None
        self._cadence.end_batch()

    # Steps

    def on_zero_grad(self) -> None:
        """Called by `zero_grad`. On the first batch, only this shows that another step begins."""
        cadence = self._cadence
        if cadence.is_known or self._pass is None:
            return
        if not cadence.updates:
            self._zeroes_first = True
        elif self._zeroes_first and not self._is_own:
            self._enter()

    def before_update(self) -> None:
        """Give an optimizer the common streams, since its draws change every replica."""
        self._step()
        self._was_updated = True
        if self._pass is not None:
            self._cadence.updates += 1

    def after_update(self) -> None:
        """Go back to own numbers if the batch is likely to have another step."""
        cadence = self._cadence
        if cadence.updates < cadence.most_updates and self._pass is not None:
            self._enter()

    def on_run_step(self) -> None:
        """Called by `run.step`, which is the step itself if no update has come before it."""
        cadence = self._cadence
        if not self._was_updated:
            self._step()
        self._was_updated = False
        if self._pass is None:
            return
        cadence.run_steps += 1
        if cadence.run_steps >= cadence.most_run_steps:
            self._leave()

    def _step(self) -> None:
        has_batch = self._pass is not None
        self._is_evaluating = False
        if self._is_own or self._is_paused:
            self._leave()
        elif has_batch or self._is_watching:  # nothing foretold this step
            self._swap.realign(always=self._is_sparse)
        self._is_watching = False
        self._has_collected = False
        self.batches_in_hand = 0
        if has_batch and not (self._cadence.updates or self._cadence.run_steps):
            self._laps += self._place <= self._last_stepped
            self._last_stepped = self._place

    def owning(self, closure: Callable[[], T]) -> Callable[[], T]:
        """Return an optimizer's closure such that each call of it gets own numbers."""
        if self._pass is None:
            return closure

        def call() -> T:
            self._enter()
            try:
                return closure()
            finally:
                self._leave()

        return call

    # Checkpoints

    @contextlib.contextmanager
    def common(self) -> Iterator[None]:
        """Have the generators in their common states within the block."""
        was_own = self._is_own
        if was_own:
            self._swap.pause()
        try:
            yield
        finally:
            if was_own:
                self._swap.resume()

    def state(self) -> dict[str, Any]:
        """Return what the numbers of later batches depend on, beside the common states."""
        cadence = dataclasses.replace(self._cadence)
        cadence.end_batch()
        if not cadence.is_known:
            self._guess(cadence)
        place = list(self._last_stepped)
        return {"laps": self._laps, "place": place, "cadence": dataclasses.asdict(cadence)}

    def restore(self, saved: Mapping[str, Any] | None) -> None:
        """Undo `state`, before the common states are set. Older checkpoints have none."""
        self._leave()
        self._pass = None
        self._is_watching = False
        self._is_evaluating = False
        self._laps = 0
        self._last_stepped = _NOWHERE
        self._cadence = Cadence()
        if saved:
            self._laps = saved["laps"]
            self._last_stepped = saved["place"][0], saved["place"][1]
            self._cadence = Cadence(**saved["cadence"])


STREAMS = RankStreams()  # one for all worlds, as the generators are
