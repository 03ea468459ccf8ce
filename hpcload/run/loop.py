"""Follow the user's loop, and take checkpoints where a rerun comes back into it.

That is a request to a loader for a batch or an epoch, when all of the loop's body has run.
"""

import itertools
from pathlib import Path
from typing import Any, NamedTuple

from hpcload.checkpoint.retention import Reason
from hpcload.errors import CheckpointError
from hpcload.loader.position import resuming
from hpcload.loader.position.feed import Feed, LoopKind
from hpcload.loader.position.passes import Pass, State
from hpcload.loader.position.position import Position
from hpcload.run.checkpointer import Resumed
from hpcload.run.replay import At, Reentry, Replay
from hpcload.run.saver import WHAT, Saver
from hpcload.run.set_up import SetUp

_MOST_STEPS_A_BATCH = 100  # after these without a request, the loop has left its loader
_MOST_WAITED = 100  # steps


class _Unconfirmed(NamedTuple):
    """A checkpoint from the start of a pass, which holds only if the program trains on that."""

    walk: Pass
    step: int


class Loop:
    """A feed's `Observer`. Its methods are collective whenever they save or restore."""

    def __init__(self, saver: Saver, feed: Feed[Position]) -> None:
        self.replay: Replay | None = None
        self.evaluates = False  # whether an evaluation may stop the job
        self._saver = saver
        self._policy = saver.policy
        self._loaders = saver.loaders
        self._feed = feed
        self._set_up = SetUp(saver)
        self._leader: Position | None = None  # the loader that the latest steps are made on
        self._is_tentative = False
        self._turns: dict[Position, int] = {}  # the last step that each leader has led, in order
        self._with: dict[Position, list[Position]] = {}  # all that have fed that step
        self._saved_within: list[Pass] = []  # passes without steps, in which the program has saved
        self._lead_in = 1
        self._limit = 0  # of the latest loop
        self._unconfirmed: _Unconfirmed | None = None
        self._ran_out: tuple[Position, int] | None = None  # a loop's loader, and the step then
        self._began_at = 0

    def start(self, resumed: Resumed | None) -> None:
        """Call this once the state has been restored."""
        self._began_at = self._saver.step
        if not self._loaders:
            return
        restored = self._set_up.begin()
        if resumed is None or resumed.facts["reentry"] is None:
            return
        reentry = Reentry(**resumed.facts["reentry"])
        for name, step in reentry.turns.items():
            leader = self._loaders.named(name)
            if leader is not None:
                self._turns[leader] = step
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
        if not fed:
            return True
        leader = self._leader
        if len(fed) > 1 or fed[0] is not leader or leader.turn.stepped_again:
            self._loaders.check_fed(fed, saver.step)
        if self._is_tentative or leader is None or leader not in fed:
            leader = self._find_leader(fed)
        self._turns[leader] = saver.step
        self._with[leader] = fed
        if self.evaluates and self._precedes_evaluation(leader):
            self._policy.owe(Reason.TIMED)
        return True

    def _find_leader(self, fed: list[Position]) -> Position:
        """Of several new loaders, the first may only have been looked at. The next step tells."""
        if self._is_tentative and self._leader is not None and self._leader is not fed[0]:
            del self._turns[self._leader]
        known = [each for each in fed if each in self._turns]
        self._is_tentative = len(fed) > 1 and not known
        self._leader = (known or fed)[0]
        return self._leader

    def _precedes_evaluation(self, leader: Position) -> bool:
        """Tell whether this step's is the last checkpoint that can come before a loop's end."""
        if leader.latest is None:
            return False
        walk = leader.latest
        if walk.in_steps:
            return leader.consumed.batches >= self._limit
        return walk.batches_left == (0 if self._in_epoch() and not walk.runs_ahead else 1)

    def _confirm(self, unconfirmed: _Unconfirmed) -> None:
        self._unconfirmed = None
        walk = unconfirmed.walk
        if self._saver.channel.agree(WHAT, walk.followed or walk.state is State.TRAINED)[0]:
            self._saver.confirm(unconfirmed.step)
            self._feed.alert = False
            self._saver.stop_if_told()

    def _is_replaying(self) -> bool:
        if self.replay is not None and self.replay.over:
            self.replay = None
            self._feed.alert = self._policy.owed is not None
        return self.replay is not None

    @property
    def has_loader(self) -> bool:
        """Whether the steps are made on a loader, so that a request to it will follow."""
        leader = self._leader
        if leader is None:
            return False
        idle = self._saver.step - self._turns[leader]
        return not idle or (idle < _MOST_STEPS_A_BATCH and (leader.in_pass or leader.loops > 0))

    @property
    def in_pass(self) -> bool:
        """Whether a pass that is trained on is under way."""
        return self.has_loader and self._leader is not None and self._leader.in_pass

    def save_owed(self) -> None:
        """Take the save that the policy owes: at the next request, or now if there is no loader."""
        if self.has_loader:
            self.save_later()
        elif self._may_save():
            self._save(None)

    def save_later(self) -> None:
        """Take the save that the policy owes at the next request, or else at the next step."""
        lead_in = 1 if self._leader is None else self._leader.ordinals.lead_in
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
        may_lead = source.role.trains or self._leader is None
        if self._feed.alert and may_lead and self._may_save():
            self._save(self._reentry(source, kind, limit))
        return True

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
        if self._leader is not None and (source not in self._turns or self._can_wait(source)):
            return False
        if walk.state is State.NEW:
            is_first = walk.lead_in == self._lead_in and self._unconfirmed is None
            return is_first and not self._is_tentative
        if walk.state is not State.CONSUMED or not walk.is_exact:
            return False
        if self._feed.updated and self._saver.step:  # between two updates of one step
            return False
        # From the end of a pass a rerun runs the code below it with no batch before, and not at
        # all if the condition of its outer loop fails. So that serves only if it must.
        must = self._policy.stopping or self.evaluates
        return walk.batches_left > 0 or bool(must and self._in_epoch())

    def _can_wait(self, source: Position) -> bool:
        """Tell whether a rerun would repeat a step to come here, and a better place may follow."""
        if self._policy.stopping or self._policy.owed is Reason.MILESTONE:
            return False
        earlier = itertools.takewhile(lambda each: each is not source, self._turns)
        return any(
            each.in_pass
            and source not in self._with.get(each, ())
            and self._saver.step - self._turns[each] < _MOST_WAITED
            for each in earlier
        )

    def _is_training(self) -> bool:
        return self.in_pass or any(each.role.trains and each.loops for each in self._loaders)

    def _in_epoch(self) -> bool:
        return any(resuming.in_epoch(each) for each in self._loaders)

    def _reentry_at(self, source: Position, walk: Pass) -> Reentry:
        ordinal = self._saver.channel.agree(WHAT, source.ordinals.in_rerun(walk, self._feed))[0]
        return self._reentry(source, "pass")._replace(ordinal=ordinal, in_epoch=self._in_epoch())

    def _reentry(self, source: Position, at: At, limit: int = 0) -> Reentry:
        name = self._loaders.name
        turns = {name(each): step for each, step in self._turns.items()}
        return Reentry(name(source), at, limit, turns=turns)

    def _may_save(self) -> bool:
        return self._saver.may_save(self._policy.is_worth_collecting())

    def _save(self, reentry: Reentry | None, unless_only_looked_at: Pass | None = None) -> None:
        saver = self._saver
        walk = unless_only_looked_at
        saver.state.keep_modes = reentry is not None
        saver.save(self._policy.owed or Reason.TIMED, _stored(reentry), resumable=walk is None)
        saver.state.keep_modes = False
        if walk is not None:
            self._unconfirmed = _Unconfirmed(walk, saver.step)
            return
        self._unconfirmed = None
        self._feed.alert = False
        saver.stop_if_told()

    # The program's own saves

    def keep_work(self) -> None:
        """Count the batches of passes without steps as done: the program is told to stop there."""
        for walk in self._stepless_passes():
            if walk.runs_ahead:
                raise CheckpointError(
                    "A Sampler cannot tell how far a pass without steps has come while a "
                    "DataLoader's workers prefetch from it. Call run.step() after each batch, or "
                    "give the DataLoader num_workers=0."
                )
            walk.is_work = True

    def _stepless_passes(self) -> list[Pass]:
        waiting = (each for each in self._loaders if each in self._feed.waiting)
        latest = (each.latest for each in waiting if not (each.role.trains and each.loops))
        return [walk for walk in latest if walk is not None and walk.state is State.LOOKING]

    def _keep_inference(self) -> bool:
        """Count passes of several batches as done, if no loader trains. Tell if there are any."""
        if any(each.role.trains for each in self._loaders):
            return False
        passes = [x for x in self._stepless_passes() if x.delivered > 1 and not x.runs_ahead]
        for walk in passes:
            walk.is_work = True
        return bool(passes)

    def save_now(self, loss: float | None, wait: bool, is_stop: bool) -> Path:
        """Write a checkpoint at once, and have it completed if more of the loop's body may follow.

        With `is_stop`, the program has been told to stop and keeps its own place.
        """
        saver = self._saver
        if self.replay is not None and (self.replay.repeating or not self.replay.is_final):
            return self.replay.path  # the earlier job has made this save
        self._unconfirmed = None
        self._saved_within = self._stepless_passes()
        is_inference = len(self._loaders) == 1 and self._keep_inference()
        has_no_loader = not self._loaders or (saver.step > self._began_at and not self.has_loader)
        is_whole = saver.channel.agree(WHAT, is_stop or is_inference or has_no_loader)[0]
        reason = Reason.MILESTONE if self._policy.owed is Reason.MILESTONE else Reason.ASKED
        reentry = _stored(self._reentry_in_pass() if is_whole else None)
        path = saver.save(
            reason, reentry, loss=loss, resumable=bool(is_whole), completes=False, wait=wait
        )
        if is_whole:
            self._feed.alert = False
            saver.stop_if_told()
        if not (is_whole and has_no_loader):
            self._policy.owe(Reason.TIMED)
            self.save_later()
        return path

    def _reentry_in_pass(self) -> Reentry | None:
        """Return the request that the leader's pass would make next, if one is under way."""
        leader = self._leader
        if leader is None or leader.latest is None or not self.in_pass:
            return None
        if leader.latest.in_steps:
            return self._reentry(leader, "steps", self._limit)
        return self._reentry_at(leader, leader.latest)

    def save_last(self, is_whole: bool) -> Path:
        """Write the checkpoint of leaving the Run, which is resumable if it `is_whole`."""
        saver = self._saver
        reentry = None
        if self.replay is not None:
            reentry = self.replay.reentry
        self._feed.leaving = True
        if self._ran_out is not None and self._ran_out[1] == saver.step and reentry is None:
            reentry = self._reentry(self._ran_out[0], "end")
        elif reentry is None:
            reentry = self._reentry_in_pass()
        # Without `epochs` or `steps`, nothing tells whether the loop had ended or was broken off.
        if reentry is not None and reentry.at == "pass" and not reentry.in_epoch:
            reentry = reentry if self.replay is not None else None
        self._keep_inference()
        reason = Reason.MILESTONE if self._policy.owed is Reason.MILESTONE else Reason.ASKED
        return saver.save(reason, _stored(reentry), resumable=is_whole, wait=True)

    def before_exit(self) -> None:
        """Call this as the program leaves the Run without an error."""
        self._end_set_up()
        if self.replay is not None:
            self.replay.at_exit()


def _stored(reentry: Reentry | None) -> dict[str, Any] | None:
    return None if reentry is None else reentry._asdict()
