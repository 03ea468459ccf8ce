"""Take a run's checkpoints, and stop a preempted job after one.

`Loop` calls `save` for a save that was due, and `OwnSaves` for the program's own, on the thread
that entered the Run. It flushes the logs, checks the state, and passes the run's facts to
`Checkpointer`.
"""

import operator
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from hpcload.checkpoint.retention import Reason
from hpcload.checkpoint.state import State
from hpcload.comm.abort import say
from hpcload.comm.channel import Channel
from hpcload.comm.preemption import Preemption
from hpcload.comm.world import PREEMPTED
from hpcload.gate import Gate, Participant, participant_of
from hpcload.run.checkpointer import Checkpointer, Resumed
from hpcload.run.hyperparameters import Change
from hpcload.run.live_changes import LiveChanges
from hpcload.run.loaders import Loaders
from hpcload.run.reentry import Reentry
from hpcload.run.save_policy import SavePolicy
from hpcload.run.sharing import check_in_step
from hpcload.run.telemetry.monitor import Monitor

WHAT = "saving a checkpoint"


@dataclass
class Saver:
    """Holds the run's own facts, which each checkpoint keeps. Every method is collective."""

    channel: Channel
    gate: Gate
    state: State
    loaders: Loaders
    checkpointer: Checkpointer
    policy: SavePolicy
    preemption: Preemption
    monitor: Monitor
    changes: LiveChanges
    step: int = 0
    finished: bool = False
    set_up: dict[str, Any] = field(default_factory=dict)  # as `SetUp` keeps it
    saved_step: int = 0  # of the checkpoint that a rerun would resume
    has_saved: bool = False  # such a checkpoint, in this job
    stopped: bool = False

    def restore(self, resumed: Resumed) -> None:
        """Take the facts of the checkpoint that the job starts from."""
        facts = resumed.facts
        self.step = facts["step"]
        self.saved_step = self.step
        self.finished = facts["finished"] and not resumed.branched
        self.set_up = facts["set_up"] or {}
        if facts["save_cost"]:
            self.policy.interval.cost = facts["save_cost"]
        self.changes.hyperparameters.changes = [Change(*each) for each in facts["changes"]]
        if self.channel.rank == 0:
            self.changes.pending = list(facts["pending"])
        self.monitor.restore(facts["monitor"], resumed.same_ranks)

    def _participants(self) -> Iterator[Participant]:
        return filter(None, map(participant_of, self.state.objects()))

    def may_save(self, collect: bool = True) -> bool:
        """Tell whether no rank has gradients half accumulated, which no checkpoint holds."""
        return self.gate.is_open(self.channel, self._participants(), collect)

    def check(self) -> None:
        """Raise if the state would not resume."""
        with self.channel.together(WHAT):
            self.loaders.check_unreplaced()
        check_in_step(self.checkpointer.division, self.loaders)
        self.state.check(self.channel)
        self.checkpointer.check_copies()

    def save(
        self,
        reason: Reason,
        reentry: Reentry | None,
        *,
        loss: float | None = None,
        resumable: bool = True,
        completes: bool = True,
        wait: bool = False,
    ) -> Path:
        """Write a checkpoint, from which a rerun comes back in at `reentry`.

        One that `completes` joins any other of this step. One that is not `resumable` leaves the
        policy's save owed.
        """
        began = time.monotonic()
        wait = wait or bool(self.policy.stopping)
        interval = self.policy.interval
        interval.measure()
        self.monitor.flush(self.step, self.loaders.epoch)
        timer = self.channel.timer
        with timer.booking("saving", "checkpoint"), timer.awaiting("a save"):
            self.gate.before_save(self.channel, self._participants())
            self.check()
            logs = []
            if self.monitor.logs is not None:
                logs.append(self.monitor.logs.metrics)
            path = self.checkpointer.save(
                self.step,
                self._facts(reentry),
                logs,
                reason=reason,
                loss=loss,
                resumable=resumable,
                completes=completes,
                wait=wait,
            )
            if wait:
                self.checkpointer.finish()
        now = time.monotonic()
        interval.restart(now, now - began)
        self.preemption.longest_save = self.checkpointer.longest
        if resumable:
            self._note_resumable(self.step)
        return path

    def confirm(self, step: int) -> None:
        """Let a rerun resume from the last checkpoint, which is of `step`."""
        self.checkpointer.confirm()
        self._note_resumable(step)

    def _note_resumable(self, step: int) -> None:
        self.policy.owed = None
        self.saved_step = step
        self.has_saved = True

    def _facts(self, reentry: Reentry | None) -> dict[str, Any]:
        stored_reentry = None
        if reentry is not None:
            stored_reentry = reentry._asdict()
        return {
            "step": self.step,
            "time": time.time(),
            "save_cost": self.policy.interval.cost,
            "finished": self.finished,
            "changes": [list(change) for change in self.changes.hyperparameters.changes],
            "pending": self.channel.merge(WHAT, self.changes.pending, operator.add),
            "monitor": self.monitor.state(),
            "reentry": stored_reentry,
            "set_up": self.set_up,
        }

    def end_logs(self) -> None:
        """Write what is left of the logs."""
        self.monitor.flush(self.step, self.loaders.epoch, last=True)
        with self.monitor.writing():
            self.monitor.finish(self.step, self.loaders.epoch)
            self.monitor.event("end", self.step, reason=self.policy.stopping or "finished")

    def stop_if_preempted(self) -> None:
        """`stop`, if the ranks have agreed that the job must."""
        if self.policy.stopping:
            self.stop()

    def stop(self) -> NoReturn:
        """Exit with status 75, once the newest checkpoint is written."""
        self.checkpointer.finish()
        self.end_logs()
        self.stopped = True
        if self.channel.rank == 0:
            why = self.policy.stopping
            say(f"stopping for {why}: saved step {self.saved_step:,}. Rerun to resume.")
        raise SystemExit(PREEMPTED)
