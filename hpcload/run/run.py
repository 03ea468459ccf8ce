"""`Run`: checkpoints, logs and preemption around a training loop.

`Run` is the public face. `SavePolicy` decides when a save is due, `Loop` finds a point from which a
rerun can resume, `Saver` takes the save there, and `Monitor` writes the logs. All of it runs on the
thread that entered the Run.
"""

from __future__ import annotations

import contextlib
import math
import os
import time
import traceback
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, Self

from hpcload.checkpoint.fit import parts
from hpcload.checkpoint.retention import Reason
from hpcload.checkpoint.state import State
from hpcload.comm.abort import abort, say
from hpcload.comm.call import Call
from hpcload.comm.channel import shared_by_all
from hpcload.comm.preemption import Preemption, Stopped, Unhandled
from hpcload.comm.supervision import tell
from hpcload.comm.world import PREEMPTED, World, channel_of, context_of
from hpcload.errors import (
    ArgumentError,
    ArgumentTypeError,
    HpcloadError,
    MismatchError,
    amount,
    integer,
    real,
)
from hpcload.exchange.replicas import differences
from hpcload.gate import JobWide, gate_of, participant_of
from hpcload.loader.ledger import SkipLog
from hpcload.loader.position.feed import Feed, feed_of
from hpcload.probe.probe import PROBE
from hpcload.run import inbox, notices, probing, sharing
from hpcload.run.checkpointer import Checkpointer, Resumed
from hpcload.run.evaluation import Evaluations, Preemptible
from hpcload.run.hyperparameters import Change
from hpcload.run.live_changes import LiveChanges
from hpcload.run.loaders import Loaders
from hpcload.run.loop import Loop
from hpcload.run.own_saves import OwnSaves
from hpcload.run.restarts import take_restarts, tell_step
from hpcload.run.save_interval import SaveInterval
from hpcload.run.save_policy import SavePolicy
from hpcload.run.saver import Saver
from hpcload.run.telemetry.monitor import Monitor
from hpcload.store.storage import urls
from hpcload.trees import walk

_STEP = Call(notices.WHAT)
_CHECK_SPACING = 8  # the state is checked at a job's steps 1, 8, 64 and so on
_SAME_LOSS = 1e-6  # relative: ranks that each evaluate all the data may round differently
_HALF_ACCUMULATED = (
    "The Run ends with gradients half accumulated, so a rerun goes on from the checkpoint before, "
    "and the last state is for load_checkpoint alone. Call opt.flush() or grads.reduce() first."
)


def _period(name: str, steps: int | None) -> int:
    if steps is None:
        return 0
    return integer(name, steps, 1)


def _absolute(path: str | os.PathLike[str]) -> Path:
    if urls.looks_like_url(os.fspath(path)):
        raise ArgumentError(
            f"A run's checkpoints need a file system, not the URL "
            f"{urls.without_secrets(os.fspath(path))!r}. Give a folder that the nodes share, and "
            "copy checkpoints to and from the bucket."
        )
    return Path(path).expanduser().absolute()


