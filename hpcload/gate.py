"""The one gate that every save passes: may the state be saved now?"""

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
    """What has a say in saving. An object in a Run's state shows its own as `__participant__`."""

    def before_run(self) -> None:
        """Hear that a Run begins."""

    def after_restore(self) -> None:
        """Hear that a Run has restored its state."""

    def discard(self) -> None:
        """Drop what is half done, since a Run is about to take its steps back."""

    def at_boundary(self) -> bool:
        """Tell whether a checkpoint could hold all that this rank has done."""
        return True

    def before_save(self) -> None:
        """Make the state ready to be read. Collective."""


class JobWide(Participant):
    """Of a state that is the job's and no replica, once the ranks have `settle`d it."""

    def __init__(self, settle: Callable[[], None]) -> None:
        self._settle = settle

    def before_save(self) -> None:
        self._settle()


def participant_of(value: object) -> Participant | None:
    """Return the participant of an object in the state, if it has one."""
    found = getattr(value, "__participant__", None)
    return found if isinstance(found, Participant) else None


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
    """Asks those `found` in the state, and those that a world `watch`es wherever they are."""

    def __init__(self) -> None:
        self._watched: weakref.WeakValueDictionary[int, Participant] = weakref.WeakValueDictionary()
        self.final: Path | None = None  # the last save, if that was within a window
        self.unchecked = False  # whether something new has trained since a Run checked its state
        self.trainers: weakref.WeakSet[object] = weakref.WeakSet()  # all that call `on_training`
        # Of each trainer, the options that take its gradients for those of the whole model.
        self.model_wide = weakref.WeakKeyDictionary[object, list[str]]()
        self.on_training: Callable[[object], None] = _ignore  # an open Run's listener
        # Raises if a file has changed that this rank has read since a `time.monotonic_ns()`.
        self.check_reads: Callable[[int], None] = _no_reads
        self._numbers = itertools.count()
        self.context: Context | None = None  # see `gate_of`

    def of_parts(self) -> list[tuple[Channel, "Gate"]]:
        """Return the gates of the world's parts, at any depth, each with its channel."""
        parts = [] if self.context is None else self.context.family()[1:]
        return [(each.channel, each.attribute(Gate)) for each in parts]

    def family(self) -> list["Gate"]:
        """Return this gate and those of the world's parts."""
        return [self, *(gate for _, gate in self.of_parts())]

    def _everyone(self) -> list[Participant]:
        return [each for gate in self.family() for each in gate._watched.values()]  # noqa: SLF001

    def watch(self, participant: Participant) -> None:
        """Ask `participant` for as long as it lives. All ranks watch theirs in the same order."""
        self._watched[next(self._numbers)] = participant

    def before_run(self) -> None:
        """Tell them that a Run begins."""
        for each in self._everyone():
            each.before_run()

    def after_restore(self) -> None:
        """Tell them that a Run has restored its state."""
        for each in self._everyone():
            each.after_restore()

    def discard(self) -> None:
        """Have them drop what is half done."""
        for each in self._everyone():
            each.discard()

    def is_open(self, channel: Channel, found: Iterable[Participant], collect: bool) -> bool:
        """Tell whether all are at a boundary on all ranks. Collective.

        One that was dropped may live on in a reference cycle. `collect` takes the time to see that.
        """
        ready = all(each.at_boundary() for each in found)
        if ready and collect and not self._at_boundary():
            gc.collect()
        return bool(channel.agree(_WHAT, ready and self._at_boundary())[0])

    def _at_boundary(self) -> bool:
        return all(each.at_boundary() for each in self._everyone())

    def before_save(self, channel: Channel, found: Iterable[Participant]) -> None:
        """Have them make ready. Collective."""
        watched = dict(self._watched)  # ranks may differ in which the collector has freed
        everywhere: set[int] = channel.merge(_WHAT, set(watched), set.intersection)
        for each in dict.fromkeys([*found, *map(watched.__getitem__, sorted(everywhere))]):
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
