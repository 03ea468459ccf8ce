"""Put other streams in the place of the global generators' common ones, and those back."""

from typing import Any

from hpcload.streams.libraries import Libraries, Stream
from hpcload.streams.watching import no_draw

_ODD = 0x9E3779B9  # no two of its multiples agree in the 32 bits of a key, so no two ranks do
_KEY = 2**32 - 1
_REALIGNED = 2**63  # a salt


class Swap:
    """Holds the common states from one `mark` to the next."""

    def __init__(self) -> None:
        self._libraries = Libraries()
        self._common: list[tuple[Stream, Any]] = []
        self._keys: list[int] = []
        self._paused: list[tuple[Stream, Any]] = []

    def _states(self) -> list[tuple[Stream, Any]]:
        return [(each, each.get()) for each in self._libraries.streams()]

    def mark(self) -> None:
        """Take the generators' present states for the common ones."""
        self._common = self._states()

    @no_draw
    def enter(self, salt: int, rank: int) -> None:
        """Mark, and then seed each generator from its own common state, `salt` and `rank`."""
        self._common = self._states()
        self._keys = []
        offset = rank * _ODD
        for stream, state in self._common:
            key = (stream.digest(state, salt + len(self._keys)) + offset) & _KEY
            stream.seed(key)
            self._keys.append(key)

    @no_draw
    def leave(self) -> None:
        """Go back to the common states."""
        for stream, state in self._common:
            stream.set(state)

    @no_draw
    def leave_unless_seeded(self) -> None:
        """Go back, but keep any seed that the program has given since `enter`."""
        for (stream, state), key in zip(self._common, self._keys, strict=False):
            if stream.follows(key):
                stream.set(state)

    def pause(self) -> None:
        """Go back to the common states until `resume`."""
        self._paused = self._states()
        self.leave()

    @no_draw
    def resume(self) -> None:
        """Mark, and go on from where `pause` was called."""
        self.mark()
        for stream, state in self._paused:
            stream.set(state)

    @no_draw
    def realign(self, always: bool) -> None:
        """Make the ranks alike again, after each has drawn its own amount since the mark.

        Going back would repeat those numbers, so each generator that has been drawn from gets a
        seed from its marked state. With `always` all do, since some rank may have drawn nothing.
        """
        for number, (stream, state) in enumerate(self._common):
            marked = stream.digest(state, _REALIGNED + number)
            if always or stream.digest(stream.get(), _REALIGNED + number) != marked:
                stream.seed(marked & _KEY)
        self.mark()
