"""Follow the user's loop, and take checkpoints where a rerun comes back into it.

That is a request to a loader for a batch or an epoch, when all of the loop's body has run.
"""

from pathlib import Path
from typing import NamedTuple

from hpcload.checkpoint.retention import Reason
from hpcload.loader.position import loops, resuming
from hpcload.loader.position.feed import Feed, LoopKind
from hpcload.loader.position.passes import Pass, State
from hpcload.loader.position.position import Position
from hpcload.run.cached import CachedBatches
from hpcload.run.checkpointer import Resumed
from hpcload.run.leaders import Leaders
from hpcload.run.reentry import At, Reentry
from hpcload.run.replay import Replay
from hpcload.run.saver import WHAT, Saver
from hpcload.run.set_up import SetUp


class _Unconfirmed(NamedTuple):
    """A checkpoint from the start of a pass, which holds only if the program trains on that."""

    walk: Pass
    step: int


class Loop:
    """A feed's `Observer`. Its methods are collective whenever they save or restore."""

    def __init__(self, saver: Saver, feed: Feed[Position]) -> None:
        self.replay: Replay | None = None
        self.evaluates = False  # whether an evaluation may stop the job
        self.awaits_completion = False  # of a `run.save` that waits
        self._saver = saver
        self._policy = saver.policy
        self._loaders = saver.loaders
        self._feed = feed
        self._set_up = SetUp(saver)
        self._leaders = Leaders(saver.loaders)
        self._cached = CachedBatches(saver.loaders)
        self._saved_within: list[Pass] = []  # passes without steps, in which the program has saved
        self._lead_in = 1
        self._limit = 0  # of the latest loop
        self._unconfirmed: _Unconfirmed | None = None
        self._ran_out: tuple[Position, int] | None = None  # a loop's loader, and the step then

    def start(self, resumed: Resumed | None) -> None:
        """Call this once the state has been restored."""
        if not self._loaders:
            return
        restored = self._set_up.begin()
        if resumed is None or resumed.facts["reentry"] is None:
            return
        reentry = Reentry(**resumed.facts["reentry"])
        self._leaders.restore(reentry.turns)
        target = self._loaders.named(reentry.loader)
        if target is not None:
            self.replay = Replay(self._saver, self._set_up, resumed, reentry, target, restored)
            self._feed.alert = True

    @property
    def finished(self) -> bool:
        """Whether loops must end."""
        return self._saver.finished

    @property
    def repeating(self) -> bool:
        """Whether the code that now runs is a rerun's repeat, which must have no effect."""
        return self.replay is not None and self.replay.repeating

    # Steps

    def on_step(self) -> bool:
        """Hear of a `run.step` while the feed is busy or alert. Return whether it counts."""
        saver = self._saver
        fed = self._feed.finish_step()
        if self.replay is not None:
            self.replay.on_step(fed)
            if self._is_replaying():
                return False
        if self._unconfirmed is not None:
            self._confirm(self._unconfirmed)
        self._feed.busy = self._cached.on_step(fed, saver.step)
        if not fed:
            return True
        leader = self._leaders.on_step(fed, saver.step)
        if self.evaluates and self._precedes_evaluation(leader):
            self._policy.owe(Reason.TIMED)
        return True

    def _precedes_evaluation(self, leader: Position) -> bool:
        """Tell whether this step's is the last checkpoint that can come before a loop's end."""
        if leader.latest is None:
            return False
        walk = leader.latest
        if walk.in_steps:
            return leader.consumed.batches == self._limit - 1
        if walk.batches_left > 1:
            return False
        return walk.batches_left == (0 if self._may_come_in_at_end(leader, walk) else 1)

    def _may_come_in_at_end(self, source: Position, walk: Pass) -> bool:
        """Tell whether a rerun could begin with the end of a pass. A look would find no batch."""
        is_plain = self.in_epoch and not walk.runs_ahead and source.ordinals.entry == 1
        return bool(self._saver.channel.agree(WHAT, is_plain)[0])

    def _confirm(self, unconfirmed: _Unconfirmed) -> None:
        self._unconfirmed = None
        walk = unconfirmed.walk
        if self._saver.channel.agree(WHAT, walk.followed or walk.state is State.TRAINED)[0]:
            self._saver.confirm(unconfirmed.step)
            self._await_completion()
            self._feed.alert = False
            self._saver.stop_if_told()

    def _is_replaying(self) -> bool:
        if self.replay is not None and self.replay.over:
            self.replay = None
            self._feed.alert = self._policy.owed is not None
        return self.replay is not None

    @property
    def expects_request(self) -> bool:
        """Whether the steps are made on a loader, so that a request to it will follow."""
        return self._leaders.expects_request(self._saver.step)

    @property
    def in_pass(self) -> bool:
        """Whether a pass that is trained on is under way."""
        return self._leaders.in_pass(self._saver.step)

    @property
    def in_epoch(self) -> bool:
        """Whether the program is within an epoch of `epochs`."""
        return any(map(resuming.in_epoch, self._loaders))

    def save_owed(self) -> None:
        """Take the save that the policy owes: at the next request, or now if there is no loader."""
        if self.expects_request:
            self.save_later()
        elif self._may_save():
            self._save(None)

    def save_later(self) -> None:
        """Take the save that the policy owes at the next request, or else at the next step."""
        leader = self._leaders.current
        lead_in = 1 if leader is None else leader.ordinals.lead_in
        self._lead_in = self._saver.channel.agree(WHAT, lead_in)[0]
        self._feed.alert = True

    # Requests

    def before_turn(self, source: Position, kind: LoopKind, limit: int, first: bool) -> bool:
        """Hear that `epochs` or `steps` is asked for more, and return whether it may go on."""
        if source not in self._loaders or not self._loaders.on_loop_thread:
            return True
        if first:
            self._limit = limit
            if any(each.loops for each in self._loaders if each is not source):
                self._set_up.forget()
            elif self.replay is None and self._set_up.has_steps:
                self._set_up.record_all()
            self._end_set_up()
        if self.replay is not None:
            going = self.replay.before_turn(source, kind, limit, first)
            self._is_replaying()
            return going
        if self._feed.alert and self._is_turn_reentry(source, kind, limit) and self._may_save():
            self._save(self._reentry(source, kind))
        return True

    def _is_turn_reentry(self, source: Position, kind: LoopKind, limit: int) -> bool:
        # Where a loop runs out, a rerun may ask for more at once, and so miss the code below it.
        if self.finished or not loops.has_more(source, kind, limit):
            return False
        return source.role.trains or self._leaders.current is None or self.has_run_out

    @property
    def has_run_out(self) -> bool:
        """Whether a loop over `epochs` or `steps` has run out since the last step."""
        return self._ran_out is not None and self._ran_out[1] == self._saver.step

    def after_loop(self, source: Position) -> None:
        """Hear that `epochs` or `steps` has run out."""
        if source in self._loaders and self._loaders.on_loop_thread:
            self._ran_out = (source, self._saver.step)
            self._set_up.begin()

    def _end_set_up(self) -> None:
        stretch = self._set_up.end()
        if stretch is not None and self.replay is not None:
            self.replay.after_set_up(stretch)
        elif stretch is not None:
            self._set_up.record(stretch)

    def before_batch(self, source: Position, walk: Pass) -> None:
        """Hear that a pass is asked for a batch, while a save is owed or a rerun is on its way."""
        if source not in self._loaders or not self._loaders.on_loop_thread:
            return
        if self.replay is not None:
            self.replay.before_batch(source, walk)
            self._is_replaying()
        elif walk.moves and not walk.in_steps and self._is_reentry(source, walk):
            walk.is_work |= walk.state is State.LOOKING
            if self._may_save():
                is_new = self._saver.channel.agree(WHAT, walk.state is State.NEW)[1]
                self._save(self._reentry_at(source, walk), walk if is_new else None)

    def _is_reentry(self, source: Position, walk: Pass) -> bool:
        """Tell whether a rerun would come to this request, with no batch lost or repeated."""
        if walk.state is State.LOOKING:  # a pass without steps, as in inference
            ready = walk in self._saved_within and walk.batches_left > 0 and not walk.runs_ahead
            return ready and not source.role.trains and not self._is_training()
        leaders = self._leaders
        if leaders.current is not None and (source not in leaders or self._can_wait(source)):
            return False
        if walk.state is State.NEW:
            is_first = walk.lead_in == self._lead_in and self._unconfirmed is None
            return is_first and not leaders.is_tentative
        if walk.state is not State.CONSUMED or not walk.is_exact:
            return False
        if self._feed.updated and self._saver.step:  # between two updates of one step
            return False
        # From the end of a pass a rerun runs the code below it with no batch before, and not at
        # all if the condition of its outer loop fails. So that serves only if it must.
        must = self._policy.stopping or self.evaluates
        return walk.batches_left > 0 or bool(must and self._may_come_in_at_end(source, walk))

    def _can_wait(self, source: Position) -> bool:
        """Tell whether a rerun would repeat a step to come here, and a better place may follow."""
        if self._policy.stopping or self._policy.owed is Reason.MILESTONE:
            return False
        return self._leaders.is_behind_another(source, self._saver.step)

    def _is_training(self) -> bool:
        return self.in_pass or any(each.role.trains and each.loops for each in self._loaders)

    def _reentry_at(self, source: Position, walk: Pass) -> Reentry:
        ordinal = self._saver.channel.agree(WHAT, source.ordinals.in_rerun(walk, self._feed))[0]
        return self._reentry(source, "pass")._replace(ordinal=ordinal, in_epoch=self.in_epoch)

    def _reentry(self, source: Position, at: At) -> Reentry:
        return Reentry(self._loaders.name(source), at, turns=self._leaders.turns())

    def _may_save(self) -> bool:
        saver = self._saver
        if saver.channel.agree(WHAT, saver.state.is_accumulating())[1]:
            return False
        return saver.may_save(self._policy.is_worth_collecting())

    def _save(self, reentry: Reentry | None, unless_only_looked_at: Pass | None = None) -> None:
        saver = self._saver
        walk = unless_only_looked_at
        saver.state.keep_modes = reentry is not None
        saver.save(self._policy.owed or Reason.TIMED, reentry, resumable=walk is None)
        saver.state.keep_modes = False
        if walk is not None:
            self._unconfirmed = _Unconfirmed(walk, saver.step)
            return
        self._await_completion()
        self._unconfirmed = None
        self._feed.alert = False
        saver.stop_if_told()

    def _await_completion(self) -> None:
        if self.awaits_completion:
            self.awaits_completion = False
            timer = self._saver.channel.timer
            with timer.booking("saving", "checkpoint"), timer.awaiting("a save"):
                self._saver.checkpointer.wait()

    # The program's own saves

    def earlier_save(self, loss: float | None) -> Path | None:
        """Return the resumed checkpoint, if a `run.save` now only repeats the earlier job's."""
        replay = self.replay
        if replay is None:
            return None
        if replay.repeating or not replay.is_final:
            return replay.path
        self._end_set_up()
        best = self._saver.checkpointer.best_loss
        is_best = loss is not None and (best is None or loss < best) and not replay.has_repeats
        is_new = self._saver.channel.agree(WHAT, replay.has_kept or is_best)[1]
        if is_new:
            replay.leave()
            self._is_replaying()
        self._set_up.begin()
        return None if is_new else replay.path

    def after_own_save(self, stepless: list[Pass]) -> None:
        """Hear of a `run.save` within `stepless` passes, whose next request may complete it."""
        self._unconfirmed = None
        self._saved_within = stepless
        self._feed.alert = False
        if self._policy.owed is not None:
            self.save_later()

    def reentry_in_pass(self) -> Reentry | None:
        """Return the request that the leader's pass would make next, if one is under way."""
        leader = self._leaders.current
        if leader is None or leader.latest is None or not self.in_pass:
            return None
        if leader.latest.in_steps:
            return self._reentry(leader, "steps")
        return self._reentry_at(leader, leader.latest)

    def reentry_at_exit(self) -> Reentry | None:
        """Return where a rerun comes back in after the program has left the Run."""
        if self.replay is not None:
            return self.replay.reentry
        if self._ran_out is not None and self.has_run_out:
            return self._reentry(self._ran_out[0], "end")
        reentry = self.reentry_in_pass()
        # Without `epochs` or `steps`, nothing tells whether the loop had ended or was broken off.
        if reentry is not None and reentry.at == "pass" and not reentry.in_epoch:
            return None
        return reentry

    def before_exit(self) -> None:
        """Call this as the program leaves the Run without an error."""
        self._end_set_up()
        if self.replay is not None:
            self.replay.at_exit()
