"""The loops over a loader: by epochs, and by steps.

`Loader.epochs`, `Loader.steps` and `Sampler.epochs` return these loops, which run on the program's
thread. Before a turn they ask the Run, if one is open, which may save or restore there.
"""

from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

from hpcload.errors import ArgumentError, HpcloadError, integer
from hpcload.loader.position import randomness
from hpcload.loader.position.feed import LoopKind
from hpcload.loader.position.passes import PENDING, Event, Place
from hpcload.loader.position.position import Position, Turn
from hpcload.loader.position.stored import Marks
from hpcload.probe.probe import PROBE

T = TypeVar("T")
_END = object()


class Loop(Generic[T]):
    """Each `for` gets an iterator that ends with it, though a progress bar may keep this."""

    def __init__(self, position: Position, kind: LoopKind, items: Iterator[T]) -> None:
        self._position = position
        self._kind = kind
        self._items = items

    def __iter__(self) -> Iterator[T]:
        position = self._position
        position.loops += 1
        if self._kind == "steps":
            position.turn = Turn()
        try:
            for item in self._items:  # noqa: UP028 - `yield from` would close them at a `break`
                yield item
        finally:
            position.loops -= 1
            position.turn.left_in_round = position.feed.round

    def __next__(self) -> T:
        return next(self._items)


def epochs(position: Position, n: int) -> Iterator[int]:
    """Return the epochs still to do below `n`, moving on after each."""
    return Loop(position, "epochs", _epochs(position, integer("n", n)))


def steps(position: Position, n: int, begin: Callable[[], Iterator[T]]) -> Iterator[T]:
    """Return the batches still to train on until there are `n`. `begin` starts a pass."""
    return Loop(position, "steps", _steps(position, integer("n", n), begin))


def has_more(position: Position, kind: LoopKind, n: int) -> bool:
    """Tell whether `epochs(n)` or `steps(n)` has anything left."""
    if kind == "steps":
        return position.consumed.batches < n
    return _next_epoch(position) < n


def _next_epoch(position: Position) -> int:
    resumed = position.marks.iteration
    return position.consumed.onward().epoch if resumed is None else resumed


def _begin_epoch(position: Position, n: int) -> int | None:
    """Return the epoch to yield next, or None. One that a checkpoint was in goes on in any case."""
    is_new = position.marks.iteration is None
    if is_new:
        position.leave_look()
    epoch = _next_epoch(position)
    if epoch >= n or (is_new and _finished(position)):
        return None
    if is_new:
        position.consumed = position.consumed.onward()
    position.marks = position.marks._replace(iteration=None)
    position.turn = Turn(epoch)
    position.generation += 1
    position.latest = None
    position.feed.epochs_begun += 1
    return epoch


def end_epoch(position: Position, epoch: int) -> None:
    """Leave an epoch of `epochs`, and skip what is left of it."""
    if position.consumed.epoch == epoch:
        position.consumed = position.consumed.next_epoch()
    position.turn = Turn()
    position.latest = None
    position.marks = Marks()
    position.feed.pass_over(position)
    position.feed.pass_over_looks()
    randomness.leave_loop(position)


def set_epoch(position: Position, epoch: int) -> None:
    """Go to the start of an epoch, unless that is the present one."""
    place = position.delivered()
    if epoch in (place.epoch, position.open_epoch):
        return
    if position.loops or (position.is_saved and epoch < place.epoch):
        raise ArgumentError(
            f"set_epoch({epoch}) would take the loader out of epoch {place.epoch}, where its loop "
            "or a Run has put it. Leave the call out, and loop over loader.epochs(n)."
        )
    move(position, Place(epoch, batches=place.batches))


def move(position: Position, place: Place) -> None:
    """Put a position that is in no loop at `place`, whatever its passes have delivered."""
    position.consumed = place
    position.generation += 1
    position.latest = None
    position.marks = Marks()
    position.feed.pass_over(position)


def _take(position: Position) -> None:
    """Count the batch delivered as trained on, whether or not a step has followed it."""
    walk = position.latest
    if walk is not None and walk.state in PENDING:
        walk.note(Event.STEP)
        position.consumed = walk.place()


def _may_go_on(position: Position, kind: LoopKind, n: int, first: bool) -> bool:
    observer = position.feed.observer
    return observer is None or observer.before_turn(position, kind, n, first)


def _finished(position: Position) -> bool:
    feed = position.feed
    return feed.observer is not None and feed.observer.finished and position.is_saved


def _run_out(position: Position) -> None:
    if PROBE is not None:
        PROBE.run_out(position)
    if position.feed.observer is not None:
        position.feed.observer.after_loop(position)


def _epochs(position: Position, n: int) -> Iterator[int]:
    first = True
    while _may_go_on(position, "epochs", n, first):
        first = False
        epoch = _begin_epoch(position, n)
        if epoch is None:
            break
        yield epoch
        end_epoch(position, epoch)
    _run_out(position)


def _steps(position: Position, n: int, begin: Callable[[], Iterator[T]]) -> Iterator[T]:
    batches: Iterator[T] | None = None
    position.feed.pass_over_looks()
    going = _may_go_on(position, "steps", n, True)
    while going and position.consumed.batches < n and not _finished(position):
        batch: Any = _END if batches is None else next(batches, _END)
        if batch is _END:
            batches, batch = _next_pass(begin)
        yield batch
        _take(position)
        if position.feed.alert:
            going = _may_go_on(position, "steps", n, False)
    if position.latest is not None and position.latest.in_steps:
        position.latest = None
    randomness.leave_loop(position)
    _run_out(position)


def _next_pass(begin: Callable[[], Iterator[T]]) -> tuple[Iterator[T], T]:
    for _ in range(2):  # a restored epoch may have no batch left
        batches = begin()
        for batch in batches:
            return batches, batch
    raise HpcloadError(
        "The loader has no batch to step on: its epochs are empty. Give it more samples, a smaller "
        "batch, or drop_last=False."
    )
