"""Refuse a rank's own sum that a resume on another rank count has copied to every rank.

A checkpoint of one rank cannot show which values are per-rank. That shows only when they diverge
after the resume.

`Checkpointer` makes a `Copies` at such a resume. `Saver.check` runs its check at each save, and at
some steps.
"""

from typing import Any

from hpcload.checkpoint.fit import parts
from hpcload.checkpoint.state import State, contents_of
from hpcload.comm.channel import Channel, shared_by_all
from hpcload.errors import CheckpointError
from hpcload.gate import JobWide, participant_of
from hpcload.run import digests
from hpcload.trees import walk
from hpcload.trees.arrays import is_sharded

_WHAT = "checking the Run's state"


class Copies:
    """Make it before restoring what `savers` ranks have saved. Every method is collective."""

    def __init__(self, channel: Channel, state: State, savers: int) -> None:
        self._channel = channel
        self._state = state
        self._first = self._digests()
        self._copied: list[walk.Path] = []
        self._savers = savers

    def _is_settled(self, path: walk.Path, value: Any) -> bool:
        """Tell whether a resume has rules of its own for an array or an object."""
        state = self._state
        if path in state.first_streams or isinstance(participant_of(value), JobWide):
            return True
        if is_sharded(value):
            return True
        return any(each.owns(value) for each in state.frameworks.values())

    def _digests(self) -> digests.Digests:
        def unsettled(path: walk.Path, value: Any) -> Any:
            if self._is_settled(path, value):
                return None
            return value

        entries = walk.map_leaves(unsettled, self._state.declared(), parts)
        return digests.of_contents(contents_of(entries))

    def note_restore(self) -> None:
        """Note which values the checkpoint has given. A sum that is still 0 may be copied."""
        self._copied = digests.changed(self._first, self._digests())

    def check(self) -> None:
        """Raise `CheckpointError` on every rank if a value that was copied now differs."""
        mine = self._digests()
        first = self._channel.share(_WHAT, lambda: mine)
        diverged = {
            str(walk.name_of(path))
            for path in digests.changed(first, mine)
            if any(path[: len(each)] == each for each in self._copied)
        }
        diverged = self._channel.merge(_WHAT, diverged, set.union)
        if diverged:
            text = (
                f"{min(diverged)!r} differs between the ranks, so it is each rank's own, but all "
                f"{self._channel.size} have got the value that {self._savers} saved. A sum would "
                f"be counted too often. Resume on {self._savers}. To resume on any number, keep "
                "sums in a Metrics, and make other values equal on all ranks."
            )
            raise shared_by_all(CheckpointError(text))
