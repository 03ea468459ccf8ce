"""Decide whether a Run may save now, and let the objects that it trains with prepare for that.

It lies below the loader, the gradients and the Run, which all use it.
"""

import contextlib
import contextvars
import gc
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from hpcload.comm.channel import Channel
from hpcload.comm.context import Context

_WHAT = "saving a checkpoint"
_read: contextvars.ContextVar[list[object] | None] = contextvars.ContextVar("read", default=None)


class Participant:
    """The hooks by which an object takes part in a Run's saves and restores.

    An object in the Run's state exposes one as `__participant__`, and any other registers it with
    `Gate.watch`. The Run calls the hooks on its own thread, so they need not be thread-safe.
    """

    def before_run(self) -> None:
        """Prepare for a Run that is beginning. Only for those that the gate watches."""

    def after_restore(self) -> None:
        """Adapt to the state that a Run has restored. Only for those that the gate watches."""

    def discard(self) -> None:
        """Drop unfinished work, since a Run is about to roll back. Only for those watched."""

    def at_boundary(self) -> bool:
        """Tell whether a checkpoint taken now would hold all that this rank has done."""
        return True

    def before_save(self) -> None:
        """Make the state ready to be read. Collective."""


class JobWide(Participant):
    """For state that belongs to the whole job, such as a parameter server's, and is no replica.

    Every rank calls `settle` before a save, to complete its operations in flight.
    """

    def __init__(self, settle: Callable[[], None]) -> None:
        self._settle = settle

    def before_save(self) -> None:
        self._settle()


def participant_of(value: object) -> Participant | None:
    """Return the participant of an object in the state, if it has one."""
    found = getattr(value, "__participant__", None)
    if isinstance(found, Participant):
        return found
    return None


@contextlib.contextmanager
def reading() -> Iterator[list[object]]:
    """Mark a block that reads a Run's state, and list the objects that `note_read` in it.

    That finds a loader or an optimizer even within an object of the user's own.
    """
    found: list[object] = []
    outer = _read.get()
    token = _read.set(found)
    try:
        yield found
    finally:
        _read.reset(token)
        if outer is not None:
            outer += found


def note_read(value: object) -> bool:
    """Call this in a `state_dict`. Return whether that is being read for a Run's checkpoint."""
    found = _read.get()
    if found is not None:
        found.append(value)
    return found is not None


def _ignore(trainer: object) -> None:
    """Stand in for `Gate.on_training` while no Run is open."""


def _no_reads(since: int) -> None:
    """Stand in for `Gate.check_reads` until a store leaves its files on disk."""


class Gate:
    """A world's check before each save. For the main thread.

    It asks the participants that are `found` in the Run's state, and all that it `watch`es.
    """

    def __init__(self) -> None:
        self._watched: weakref.WeakValueDictionary[int, Participant] = weakref.WeakValueDictionary()
        self.final: Path | None = None  # the last save, if gradients were half accumulated at it
        self.unchecked = False  # whether something new has trained since a Run checked its state
        self.trainers: weakref.WeakSet[object] = weakref.WeakSet()  # all that call `on_training`
        # For each trainer, its options that assume that its gradients are the whole model's.
        self.model_wide = weakref.WeakKeyDictionary[object, list[str]]()
        self.on_training: Callable[[object], None] = _ignore  # an open Run's listener
        # Raises if a file has changed that this rank has read since a `time.monotonic_ns()`.
        self.check_reads: Callable[[int], None] = _no_reads
        self._numbers = itertools.count()
        self.context: Context | None = None  # see `gate_of`

    def of_parts(self) -> list[tuple[Channel, "Gate"]]:
        """Return the gates of the world's parts, at any depth, each with its channel."""
        if self.context is None:
            return []
        parts = self.context.family()[1:]
        return [(each.channel, each.attribute(Gate)) for each in parts]

    def family(self) -> list["Gate"]:
        """Return this gate and those of the world's parts."""
        return [self, *(gate for _, gate in self.of_parts())]

    def _participants(self) -> list[Participant]:
        return [each for gate in self.family() for each in gate._watched.values()]  # noqa: SLF001

    def watch(self, participant: Participant) -> None:
        """Register `participant`, by a weak reference. All ranks must do so in the same order."""
        self._watched[next(self._numbers)] = participant

    def before_run(self) -> None:
        """Notify the watched participants that a Run begins."""
        for each in self._participants():
            each.before_run()

    def after_restore(self) -> None:
        """Notify the watched participants that a Run has restored its state."""
        for each in self._participants():
            each.after_restore()

    def discard(self) -> None:
        """Make the watched participants drop their unfinished work."""
        for each in self._participants():
            each.discard()

    def is_open(self, channel: Channel, found: Iterable[Participant], collect: bool) -> bool:
        """Tell whether every participant is at a boundary, on all ranks. Collective.

        One that the program has dropped may live on in a reference cycle. With `collect`, the
        garbage collector runs before such a one can refuse.
        """
        ready = all(each.at_boundary() for each in found)
        if ready and collect and not self._at_boundary():
            gc.collect()
        all_ready, _ = channel.agree(_WHAT, ready and self._at_boundary())
        return bool(all_ready)

    def _at_boundary(self) -> bool:
        return all(each.at_boundary() for each in self._participants())

    def before_save(self, channel: Channel, found: Iterable[Participant]) -> None:
        """Call each participant's `before_save`, and check the files that were read. Collective."""
        watched = dict(self._watched)  # ranks may differ in which the collector has freed
        everywhere: set[int] = channel.merge(_WHAT, set(watched), set.intersection)
        on_all_ranks = [watched[number] for number in sorted(everywhere)]
        for each in dict.fromkeys([*found, *on_all_ranks]):  # each one once, in order
            each.before_save()
        with channel.together(_WHAT):
            self.check_reads(0)
            for part, gate in self.of_parts():
                gate.before_save(part, ())


def gate_of(context: Context) -> Gate:
    """Return a world's gate for a Run, so that it also asks what is in the world's parts."""
    gate = context.attribute(Gate)
    gate.context = context
    return gate