class Run:
    """Checkpoints, logs and preemption for a loop. Entering restores `state` in place. Collective.

    `state` maps names to arrays, generators and anything with `state_dict` and `load_state_dict`,
    or to containers of those and of plain values. Each save reads that dict afresh. A save that is
    due is taken when the loop next asks a loader of the state for a batch or an epoch, or in `step`
    if it has none. Leaving the block without an error saves.

    - `save_every` steps or `save_seconds` start a save in the background. With "auto" seconds,
      it saves as often as keeps the measured cost under 1% of the time. None turns that off.
    - `keep` is how many steps' checkpoints stay, beside the best and one "auto". None keeps all.
    - `keep_every` saves at each multiple of this step, and never prunes those.
    - `start_from` is a checkpoint or another run's folder, to start from while this run has no
      checkpoint. It is never changed.
    - `time_limit` is the job's wall time in seconds, counted from `init`.
    - `check_every` compares the ranks' arrays at every so many steps.
    - `progress` shows a bar, which `total_steps` gives an end.
    - `tensorboard` also writes the logged values there, and `trace` all ranks' time for Perfetto.
    """

    def __init__(
        self,
        world: World,
        directory: str | os.PathLike[str],
        *,
        state: Mapping[str, Any],
        save_every: int | None = None,
        save_seconds: float | str | None = "auto",
        keep: int | None = 3,
        keep_every: int | None = None,
        start_from: str | os.PathLike[str] | None = None,
        time_limit: float | None = None,
        check_every: int | None = None,
        progress: bool = True,
        total_steps: int | None = None,
        tensorboard: bool = False,
        trace: bool = False,
    ) -> None:
        self._world = world
        channel = channel_of(world)
        self._channel = channel
        with channel.together("Run") as details:
            self._directory = _absolute(directory)
            self._state = State(state)
            periods = (_period("save_every", save_every), _period("keep_every", keep_every))
            self._check_every = _period("check_every", check_every)
            if time_limit is not None:
                time_limit = amount("time_limit", time_limit)
            if total_steps is not None:
                total_steps = integer("total_steps", total_steps)
            self._display = total_steps, bool(tensorboard), bool(trace), bool(progress)
            if keep is not None:
                keep = integer("keep", keep, 1)
            origin = None
            if start_from is not None:
                start_from = os.fspath(start_from)
                origin = _absolute(start_from)
            if PROBE is not None:
                if origin is not None:
                    origin = PROBE.locate(origin)
                self._directory = PROBE.redirect(self._directory)
            self._checkpointer = Checkpointer(world, self._directory, self._state, keep, origin)
            interval = SaveInterval(save_seconds, world.rank, self._checkpointer.cpu_seconds)
            details.update(directory=os.fspath(directory), trace=bool(trace))
            if not context_of(world).parts:  # else stages may differ: see `sharing.divide`
                details.update(state=list(state))
            details.update(save_every=periods[0], keep_every=periods[1])
            details.update(check_every=self._check_every, save_seconds=save_seconds)
            details.update(start_from=start_from)
        context = context_of(world)
        self._live = state
        self._gate = gate_of(context)
        self._unhandled = context.root.attribute(Unhandled)
        self._preemption = Preemption(context.began, time_limit, self._unhandled.signal)
        self._monitor = Monitor(channel, self._directory)
        self._changes = LiveChanges(self._directory, self._monitor)
        self._values = MappingProxyType(self._changes.hyperparameters.values)
        self._policy = SavePolicy(*periods, interval)
        self._loaders = Loaders(self._state)
        self._saver = Saver(
            channel,
            self._gate,
            self._state,
            self._loaders,
            self._checkpointer,
            self._policy,
            self._preemption,
            self._monitor,
            self._changes,
        )
        self._closers = contextlib.ExitStack()
        self._phase = "new"
        self._replica_check_due = False  # `check_every` waits for the end of an update

    @property
    def directory(self) -> Path:
        """The folder of the checkpoints and logs, as an absolute path."""
        return self._directory

    @property
    def global_step(self) -> int:
        """How often `step` has been called, in this job and those before."""
        return self._saver.step

    @property
    def epoch(self) -> int | None:
        """The epoch of the first loader or sampler in `state`, if there is one."""
        return self._loaders.epoch

    @property
    def finished(self) -> bool:
        """Whether `finish` has been called, in this job or one before."""
        return self._saver.finished

    @property
    def best_loss(self) -> float | None:
        """The lowest loss that `save` has been given."""
        return self._checkpointer.best_loss

    @property
    def hyperparameters(self) -> Mapping[str, Any]:
        """The present value of each registered name: a live, read-only view."""
        return self._values

    def __enter__(self) -> Self:
        if self._phase != "new":
            raise HpcloadError("A Run can be entered once. Make another to resume.")
        self._phase = "open"
        try:
            self._preemption.listen(context_of(self._world).watchdog)
            resumed = self._restore()
            self._start_logs(resumed)
            self._closers.enter_context(self._state.watching(self._world, lambda: self._saver.step))
            self._loop.start(resumed)
        except BaseException:
            self._close()
            raise
        step = self._saver.step
        self._policy.interval.restart(time.monotonic())
        self._policy.start(step)
        self._messenger = notices.Messenger(self._saver)
        self._evaluations = Evaluations(self._saver, self._loop)
        self._own_saves = OwnSaves(self._saver, self._loop, self._feed)
        self._entries = len(self._live)
        self._began_at = step
        self._check_state_at = step + 1
        self._next_check_at = step + 1
        if PROBE is not None:
            probing.report_entry(PROBE, self._saver)
        return self

    def _restore(self) -> Resumed | None:
        gate = self._gate
        # An earlier Run of this process may have ended with gradients half accumulated. They are
        # still there, so its last checkpoint will do, though no other process could resume it.
        final = None
        if gate.final and not self._saver.may_save():
            final = gate.final
        gate.before_run()
        with self._channel.together("entering a Run"):
            self._loaders.find()
        context = context_of(self._world)
        division = sharing.divide(context, self._loaders, list(self._live))
        self._checkpointer.division = division
        sharing.align_generators(division)
        self._feed: Feed[Any] = feed_of(division.context)
        self._loop: Loop = Loop(self._saver, self._feed)
        self._closers.enter_context(self._feed.watched(self._loop, self._loaders))
        if division.is_split:
            self._closers.enter_context(sharing.forwarding_batches(division, context))
            self._monitor.timers.append(division.part.timer)
        for timer in self._monitor.timers:
            timer.training = self._loaders.timed  # leave evaluation out of the throughput
        resumed = self._checkpointer.open(final)
        if resumed is not None:
            self._saver.restore(resumed)
        return resumed

    def _start_logs(self, resumed: Resumed | None) -> None:
        step = self._saver.step
        self._monitor.start(step, *self._display)
        with self._monitor.writing():
            if self._world.rank == 0:
                inbox.make(self.directory)
                saved_at = 0.0
                if resumed is not None:
                    saved_at = resumed.facts["time"]
                for facts in take_restarts(self.directory, saved_at):
                    self._monitor.event("restart", step, **facts)
                for each in self._loaders:
                    if each.source_changes:
                        name = self._loaders.name(each)
                        self._monitor.event("sources", step, loader=name, **each.source_changes)
                tell_step(self.directory, step)
        skips = context_of(self._world).root.attribute(SkipLog)
        self._closers.callback(setattr, skips, "listener", skips.listener)
        skips.listener = lambda record: self._monitor.skipped(self._saver.step, record)

    def _require_open(self) -> None:
        if self._phase != "open":
            raise HpcloadError("Use the Run within its block: `with hpcload.Run(...) as run:`.")

    def step(self) -> None:
        """Count a step, and learn what is due. Collective.

        A save, and the exit with status 75 of a preempted job, follow at the loop's next request
        to its loader, or here if it has none.
        """
        if self._phase != "open":  # tested here and in `log` to spare each step a call
            self._require_open()
        saver = self._saver
        feed = self._feed
        policy = self._policy
        step = saver.step + 1
        saver.step = step
        feed.run_steps += 1
        if (feed.busy or feed.alert) and not self._loop.on_step():
            if PROBE is not None:
                PROBE.forget_step()
            return
        now = time.monotonic()
        is_save_late = now > policy.interval.soonest and policy.interval.due(now)
        must_check = self._gate.unchecked or len(self._live) != self._entries
        has_notice = bool(
            self._preemption.look(now)
            or now > self._messenger.tick_at
            or self._changes.pending
            or is_save_late
            or must_check
            or self._checkpointer.failed
        )
        # An ordinary step costs this one sync point. Notices travel only if some rank has one.
        if self._channel.synchronize(_STEP, has_notice)[1]:
            self._entries = len(self._live)
            self._messenger.share(now, is_save_late, must_check)
        if step >= self._next_check_at:
            self._run_checks(step)
        if PROBE is not None:
            probing.report_step(PROBE, saver)
        if step >= policy.due_at:
            policy.on_step(step)
        if policy.owed is not None:
            self._loop.save_owed()

    def _run_checks(self, step: int) -> None:
        """Do the checks that are due, and note when the next is."""
        # Training makes state, such as an optimizer's, that the check on entry could not see.
        if step >= self._check_state_at:
            self._check_state_at = self._began_at + _CHECK_SPACING * (step - self._began_at)
            self._saver.check()
        self._next_check_at = self._check_state_at
        every = self._check_every
        if not every:
            return
        self._replica_check_due |= step % every == 0
        # Within an update, buffers are not yet averaged.
        if self._replica_check_due and self._saver.may_save(collect=False):
            self._replica_check_due = False
            with self._channel.together(_STEP.what):
                self._check_replicas()
        check_at = step - step % every + every
        if self._replica_check_due:
            check_at = step + 1
        self._next_check_at = min(self._next_check_at, check_at)

    def _check_replicas(self) -> None:
        def own(_: walk.Path, each: Any) -> Any:
            if isinstance(participant_of(each), JobWide):
                return None
            return each

        channel = self._checkpointer.division.part
        found = differences(
            channel, _STEP.what, walk.map_leaves(own, self._state.declared(), parts)
        )
        if found:
            text = (
                f"At step {self.global_step:,} the state of {channel.topology.names(found[0])} "
                f"differs from the other ranks' in {found[1][:5]}. Look for an update that uses "
                "local values."
            )
            raise shared_by_all(MismatchError(text))

    def finish(self) -> None:
        """Stop early for good: `epochs` and `steps` of the state's loaders end. Collective.

        They yield nothing in reruns either. It saves as `save` does, or after the update if
        gradients are half accumulated.
        """
        self._require_open()
        self._channel.agree("run.finish")
        if self._saver.finished or self._loop.repeating:
            return
        self._saver.finished = True
        if self._saver.may_save():
            self._own_saves.save(None, wait=True)
        else:
            self._policy.owe(Reason.ASKED)

    def save(self, loss: float | None = None, *, wait: bool = True) -> Path:
        """Save now, and return the checkpoint's path, which stays until it is pruned. Collective.

        In a loop over a loader, a rerun can resume from it once the loop has got its next batch,
        or at the end of a pass a step later. Without `wait`, the writing may take longer still.
        The checkpoint with the lowest `loss` is kept as the best, so all ranks that give one must
        give the same. After `preempted` was true, the job exits with status 75.
        """
        self._require_open()
        with self._channel.together("run.save") as details:
            if loss is not None:
                loss = real("loss", loss)
            details["wait"] = bool(wait)
        loss = self._common_loss(loss)
        if not self._saver.may_save():
            text = "Gradients are half accumulated. Call opt.flush() or grads.reduce() first."
            raise shared_by_all(ArgumentError(text))
        self._poll_preemption()
        return self._own_saves.save(loss, bool(wait))

    def _common_loss(self, loss: float | None) -> float | None:
        """Return the loss that any rank gave, or raise if two gave different ones. Collective."""
        losses = self._channel.gather("run.save", loss)
        given = {rank: each for rank, each in enumerate(losses) if each is not None}
        if not given:
            return None
        first = min(given)
        value = given[first]
        for rank, other in given.items():
            both_nan = math.isnan(value) and math.isnan(other)
            if not (both_nan or math.isclose(value, other, rel_tol=_SAME_LOSS)):
                text = (
                    f"run.save got loss={value!r} on rank {first} but {other!r} on rank {rank}, so "
                    "the best checkpoint would depend on the ranks. Give it the mean over all of "
                    "them, from metrics.reduce()."
                )
                raise shared_by_all(ArgumentError(text))
        return value

    def _poll_preemption(self) -> None:
        reason = self._preemption.look(time.monotonic())
        if self._channel.agree("run.preempted", bool(reason))[1]:
            self._policy.stop(self._channel.merge("run.preempted", reason, max))

    def preempted(self) -> bool:
        """Tell whether the job must stop, as the next `save` then does. Collective.

        It is false while gradients are half accumulated, since the job cannot stop then.
        """
        self._require_open()
        self._poll_preemption()
        if not self._policy.stopping or self._loop.replay is not None or not self._saver.may_save():
            return False
        self._own_saves.note_preemption_seen()
        return True

    def preemptible(self, batches: Iterable[Any]) -> Iterable[Any]:
        """Return `batches` for an evaluation that preemption may stop. Passes are collective.

        Call it before training: from then on the end of each epoch saves. The job exits with
        status 75 between two batches, and a rerun does again all that followed the last checkpoint.
        """
        self._require_open()
        if not (hasattr(batches, "__iter__") or hasattr(batches, "__getitem__")):
            raise ArgumentTypeError(f"batches must be iterable, not {type(batches).__name__}.")
        self._loop.evaluates = True
        return Preemptible(self._evaluations, batches)

    def log(self, values: Mapping[str, Any], weight: float | None = None) -> None:
        """Log numbers at this step. The line holds each name's weighted mean over the ranks.

        The default weight is this rank's rows of the batch, or 1 outside a pass. A tensor is read
        later, so the call does not wait for its device.
        """
        if self._phase != "open":
            self._require_open()
        self._monitor.log_buffer.add(self._saver.step, values, weight, self._feed.updates)

    def register(self, name: str, kind: type, default: Any) -> None:
        """Declare a hyperparameter of type float, int, bool or str. Collective.

        A change made before a resume wins over `default`.
        """
        self._require_open()
        with self._channel.together("run.register") as details:
            self._changes.hyperparameters.register(name, kind, default)
            details[name] = self._values[name]

    def set(self, name: str, value: Any) -> None:
        """Change a hyperparameter from any one rank. All ranks have it after the next `step`."""
        self._require_open()
        if not self._loop.repeating:
            self._changes.request(name, value, f"rank {self._world.rank}")

    def changes(self, since: int = 0) -> list[Change]:
        """Return the changes of hyperparameters after version `since`."""
        return self._changes.hyperparameters.changes[integer("since", since) :]

    def advise_batch_size(self, current: int, *, memory: float | None = None) -> int | None:
        """Return the batch size to go on with, or None if no step has run at `current`. Collective.

        `memory` is the fraction in use of some other limit than the host's, such as a GPU's.
        """
        self._require_open()
        with self._channel.together("run.advise_batch_size") as details:
            current = integer("current", current, 1)
            details["current"] = current
            share = -1.0  # loses to any rank's real one
            if memory is not None:
                share = amount("memory", memory, zero=True)
            if share > 1:
                raise ArgumentError(f"memory is a fraction from 0 to 1, not {memory}.")
        fullest = self._channel.merge("run.advise_batch_size", share, max)
        if self._loop.replay is None:
            self._monitor.flush(self.global_step, self.epoch)
        if fullest < 0:
            return self._monitor.advisor.advise(current)
        return self._monitor.advisor.advise(current, fullest)

    def _close(self) -> None:
        stopping = bool(self._policy.stopping)
        self._phase = "closed"
        for timer in self._monitor.timers:
            timer.training = []
        self._unhandled.signal = ""
        if not stopping:  # a later Run must still act on it
            self._unhandled.signal = self._preemption.signalled
        with contextlib.ExitStack() as stack:
            stack.callback(self._preemption.release, stopping)
            stack.callback(self._checkpointer.close)
            stack.callback(self._closers.close)
            self._monitor.close()

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        signal = ""
        if isinstance(error, Exception):
            signal = self._preemption.arrived()
        if isinstance(error, Stopped):
            signal = error.reason
        try:
            if error is None:
                self._leave()
            elif not self._saver.stopped:  # it may be this rank's alone, so nothing collective
                tell_step(self.directory, self.global_step)
                with contextlib.suppress(OSError):
                    reason = signal or type(error).__name__
                    self._monitor.event("end", self.global_step, reason=reason)
            if signal:
                self._policy.stop(signal)
        finally:
            self._close()
        if PROBE is not None and (error is None or self._saver.stopped):
            PROBE.leave_run(self._saver.stopped)
        if signal and isinstance(error, Exception):
            self._exit_after(signal, error)

    def _leave(self) -> None:
        self._channel.agree("the end of a Run")
        if self._saver.stopped:  # the program has caught the exit within the block
            return
        self._loop.before_exit()
        whole = self._saver.may_save()
        if not whole and self._world.rank == 0:
            warnings.warn(_HALF_ACCUMULATED, RuntimeWarning, stacklevel=3)
        path = self._own_saves.save_last(whole)
        self._gate.final = None
        if not whole:
            self._gate.final = path
        # A program that left its loop of its own accord is done, and must not be requeued.
        if (
            self._own_saves.saw_preemption
            or self._loop.has_run_out
            or not self._loop.expects_request
        ):
            self._saver.stop_if_preempted()
        self._policy.stopping = ""
        self._saver.end_logs()

    def _exit_after(self, signal: str, error: BaseException) -> None:
        """End a job that failed after a signal to stop, as when that has killed its workers."""
        text = (
            f"{''.join(traceback.format_exception(error))}That error followed {signal}, so the job "
            f"stops as preempted. Rerun to resume from step {self._saver.saved_step:,}."
        )
        if self._world.size > 1:  # the others may be waiting for this rank
            tell("stop", status=PREEMPTED)
            abort(text, PREEMPTED)
        say(text)
        raise SystemExit(PREEMPTED) from error
