"""Bring a rerun back to the loader request at which its checkpoint was taken.

On its way there a rerun repeats code that the earlier job has run, such as the top of an epoch.
When it arrives, whatever that code has changed is restored once more.

`Loop.start` makes a `Replay` on every rank, if the restored checkpoint has a reentry point. The
*target* is the loader that this point names.
"""

from typing import Any

from hpcload.comm.abort import say
from hpcload.comm.channel import shared_by_all
from hpcload.errors import CheckpointError
from hpcload.generators import capture_generators, restore_generators
from hpcload.loader.position import loops, resuming
from hpcload.loader.position.feed import LoopKind
from hpcload.loader.position.passes import Pass, State
from hpcload.loader.position.position import Position
from hpcload.run import digests
from hpcload.run.checkpointer import Resumed
from hpcload.run.reentry import Reentry
from hpcload.run.saver import Saver
from hpcload.run.set_up import SetUp, Stretch
from hpcload.trees import walk
from hpcload.trees.arrays import empty_like, is_array, is_sharded, restore
from hpcload.trees.pieces import Sharded

_WHAT = "resuming a loop"
_MAX_REPEATED_STEPS = 64  # on other loaders, before a rerun gives up finding its request


def _copy(_: walk.Path, value: Any) -> Any:
    if is_array(value) and not is_sharded(value):
        return restore(empty_like(value), value)
    return value


def _at(tree: Any, path: walk.Path) -> Any:
    for key in path:
        tree = (walk.state_children(tree) or {})[key]
    return tree


