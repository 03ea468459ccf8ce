"""Spread what one rank has found at a step: a signal, a due save, a changed hyperparameter.

`run.step` calls `Messenger.share` on every rank, but only if its one sync point shows that some
rank has something to tell.
"""

from __future__ import annotations

import math
import time
from typing import NamedTuple

from hpcload.checkpoint.retention import Reason
from hpcload.run.live_changes import Request
from hpcload.run.saver import Saver

WHAT = "run.step"
_TICK = 1.0  # seconds between writes of the logs


class _Notice(NamedTuple):
    stop: str  # why the job must stop, if it must
    is_late: bool  # for a save by time
    must_save: bool
    tick: bool  # the logs are due
    failed: bool  # writing a checkpoint has failed
    must_check: bool
    changes: list[Request]

    def __or__(self, other: _Notice) -> _Notice:
        return _Notice(
            stop=self.stop or other.stop,
            is_late=self.is_late or other.is_late,
            must_save=self.must_save or other.must_save,
            tick=self.tick or other.tick,
            failed=self.failed or other.failed,
            must_check=self.must_check or other.must_check,
            changes=self.changes + other.changes,
        )


class Messenger:
    """Merges the ranks' notices. Rank 0 has one at `tick_at` at the latest, for the logs."""

    def __init__(self, saver: Saver) -> None:
        self._saver = saver
        self.tick_at = math.inf
        if saver.channel.rank == 0:
            self.tick_at = time.monotonic() + _TICK

    def share(self, now: float, is_late: bool, must_check: bool) -> None:
        """Call this on all ranks when any has a notice. All then act on it. Collective."""
        saver = self._saver
        changes = saver.changes
        policy = saver.policy
        tick = now > self.tick_at
        with saver.channel.together(WHAT):
            if tick:
                self.tick_at = now + _TICK
                changes.read_inbox(saver.step)
        mine = _Notice(
            saver.preemption.reason,
            is_late,
            changes.from_outside,
            tick,
            saver.checkpointer.failed,
            must_check,
            changes.pending,
        )
        notice = saver.channel.merge(WHAT, mine, _Notice.__or__)
        if notice.stop:
            policy.stop(notice.stop)
        if notice.is_late and policy.interval.automatic:
            policy.owe(Reason.TIMED)
        elif notice.is_late:
            policy.owe(Reason.ASKED)
        if notice.must_save:
            policy.owe(Reason.TIMED)
        if notice.failed:
            saver.checkpointer.wait()
        if notice.must_check:
            saver.check()
        changes.apply(saver.step, notice.changes)
        if notice.tick:
            saver.monitor.flush(saver.step, saver.loaders.epoch)
