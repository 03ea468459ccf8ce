"""Switch the global random generators between states common to all ranks and a rank's own.

A *stream* is one global generator, such as Python's or NumPy's. Its *common* state is the one that
it has between training batches, and that a checkpoint saves. A *key* is a 32-bit seed.

Methods marked `no_draw` set states, which `watching` must not take for draws by the program.
"""

from typing import Any

from hpcload.streams.libraries import Libraries, Stream
from hpcload.streams.watching import no_draw

_RANK_STRIDE = 0x9E3779B9  # odd, so its multiples differ modulo 2**32 and no ranks share a key
_KEY_MASK = 2**32 - 1
_REALIGN_SALT = 2**63  # above every salt that `enter` is given


class Swap:
    """Keeps the common states while a rank draws its own numbers.

    Only `RankStreams` calls it, on the training thread: `enter` when a training batch is delivered,
    `leave` after its step, and `pause` and `resume` around what needs the common states in between,
    such as a checkpoint.
    """

    def __init__(self) -> None:
        self._libraries = Libraries()
        self._common: list[tuple[Stream, Any]] = []
        self._keys: list[int] = []
        self._paused: list[tuple[Stream, Any]] = []

    def _states(self) -> list[tuple[Stream, Any]]:
        return [(each, each.get()) for each in self._libraries.streams()]

    def mark(self) -> None:
        """Save the generators' present states as the common ones."""
        self._common = self._states()

    @no_draw
    def enter(self, salt: int, rank: int) -> None:
        """Save the common states, and seed each generator from its state, `salt` and `rank`.

        The caller derives `salt` from the batch's position, so that each batch has new numbers.
        """
        self._common = self._states()
        self._keys = []
        offset = rank * _RANK_STRIDE
        for stream, state in self._common:
            key = (stream.digest(state, salt + len(self._keys)) + offset) & _KEY_MASK
            stream.seed(key)
            self._keys.append(key)

    @no_draw
    def leave(self) -> None:
        """Go back to the common states."""
        for stream, state in self._common:
            stream.set(state)

    @no_draw
    def leave_unless_seeded(self) -> None:
        """Like `leave`, but skip generators that the program has seeded or set since `enter`."""
        for (stream, state), key in zip(self._common, self._keys, strict=False):
            if stream.follows(key):
                stream.set(state)

    def pause(self) -> None:
        """Go back to the common states until `resume`."""
        self._paused = self._states()
        self.leave()

    @no_draw
    def resume(self) -> None:
        """Save the common states again, and restore the rank's own from before `pause`."""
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
            marked = stream.digest(state, _REALIGN_SALT + number)
            if always or stream.digest(stream.get(), _REALIGN_SALT + number) != marked:
                stream.seed(marked & _KEY_MASK)
        self.mark()