class Replay:
    """`Loop` gives it a rerun's requests and steps until it is `over`. All is collective."""

    def __init__(
        self,
        saver: Saver,
        set_up: SetUp,
        resumed: Resumed,
        reentry: Reentry,
        target: Position,
        restored: digests.Digests,
    ) -> None:
        self.reentry = reentry
        self.path = resumed.path
        self.over = False
        self._saver = saver
        self._set_up = set_up
        self._branched = resumed.branched
        self._target = target
        self._step = saver.step
        self._repeated_steps = 0
        self._expected = dict(restored)
        self._kept: dict[walk.Path, Any] = {}
        # Made outside the loops, and reported when undone.
        self._repeated_changes: list[walk.Path] = []
        self._generators = capture_generators()
        self._trained = [each for each in saver.loaders if each.role.trains]
        self._arrived: Pass | None = None  # which may yet turn out to be only a peek

    @property
    def repeating(self) -> bool:
        """Whether the code that now runs is certain to have run in the earlier job."""
        return self._repeated_steps > 0 or any(each.loops for each in self._trained)

    @property
    def is_final(self) -> bool:
        """Whether the earlier job had run all its loops, so that there is nothing to come to."""
        return self.reentry.at == "end"

    @property
    def has_repeats(self) -> bool:
        """Whether this job has made changes outside its loops that are still to be taken back."""
        return bool(self._repeated_changes)

    @property
    def has_kept(self) -> bool:
        """Whether this job has changed anything that the earlier one did not."""
        return bool(self._kept)

    def after_set_up(self, stretch: Stretch) -> None:
        """Keep what code outside the loops has changed, unless the earlier job did that too."""
        is_new = self._branched and stretch.is_first
        if is_new:
            self._set_up.record(stretch)
            self._generators = capture_generators()
        contents = self._saver.state.capture()
        for path in stretch.changed:
            value = None
            if path != digests.FLAGS:
                value = _at(contents, path)
            if not is_new and self._is_repeat(path, value, stretch):
                self._repeated_changes.append(path)
                continue
            if path == digests.FLAGS:
                self._saver.state.adopt_flags()
            else:
                self._kept[path] = walk.map_leaves(_copy, value, walk.state_children)
            self._expected = {k: x for k, x in self._expected.items() if k[: len(path)] != path}
            self._expected |= {k: x for k, x in stretch.after.items() if k[: len(path)] == path}

    def _is_repeat(self, path: walk.Path, value: Any, stretch: Stretch) -> bool:
        # Scaling or clamping an array may have left its first values as they were.
        is_data = is_array(value) or isinstance(value, Sharded)
        return (is_data and not self.is_final) or self._set_up.is_repeat(path, stretch)

    def before_turn(self, position: Position, kind: LoopKind, limit: int, first: bool) -> bool:
        """Handle a request to `epochs` or `steps`, and return whether that loop may go on."""
        reentry = self.reentry
        has_more = loops.has_more(position, kind, limit) and not self._saver.finished
        if self.is_final:
            arrived = has_more
        elif position is self._target and reentry.at == "pass":
            arrived = not first or (kind == "steps" and has_more)
        elif position is self._target:
            arrived = has_more
        elif position not in self._trained:
            return True
        elif first:
            if kind == "steps" and resuming.was_looping(position):
                self._repeat_turn(position, None)
            return resuming.was_looping(position)
        else:
            arrived = kind == "epochs" or self._has_diverged()
        if arrived:
            self._restore_again()
            self._end()
        return True

    def before_batch(self, position: Position, pass_: Pass) -> None:
        """Handle a request for a batch."""
        is_known = position is self._target or position in self._trained
        if self.is_final or not (is_known or self._has_diverged()):
            return
        if self._branched and not self._repeated_steps:
            stretch = self._set_up.end()  # of a program without `epochs` or `steps`
            if stretch is not None:
                self.after_set_up(stretch)
        if position is self._target and self.reentry.at == "pass":
            self._before_target(pass_)
        elif position is self._target or self._has_diverged():
            self._before_diverged_batch(pass_)
        elif not pass_.delivered:
            self._repeat_turn(position, pass_)

    def _repeat_turn(self, position: Position, pass_: Pass | None) -> None:
        """Repeat another loader's last step under its old number, so that it leads as before."""
        last_step = self.reentry.turns.get(self._saver.loaders.name(position))
        if resuming.repeat_turn(position, pass_) and last_step is not None:
            self._saver.step = last_step - 1

    def _before_target(self, pass_: Pass) -> None:
        reentry = self.reentry
        in_epoch = any(resuming.in_epoch(each) for each in self._saver.loaders)
        if pass_.followed:  # the program has stepped on it, so it was no peek
            certain = True
        elif pass_.delivered or pass_ is self._arrived or (reentry.in_epoch and not in_epoch):
            return
        else:
            certain = pass_.ordinal >= reentry.ordinal
        if certain or pass_.moves:
            self._restore_again(report=not in_epoch)
            self._arrived = pass_
        if certain:
            self._end()

    def _before_diverged_batch(self, pass_: Pass) -> None:
        """Handle a request of a program that trains differently from the earlier job."""
        if not self._repeated_steps:
            return
        if pass_.state is State.NEW or self._target.latest is pass_:
            self._restore_again()
            self._end()
        else:
            pass_.cut = True

    def _has_diverged(self) -> bool:
        return self._repeated_steps >= _MAX_REPEATED_STEPS

    def on_step(self, fed: list[Position]) -> None:
        """Handle a `run.step`. If the replay is then `over`, that step is a real one."""
        self._repeated_steps += 1
        is_first = self._repeated_steps == 1
        if self._arrived is not None and self._arrived.followed:
            self._end()
        elif is_first and (self.is_final or not any(map(self._may_come_first, fed))):
            self._end()  # it trains on other data now
        else:  # the request that it looks for was made at that step, and no later
            self._saver.step = min(self._saver.step, self._step)

    def _may_come_first(self, position: Position) -> bool:
        """Tell whether the earlier job may have trained on a loader before its next request."""
        return position in self._trained or (position in self._saver.loaders and not self._branched)

    def at_exit(self) -> None:
        """Undo the code after a finished run's loops. Raise if the reentry point never came."""
        if self._repeated_steps:
            text = (
                f"The checkpoint of step {self._step:,} was taken as the loop asked "
                f"{self.reentry.loader!r} for more, but this job has ended without doing so. Its "
                "steps have not been saved. Run the same loop, or go on from the checkpoint's "
                "weights with load_checkpoint."
            )
            raise shared_by_all(CheckpointError(text))
        self._saver.step = self._step
        is_mid_pass = self.reentry.at == "pass" and not self.reentry.in_epoch
        if self.is_final and self._saver.channel.agree(_WHAT, self.has_repeats)[1]:
            self._restore_again()
        elif is_mid_pass and self._saver.channel.rank == 0:
            say(
                f"the checkpoint of step {self._step:,} is from the middle of a pass over "
                f"{self.reentry.loader!r}, and this job has not gone on with it. If it should "
                "have, the condition of its loop fails too early: use loader.epochs or steps."
            )

    def leave(self) -> None:
        """End the replay of a finished run, since the program has something new to save."""
        self.at_exit()
        self._end()

    def _restore_again(self, report: bool = False) -> None:
        saver = self._saver
        changed = digests.changed(self._expected, digests.digests_of(saver.state))
        stepped = self._repeated_steps > 0
        has_new_logs = (self._branched or self.is_final) and not (stepped or self._repeated_changes)
        if saver.channel.agree(_WHAT, bool(changed) or stepped)[1]:
            saver.gate.discard()
            saver.checkpointer.restore_again(self._kept)
            if report and not stepped:
                self._report_undone(changed)
            else:
                self._report_undone(self._repeated_changes)
        self._target.feed.forget_looks()
        for each in saver.loaders:
            resuming.come_back(each)
        restore_generators(self._generators)
        if not has_new_logs:
            saver.monitor.log_buffer.take()
        saver.step = self._step
        self._repeated_steps = 0

    def _report_undone(self, paths: list[walk.Path]) -> None:
        loaders = self._saver.loaders
        unreported = {*digests.FLAGS, *(loaders.name(x) for x in loaders if x not in self._trained)}
        names = [repr(walk.name_of(path)) for path in paths if path[0] not in unreported]
        self._repeated_changes = []
        if names and self._saver.channel.rank == 0:
            say(
                f"the code outside the loop has changed {', '.join(names[:3])} again, which is "
                "taken back, as an unbroken run does that once. To change a run, use start_from=."
            )

    def _end(self) -> None:
        self.over = True
        for each in self._saver.loaders:
            resuming.settle(each)
