"""What one rank has to tell all others at a step."""

from __future__ import annotations

import math
import time
from typing import NamedTuple

from hpcload.checkpoint.retention import Reason
from hpcload.run.live_changes import Request
from hpcload.run.saver import Saver

WHAT = "run.step"
_TICK = 1.0  # seconds between writes of the logs


class _News(NamedTuple):
    stop: str
    is_late: bool  # for a save by time
    must_save: bool
    tick: bool
    failed: bool
    must_check: bool
    changes: list[Request]

    def __or__(self, other: _News) -> _News:
        flags = (ours or theirs for ours, theirs in zip(self[:-1], other, strict=False))
        return _News(*flags, self.changes + other.changes)  # type: ignore[arg-type, call-arg]


class Messenger:
    """Shares signals, due saves and live changes. Rank 0 has news at `tick_at` at the latest."""

    def __init__(self, saver: Saver) -> None:
        self._saver = saver
        self.tick_at = time.monotonic() + _TICK if saver.channel.rank == 0 else math.inf

    def share(self, now: float, is_late: bool, must_check: bool) -> None:
        """Call this on all ranks when one has news, and act on it. Collective."""
        saver = self._saver
        changes = saver.changes
        policy = saver.policy
        tick = now > self.tick_at
        with saver.channel.together(WHAT):
            if tick:
                self.tick_at = now + _TICK
                changes.read_inbox(saver.step)
        mine = _News(
            saver.preemption.reason,
            is_late,
            changes.from_outside,
            tick,
            saver.checkpointer.failed,
            must_check,
            changes.pending,
        )
        news = saver.channel.merge(WHAT, mine, _News.__or__)
        if news.stop:
            policy.stop(news.stop)
        if news.is_late:
            policy.owe(Reason.TIMED if policy.interval.automatic else Reason.ASKED)
        if news.must_save:
            policy.owe(Reason.TIMED)
        if news.failed:
            saver.checkpointer.wait()
        if news.must_check:
            saver.check()
        changes.apply(saver.step, news.changes)
        if news.tick:
            saver.monitor.flush(saver.step, saver.loaders.epoch)
