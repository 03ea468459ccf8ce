"""Batches between which the ranks may agree to stop."""

from collections.abc import Callable, Iterator
from typing import Any

from hpcload.comm.channel import Channel

WHAT = "a pass over run.preemptible()"
_END = object()


class Preemptible:
    """`look` gives this rank's reason to stop, if any, and all ranks then call `stop` with it."""

    def __init__(
        self, channel: Channel, batches: Any, look: Callable[[], str], stop: Callable[[str], None]
    ) -> None:
        self._channel, self._batches, self._look, self._stop = channel, batches, look, stop

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[Any]:
        channel, batches, told = self._channel, iter(self._batches), False
        while True:
            more = (batch := next(batches, _END)) is not _END
            reason = self._look()
            # A rank that has run out keeps answering, since the others may have more batches.
            if not channel.agree(WHAT, more and (told or not reason))[0]:
                if not channel.agree(WHAT, more)[1]:
                    return
                if not told and (reason := channel.merge(WHAT, reason, max)):
                    told = True
                    self._stop(reason)
            if more:
                yield batch
