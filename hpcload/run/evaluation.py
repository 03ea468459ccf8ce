"""Evaluations between whose batches the ranks may agree to stop.

A stop there saves nothing, since the state may hold half an evaluation's sums, or weights that
were swapped in for it. The rerun goes on from the newest checkpoint.

`run.preemptible` returns a `Preemptible`, which the program iterates on every rank.
"""

import time
from collections.abc import Iterator
from typing import Any

from hpcload.run.loop import Loop
from hpcload.run.saver import Saver

WHAT = "a pass over run.preemptible()"
_END = object()


class Evaluations:
    """Decides whether preemption may stop this job within an evaluation."""

    def __init__(self, saver: Saver, loop: Loop) -> None:
        self.channel = saver.channel
        self._saver = saver
        self._loop = loop
        self._began_at = saver.step
        self._last_at = 0

    def on_begin(self) -> None:
        """Call as an evaluation begins. Within an epoch, it plans a save just before the next."""
        step = self._saver.step
        period = step - self._last_at
        if period and self._loop.replay is None:
            self._last_at = step
            if self._loop.in_pass:
                self._saver.policy.plan(step + max(period - 1, 1))

    @property
    def may_stop(self) -> bool:
        """Whether stopping now keeps some of this job's progress. If not, reruns could loop."""
        saver = self._saver
        return saver.has_saved or saver.step == self._began_at or self._loop.replay is not None

    def reason_to_stop(self) -> str:
        """Return why this rank must stop, or an empty string."""
        preemption = self._saver.preemption
        if self.may_stop:
            return preemption.look(time.monotonic())
        return preemption.reason  # the time limit must allow for the whole evaluation

    def stop(self, reason: str) -> None:
        """Exit with status 75: now, or else at the next checkpoint. Collective."""
        self._saver.policy.stop(reason)
        if self.may_stop:
            self._saver.stop()
        self._loop.save_later()


class Preemptible:
    """Iterates over `batches`, and checks for preemption before each. Passes are collective."""

    def __init__(self, evaluations: Evaluations, batches: Any) -> None:
        self._evaluations = evaluations
        self._batches = batches

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[Any]:
        self._evaluations.on_begin()
        # Not lazily: a rerun must see the pass begin here, even if the program keeps it for later.
        return self._watch(iter(self._batches))

    def _watch(self, batches: Iterator[Any]) -> Iterator[Any]:
        evaluations = self._evaluations
        channel = evaluations.channel
        is_stopping = False
        while True:
            batch = next(batches, _END)
            more = batch is not _END
            reason = ""
            if not is_stopping:
                reason = evaluations.reason_to_stop()
            # A rank that has run out keeps answering, since the others may have more batches.
            if not channel.agree(WHAT, more and not reason)[0]:
                if not channel.agree(WHAT, more)[1]:
                    return
                reason = channel.merge(WHAT, reason, max)
                if reason:
                    is_stopping = True
                    evaluations.stop(reason)
            if more:
                yield batch
