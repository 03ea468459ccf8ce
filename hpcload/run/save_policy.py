"""When a save is due, and why the job must stop.

`run.step` and the `Messenger` of `notices.py` mark a save as owed. `Loop` takes it at the next
reentry point, and `Saver` then clears the mark. Nothing here communicates.
"""

import math

from hpcload.checkpoint.retention import Reason, stronger
from hpcload.run.save_interval import SaveInterval

_COLLECT_EVERY = 100  # tries


class SavePolicy:
    """A save stays `owed` until one that a rerun can resume from has been taken.

    All ranks must call it alike, so that they agree on `owed` and `stopping`.
    """

    def __init__(self, save_every: int, keep_every: int, interval: SaveInterval) -> None:
        self.interval = interval
        self.owed: Reason | None = None
        self.stopping = ""  # why the job must stop
        self.due_at = math.inf  # the next step for `on_step`
        periods = ((save_every, Reason.ASKED), (keep_every, Reason.MILESTONE))
        self._periods = [(period, reason) for period, reason in periods if period]
        self._planned = math.inf
        self._tries = 0

    def start(self, step: int) -> None:
        """Count from `step`."""
        multiples = [step - step % period + period for period, _ in self._periods]
        self.due_at = min([self._planned, *multiples])

    def plan(self, step: int) -> None:
        """Have one more save at a coming step, beside the periodic ones."""
        self._planned = step
        self.due_at = min(self.due_at, step)

    def on_step(self, step: int) -> None:
        """Mark as owed any save that is due at this step."""
        for period, reason in self._periods:
            if step % period == 0:
                self.owe(reason)
        if step >= self._planned:
            self._planned = math.inf
            self.owe(Reason.TIMED)
        self.start(step)

    def owe(self, reason: Reason) -> None:
        """Have a save taken at the next place where that can be done."""
        if self.owed is not None:
            reason = stronger(self.owed, reason)
        self.owed = reason

    def stop(self, why: str) -> None:
        """Have the job save and exit there."""
        if not self.stopping:
            self.stopping = why
        self.owe(Reason.ASKED)

    def is_worth_collecting(self) -> bool:
        """Count a try at saving. Tell whether to run `gc`, as a dropped optimizer may block it."""
        self._tries += 1
        return bool(self.stopping) or self._tries % _COLLECT_EVERY == 0
