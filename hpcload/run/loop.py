"""Take checkpoints only at points of the user's loop that a rerun reaches again.

Such a *reentry point* is a request to a loader for a batch or an epoch, when all of the loop's body
has run. A *turn* is one iteration of `loader.epochs` or `loader.steps`. A *pass* is one iteration
over a loader, and a *peek* is a pass that is not trained on.

`Run` makes one `Loop` on entry. `run.step` calls `on_step` and `save_owed`. The loaders call
`before_batch`, `before_turn` and `after_loop`, through their `Feed`.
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
    """A checkpoint from the start of a pass. It is resumable once the program trains on that."""

    pass_: Pass
    step: int


class Loop:
    """The `Observer` of the loaders' feed, which calls it at each request that may matter.

    Requests from other threads than the one that entered the Run are ignored. A method is
    collective whenever it saves or restores.
    """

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
        self._lead_in = 1  # which of several new passes the owed save waits for
        self._limit = 0  # the `n` of the latest `epochs(n)` or `steps(n)`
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
        """Called by `run.step` while the feed is busy or alert. Return whether the step counts."""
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
        pass_ = leader.latest
        if pass_.in_steps:
            return leader.consumed.batches == self._limit - 1
        if pass_.batches_left > 1:
            return False
        if self._can_resume_at_end(leader, pass_):
            return pass_.batches_left == 0
        return pass_.batches_left == 1

    def _can_resume_at_end(self, source: Position, pass_: Pass) -> bool:
        """Tell whether a rerun could begin at the end of a pass, where a peek finds no batch."""
        is_plain = self.in_epoch and not pass_.runs_ahead and source.ordinals.entry == 1
        return bool(self._saver.channel.agree(WHAT, is_plain)[0])

    def _confirm(self, unconfirmed: _Unconfirmed) -> None:
        self._unconfirmed = None
        pass_ = unconfirmed.pass_
        if self._saver.channel.agree(WHAT, pass_.followed or pass_.state is State.TRAINED)[0]:
            self._saver.confirm(unconfirmed.step)
            self._await_completion()
            self._feed.alert = False
            self._saver.stop_if_preempted()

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
        lead_in = 1
        if leader is not None:
            lead_in = leader.ordinals.lead_in
        self._lead_in = self._saver.channel.agree(WHAT, lead_in)[0]
        self._feed.alert = True

    # Requests

    def before_turn(self, source: Position, kind: LoopKind, limit: int, first: bool) -> bool:
        """Called when `epochs` or `steps` is asked for more. Return whether it may go on."""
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
        """Called when `epochs` or `steps` has run out."""
        if source in self._loaders and self._loaders.on_loop_thread:
            self._ran_out = (source, self._saver.step)
            self._set_up.begin()

    def _end_set_up(self) -> None:
        stretch = self._set_up.end()
        if stretch is None:
            return
        if self.replay is None:
            self._set_up.record(stretch)
        else:
            self.replay.after_set_up(stretch)

    def before_batch(self, source: Position, pass_: Pass) -> None:
        """Called before a pass gives a batch, while a save is owed or a replay is under way."""
        if source not in self._loaders or not self._loaders.on_loop_thread:
            return
        if self.replay is not None:
            self.replay.before_batch(source, pass_)
            self._is_replaying()
        elif pass_.moves and not pass_.in_steps and self._is_reentry(source, pass_):
            pass_.is_work |= pass_.state is State.LOOKING
            if self._may_save():
                is_new = self._saver.channel.agree(WHAT, pass_.state is State.NEW)[1]
                reentry = self._reentry_at(source, pass_)
                if is_new:
                    self._save(reentry, unless_only_peeked=pass_)
                else:
                    self._save(reentry)

    def _is_reentry(self, source: Position, pass_: Pass) -> bool:
        """Tell whether a rerun would come to this request, with no batch lost or repeated."""
        if pass_.state is State.LOOKING:  # a pass without steps, as in inference
            ready = pass_ in self._saved_within and pass_.batches_left > 0 and not pass_.runs_ahead
            return ready and not source.role.trains and not self._is_training()
        leaders = self._leaders
        if leaders.current is not None and (source not in leaders or self._can_wait(source)):
            return False
        if pass_.state is State.NEW:
            is_first = pass_.lead_in == self._lead_in and self._unconfirmed is None
            return is_first and not leaders.is_tentative
        if pass_.state is not State.CONSUMED or not pass_.is_exact:
            return False
        if self._feed.updated and self._saver.step:  # between two updates of one step
            return False
        # From the end of a pass a rerun runs the code below it with no batch before, and not at
        # all if the condition of its outer loop fails. So that serves only if it must.
        must = self._policy.stopping or self.evaluates
        return pass_.batches_left > 0 or bool(must and self._can_resume_at_end(source, pass_))

    def _can_wait(self, source: Position) -> bool:
        """Tell whether a rerun would repeat a step to come here, and a better place may follow."""
        if self._policy.stopping or self._policy.owed is Reason.MILESTONE:
            return False
        return self._leaders.is_behind_another(source, self._saver.step)

    def _is_training(self) -> bool:
        return self.in_pass or any(each.role.trains and each.loops for each in self._loaders)

    def _reentry_at(self, source: Position, pass_: Pass) -> Reentry:
        ordinal = self._saver.channel.agree(WHAT, source.ordinals.in_rerun(pass_, self._feed))[0]
        return self._reentry(source, "pass")._replace(ordinal=ordinal, in_epoch=self.in_epoch)

    def _reentry(self, source: Position, at: At) -> Reentry:
        return Reentry(self._loaders.name(source), at, turns=self._leaders.turns())

    def _may_save(self) -> bool:
        saver = self._saver
        if saver.channel.agree(WHAT, saver.state.is_accumulating())[1]:
            return False
        return saver.may_save(self._policy.is_worth_collecting())

    def _save(self, reentry: Reentry | None, unless_only_peeked: Pass | None = None) -> None:
        saver = self._saver
        pass_ = unless_only_peeked
        saver.state.keep_modes = reentry is not None
        saver.save(self._policy.owed or Reason.TIMED, reentry, resumable=pass_ is None)
        saver.state.keep_modes = False
        if pass_ is not None:
            self._unconfirmed = _Unconfirmed(pass_, saver.step)
            return
        self._await_completion()
        self._unconfirmed = None
        self._feed.alert = False
        saver.stop_if_preempted()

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
        if is_new:
            return None
        return replay.path

    def after_own_save(self, stepless: list[Pass]) -> None:
        """Called after `run.save`. The next request to a `stepless` pass may complete it."""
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
