"""The saves that a program makes itself: by `run.save`, and by leaving the Run's block.

`Run` calls it from `save`, `finish`, `preempted` and `__exit__`. Such a save may come in the middle
of the loop's body, where a rerun cannot resume. `Loop` then completes it at the next request to a
loader.
"""

from pathlib import Path

from hpcload.checkpoint.retention import Reason
from hpcload.errors import CheckpointError
from hpcload.loader.position.feed import Feed
from hpcload.loader.position.passes import Pass, State
from hpcload.loader.position.position import Position
from hpcload.run.loop import Loop
from hpcload.run.saver import WHAT, Saver


class OwnSaves:
    """Decides whether such a save is resumable at once. Every method is collective."""

    def __init__(self, saver: Saver, loop: Loop, feed: Feed[Position]) -> None:
        self._saver = saver
        self._loaders = saver.loaders
        self._loop = loop
        self._feed = feed
        self._began_at = saver.step
        self.saw_preemption = False
        self._has_put_off_stop = False

    def note_preemption_seen(self) -> None:
        """Call when `run.preempted` is true. Batches of passes without steps then count as done."""
        self.saw_preemption = True
        for pass_ in self._stepless_passes():
            if pass_.runs_ahead:
                raise CheckpointError(
                    "A Sampler cannot tell how far a pass without steps has come while a "
                    "DataLoader's workers prefetch from it. Call run.step() after each batch, or "
                    "give the DataLoader num_workers=0."
                )
            pass_.is_work = True

    def _stepless_passes(self) -> list[Pass]:
        waiting = (each for each in self._loaders if each in self._feed.waiting)
        latest = (each.latest for each in waiting if not (each.role.trains and each.loops))
        return [pass_ for pass_ in latest if pass_ is not None and pass_.state is State.LOOKING]

    def _keep_inference(self) -> bool:
        """Count passes of several batches as done, if no loader trains. Tell if there are any."""
        if any(each.role.trains for each in self._loaders):
            return False
        passes = [x for x in self._stepless_passes() if x.delivered > 1 and not x.runs_ahead]
        for pass_ in passes:
            pass_.is_work = True
        return bool(passes)

    def _stops_here(self) -> bool:
        """Tell whether a program that has been told to stop does so in this save.

        A rerun would enter an epoch at its top, so outside its pass the epoch gets one chance to
        come to a request. A program that saves again is in long work, and keeps its own place.
        """
        loop = self._loop
        if not self.saw_preemption:
            return False
        if self._has_put_off_stop or loop.in_pass or self._stepless_passes() or not loop.in_epoch:
            return True
        self._has_put_off_stop = True
        return False

    def _reason(self) -> Reason:
        if self._saver.policy.owed is Reason.MILESTONE:
            return Reason.MILESTONE
        return Reason.ASKED

    def save(self, loss: float | None, wait: bool) -> Path:
        """Write a checkpoint at once, and have it completed if more of a loop's body may follow."""
        saver = self._saver
        loop = self._loop
        earlier = loop.earlier_save(loss)
        if earlier is not None:
            return earlier
        has_stepped = saver.step > self._began_at
        has_no_loader = not self._loaders or (has_stepped and not loop.expects_request)
        is_inference = len(self._loaders) == 1 and self._keep_inference()
        is_whole = has_no_loader or is_inference or self._stops_here()
        is_whole = bool(saver.channel.agree(WHAT, is_whole)[0])
        reentry = None
        if is_whole:
            reentry = loop.reentry_in_pass()
        path = saver.save(
            self._reason(), reentry, loss=loss, resumable=is_whole, completes=False, wait=wait
        )
        if is_whole:
            saver.stop_if_preempted()
        if not (is_whole and has_no_loader):
            saver.policy.owe(Reason.TIMED)
        loop.awaits_completion = wait and not is_whole
        loop.after_own_save(self._stepless_passes())
        return path

    def save_last(self, is_whole: bool) -> Path:
        """Write the checkpoint of leaving the Run, which is resumable if it `is_whole`."""
        self._feed.leaving = True
        self._keep_inference()
        reentry = self._loop.reentry_at_exit()
        return self._saver.save(self._reason(), reentry, resumable=is_whole, wait=True)
