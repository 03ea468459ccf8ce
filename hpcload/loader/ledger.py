"""The samples that a loader has left out, on which all ranks agree before each delivery.

So every rank knows the true size of a global batch before it weights anything by that. What has
only been prefetched is not counted.
"""

import threading
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import numpy as np

from hpcload.comm.abort import say
from hpcload.comm.call import Call
from hpcload.comm.channel import Channel, shared_by_all
from hpcload.errors import ArgumentError, DataError, integer, printable
from hpcload.loader.assignment.epoch import Epoch
from hpcload.loader.assignment.thinned import Thinned
from hpcload.loader.batches.faults import BadSample
from hpcload.loader.batches.tolerant import Short
from hpcload.store.rows import Blend

WHAT = "next(loader), which skip_bad makes collective"
_KEY = "skipped"

Record = dict[str, Any]
_Place = tuple[str, int]  # a mixture's source, or "", and a row of that


class SkipLog:
    """An open Run listens here. It hears of a sample each time that one is left out."""

    def __init__(self) -> None:
        self.listener: Callable[[Record], None] | None = None


class Ledger:
    """Equal on all ranks. `name` tells this loader's data from another's, in the run's events."""

    def __init__(
        self, channel: Channel, limit: int, blend: Blend | None, name: str, log: SkipLog
    ) -> None:
        self._channel = channel
        self._limit = limit
        self._blend = blend
        self._name = name
        self._log = log
        # Or one rank's validation batch would pass for the others' training batch.
        self._call = Call(WHAT, {"data": name})
        self._skipped: set[_Place] = set()
        self._printed: set[_Place] = set()  # on standard error, which no restore takes back
        self._thread = threading.get_ident()

    def check_thread(self) -> None:
        """Refuse a thread that must make no collective call."""
        if self._channel.size > 1 and threading.get_ident() != self._thread:
            raise ArgumentError(
                "With skip_bad, the ranks agree on each batch, so only the thread that made the "
                "loader may iterate it. It prefetches by itself."
            )

    def fail(self, error: Exception) -> NoReturn:
        """Raise on all ranks, in place of `settle`, that this one has no batch."""
        if self._channel.size > 1:
            self._channel.fail(WHAT, error)
        raise error

    def settle(self, made: Any, epoch: Epoch, position: int) -> tuple[Any, Epoch]:
        """Return a batch, and its step without any rank's bad samples. Collective.

        Past the limit it raises DataError on all ranks, and counts nothing.
        """
        batch = made
        bad: list[BadSample] = []
        kept = None
        if type(made) is Short:
            batch, kept, bad = made
        if self._channel.size > 1:
            _, most_bad = self._channel.synchronize(self._call, len(bad))
            if not most_bad:
                return batch, epoch
            bad = [each for ranks in self._channel.gather(WHAT, bad) for each in ranks]
        if not bad:
            return batch, epoch
        self._count(sorted(bad, key=lambda each: (each.sample, each.cause)))
        if kept is None:
            kept = np.ones(epoch.rows(position), bool)
        return batch, Thinned(epoch, kept, len(bad))

    def _place(self, sample: int) -> _Place:
        """A mixture's samples go by their source, since a resume may add or reorder those."""
        if self._blend is not None:
            for name, source in zip(self._blend.names, self._blend.sources, strict=True):
                if sample < len(source):
                    return name, sample
                sample -= len(source)
        return "", sample

    def _describe(self, bad: BadSample) -> str:
        source, row = self._place(bad.sample)
        text = f"sample {row}"
        if source:
            text += f" of source {source!r}"
        if bad.file is not None:
            text += f" ({bad.file})"
        return printable(f"{text}: {bad.cause}")

    def _count(self, bad: list[BadSample]) -> None:
        new = {self._place(each.sample): each for each in bad}
        new = {place: each for place, each in new.items() if place not in self._skipped}
        count = len(self._skipped) + len(new)
        if count > self._limit:
            last = [*bad, *new.values()][-1]
            text = (
                f"{count:,} different samples have failed, and skip_bad={self._limit} allows no "
                f"more. Run again with a larger skip_bad, which a resume accepts. The last is "
                f"{self._describe(last)}"
            )
            raise shared_by_all(DataError(text))
        for each in bad:
            self._skipped.add(self._place(each.sample))
            if self._channel.rank == 0:
                self._report(each)

    def _report(self, bad: BadSample) -> None:
        place = self._place(bad.sample)
        if place not in self._printed:
            self._printed.add(place)
            tally = f"{len(self._skipped):,} of skip_bad={self._limit}"
            say(f"left out ({tally}) {self._describe(bad)}")
        if self._log.listener is not None:
            source, row = place
            data = "" if source else self._name
            self._log.listener({**bad._asdict(), "sample": row, "source": source, "data": data})

    def state(self) -> dict[str, Any]:
        """Return what it adds to the loader's state, which is nothing while no sample is bad."""
        rows: dict[str, list[int]] = {}
        for source, row in sorted(self._skipped):
            rows.setdefault(source, []).append(row)
        if not rows:
            return {}
        return {_KEY: [[source, each] for source, each in rows.items()]}

    def restore(self, state: Mapping[str, Any], renamed: Mapping[str, str]) -> None:
        """Undo `state`, whatever the limit was then. `renamed` has the new names of sources."""
        self._skipped = {
            (renamed.get(source, str(source)), integer(_KEY, row))
            for source, rows in state.get(_KEY, ())
            for row in rows
        }
        self._printed |= self._skipped
