"""A training run that survives being stopped."""

from __future__ import annotations

import contextlib
import math
import operator
import os
import time
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple, Self

from hpcload.checkpoint.fit import parts
from hpcload.checkpoint.state import State
from hpcload.comm.abort import say
from hpcload.comm.call import Call
from hpcload.comm.channel import shared_by_all
from hpcload.comm.world import PREEMPTED, World, channel_of, context_of
from hpcload.errors import (
    ArgumentError,
    ArgumentTypeError,
    CheckpointError,
    HpcloadError,
    MismatchError,
    amount,
    integer,
    real,
)
from hpcload.exchange.replicas import differences
from hpcload.gate import Gate, JobWide, Participant, participant_of
from hpcload.loader.loader import Loader
from hpcload.loader.order.cursor import Cursor, note_step
from hpcload.run import evaluation, inbox
from hpcload.run.checkpointer import Checkpointer
from hpcload.run.hyperparameters import Change, Hyperparameters
from hpcload.run.preemption import Preemption, Unhandled
from hpcload.run.restarts import take_restarts, tell_step
from hpcload.run.save_interval import SaveInterval
from hpcload.run.telemetry.monitor import Monitor
from hpcload.trees import walk

_STEP = Call("run.step")
_TICK = 1.0  # seconds between writes of the logs
_LONG_WINDOW, _COLLECT_EVERY = 1000, 100  # steps
_REHEARSALS = 8  # of a save: at a job's steps 1, 8, 64 and so on
_HALF_ACCUMULATED = (
    "The Run ends with gradients half accumulated, so a rerun goes on from the checkpoint before, "
    "and the last state is for load_checkpoint alone. Call opt.flush() or grads.reduce() first."
)


class _News(NamedTuple):
    """What some rank has to tell all others."""

    stop: str
    save: bool
    tick: bool
    failed: bool
    changes: list[tuple[str, Any, str]]

    def __or__(self, other: _News) -> _News:
        flags = (ours or theirs for ours, theirs in zip(self[:-1], other, strict=False))
        return _News(*flags, self.changes + other.changes)  # type: ignore[arg-type, call-arg]


class Run:
    """Checkpoints, logs and preemption for a loop. Entering restores `state` in place. Collective.

    `state` maps names to arrays, generators and anything with `state_dict` and `load_state_dict`,
    or to containers of those and of plain values. Each save reads that dict afresh. Leaving the
    block without an error saves.

    - `save_every` steps or `save_seconds` start a save in the background. With "auto" seconds,
      it saves as often as keeps the measured cost under 1% of the time.
    - `keep` is how many checkpoints stay, beside the best.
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
        save_seconds: float | str | None = None,
        keep: int = 3,
        time_limit: float | None = None,
        check_every: int | None = None,
        progress: bool = True,
        total_steps: int | None = None,
        tensorboard: bool = False,
        trace: bool = False,
    ) -> None:
        self._world, self._channel = world, (channel := channel_of(world))
        with channel.together("Run") as details:
            self._directory, self._state = Path(directory).expanduser().absolute(), State(state)
            self._save_every = 0 if save_every is None else integer("save_every", save_every, 1)
            self._check_every = 0 if check_every is None else integer("check_every", check_every, 1)
            time_limit = None if time_limit is None else amount("time_limit", time_limit)
            total_steps = None if total_steps is None else integer("total_steps", total_steps)
            self._display = total_steps, bool(tensorboard), bool(trace), bool(progress)
            self._checkpointer = Checkpointer(
                world, self.directory, self._state, integer("keep", keep, 1)
            )
            self._interval = SaveInterval(save_seconds, world.rank, self._checkpointer.cpu_seconds)
            details.update(directory=os.fspath(directory), state=list(state), trace=bool(trace))
            details.update(save_every=self._save_every, check_every=self._check_every)
        self._monitor = Monitor(channel, self.directory)
        context = context_of(world)
        self._gate, self._unhandled = context.attribute(Gate), context.attribute(Unhandled)
        self._preemption = Preemption(context.began, time_limit, self._unhandled.signal)
        self._hyper, self._changes = Hyperparameters(), list[tuple[str, Any, str]]()
        self._values = MappingProxyType(self._hyper.values)
        self._replies: list[Path] = []
        self._step, self._phase = 0, "new"
        self._owed, self._stopping = False, ""  # a save that is due; why the job must stop
        self._unchecked, self._put_off, self._finished = False, 0, False
        self._evaluates = False
        # The step of the newest checkpoint, and the loaders' progress then, if this job saved it.
        self._saved_at: tuple[int, dict[Cursor, object] | None] = 0, None

    @property
    def directory(self) -> Path:
        """The folder of the checkpoints and logs, as an absolute path."""
        return self._directory

    @property
    def global_step(self) -> int:
        """How often `step` has been called, in this job and those before."""
        return self._step

    @property
    def epoch(self) -> int | None:
        """The epoch of the first loader or sampler in `state`, if there is one."""
        return next((each.epoch for each in self._cursors()), None)

    @property
    def finished(self) -> bool:
        """Whether `finish` has been called, in this job or one before."""
        return self._finished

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
            # In the process that left a window open, the gradients are still there to go on from.
            final = self._gate.final if self._gate.final and not self._may_save() else None
            self._gate.before_run()
            # Evaluation would make the throughput swing.
            self._channel.timer.training = [
                participant_of(each) for each in self._state.objects() if isinstance(each, Loader)
            ]
            saved, same_ranks = self._checkpointer.open(final)
            if saved is not None:
                self._step, self._saved_at = saved["step"], (saved["step"], None)
                self._mark_finished(saved.get("finished", False))
                for name, cursor in self._named_cursors().items():
                    cursor.trains |= name in saved.get("training", ())
                self._interval.cost = saved.get("save_cost", self._interval.cost)
                self._hyper.changes = [Change(*change) for change in saved["changes"]]
                if self._world.rank == 0:
                    self._changes = list(saved.get("pending", ()))
                self._monitor.restore(saved["monitor"], same_ranks)
            self._monitor.start(self._step, *self._display)
            with self._monitor.writing():
                if self._world.rank == 0:
                    inbox.make(self.directory)
                    for facts in take_restarts(self.directory, (saved or {}).get("time", 0.0)):
                        self._monitor.event("restart", self._step, **facts)
                    tell_step(self.directory, self._step)
        except BaseException:
            self._close()
            raise
        self._interval.restart(now := time.monotonic())
        self._began_at, self._rehearse_at = self._step, self._step + 1
        self._tick_at = now + _TICK if self._world.rank == 0 else math.inf
        return self

    def _require_open(self) -> None:
        if self._phase != "open":
            raise HpcloadError("Use the Run within its block: `with hpcload.Run(...) as run:`.")

    def step(self) -> None:
        """Count a step, do what is due, and exit with status 75 if preempted. Collective."""
        if self._phase != "open":  # here and in `log`, the call would cost more than the work
            self._require_open()
        self._step = step = self._step + 1
        before_evaluation = note_step() and self._evaluates
        now = time.monotonic()
        late = before_evaluation or (now > self._interval.soonest and self._interval.due(now))
        news = self._preemption.look(now) or now > self._tick_at or late or self._changes
        if self._channel.synchronize(_STEP, bool(news or self._checkpointer.failed))[1]:
            self._share_news(now, late)
        if step == self._rehearse_at:
            self._rehearse()
        if self._check_every and step % self._check_every == 0:
            self._unchecked = True
        if self._save_every and step % self._save_every == 0:
            self._owed = True
        if self._owed or self._stopping or self._unchecked:
            self._catch_up()

    def _rehearse(self) -> None:
        """Look early at state that only training makes, such as an optimizer's."""
        self._rehearse_at = self._began_at + _REHEARSALS * (self._step - self._began_at)
        self._check_trained()
        # Restoring modes would train in eval mode after a save that followed an evaluation.
        if (names := self._state.check_modes()) and self._world.rank == 0:
            warnings.warn(
                f"{', '.join(names[:5])} was in eval mode when saved, and a resume does not "
                "restore that. Set it by a condition that goes on holding, such as `epoch >= 4`.",
                RuntimeWarning,
                stacklevel=3,
            )
        try:
            self._checkpointer.rehearse()
        except CheckpointError as error:
            self._rehearse_at = 0
            warnings.warn(f"The next save will fail: {error}", RuntimeWarning, stacklevel=3)

    def _check_trained(self) -> None:
        if (names := self._state.check_trained()) and self._world.rank == 0:
            warnings.warn(
                f"requires_grad of {', '.join(names[:5])} is not as it was when saved, and a "
                "resume does not restore it. Freeze and unfreeze by a condition that goes on "
                "holding, such as `run.global_step >= 4`.",
                RuntimeWarning,
                stacklevel=4,
            )

    def _mark_finished(self, finished: bool) -> None:
        self._finished |= finished
        for each in self._participants():
            each.run_finished = finished

    def finish(self) -> None:
        """Stop early for good: `epochs` of the state's loaders ends, in reruns too. Collective.

        It saves at once, or after the update if gradients are half accumulated.
        """
        self._require_open()
        self._channel.agree("run.finish")
        self._owed |= not self._finished
        self._mark_finished(True)
        if self._owed and self._may_save():
            self._save(None, wait=True)

    def _participants(self) -> Iterator[Participant]:
        return filter(None, map(participant_of, self._state.objects()))

    def _cursors(self) -> Iterator[Cursor]:
        return (each for each in self._participants() if isinstance(each, Cursor))

    def _named_cursors(self) -> dict[str, Cursor]:
        found = (
            (path, participant_of(x)) for path, x in walk.leaves(self._state.declared(), parts)
        )
        return {str(walk.name_of(path)): each for path, each in found if isinstance(each, Cursor)}

    def _may_save(self, collect: bool = True) -> bool:
        return self._gate.is_open(self._channel, self._participants(), collect)

    def _catch_up(self) -> None:
        # Within an update, gradients are in no checkpoint and buffers are not yet averaged.
        if not self._may_save(bool(self._stopping) or (self._put_off + 1) % _COLLECT_EVERY == 0):
            self._put_off += 1
            if self._put_off == _LONG_WINDOW and self._world.rank == 0:
                text = f"Saving has waited {_LONG_WINDOW:,} steps for gradients to be reduced."
                warnings.warn(text, RuntimeWarning, stacklevel=3)
            return
        unchecked, self._unchecked, self._put_off = self._unchecked, False, 0
        if unchecked:
            self._check_replicas()
        if self._owed or self._stopping:
            self._save(None, wait=False)

    def _check_replicas(self) -> None:
        def own(_: walk.Path, each: Any) -> Any:
            return None if isinstance(participant_of(each), JobWide) else each

        held, channel = walk.map_leaves(own, self._state.declared(), parts), self._channel
        if found := differences(channel, _STEP.what, held):
            text = (
                f"At step {self._step:,} the state of {channel.topology.names(found[0])} differs "
                f"from the other ranks' in {found[1][:5]}. Look for an update that uses local "
                "values."
            )
            raise shared_by_all(MismatchError(text))

    def _share_news(self, now: float, late: bool) -> None:
        tick = now > self._tick_at
        with self._channel.together(_STEP.what):
            if tick:
                self._tick_at = now + _TICK
                self._read_inbox()
        # A change from outside is saved at once, since a rerun would not make it again.
        save = late or bool(self._replies)
        mine = _News(self._preemption.reason, save, tick, self._checkpointer.failed, self._changes)
        news = self._channel.merge(_STEP.what, mine, _News.__or__)
        self._changes, self._stopping = [], self._stopping or news.stop
        self._owed |= news.save
        if news.failed:
            self._checkpointer.wait()
        with self._monitor.writing():
            for change in [self._hyper.apply(self._step, *each) for each in news.changes]:
                facts = {"number": change.version, "name": change.name, "value": change.value}
                self._monitor.event("change", self._step, **facts, source=change.source)
            while self._replies:
                inbox.reply(self._replies.pop(), step=self._step)
        if news.tick:
            self._monitor.flush(self._step, self.epoch)

    def _read_inbox(self) -> None:
        for path, texts in inbox.take_requests(self.directory):
            try:
                values = {name: self._hyper.parse(name, text) for name, text in texts.items()}
            except HpcloadError as error:
                inbox.reply(path, step=self._step, error=str(error))
            else:
                self._changes += [(name, value, "hpcload set") for name, value in values.items()]
                self._replies.append(path)

    def save(self, loss: float | None = None, *, wait: bool = True) -> Path:
        """Save now, and return the checkpoint's path; exit with status 75 if preempted. Collective.

        The checkpoint with the lowest `loss`, which is rank 0's, is kept as the best.
        """
        self._require_open()
        with self._channel.together("run.save") as details:
            loss = None if loss is None else real("loss", loss)
            details["wait"] = bool(wait)
        if not self._may_save():
            text = "Gradients are half accumulated. Call opt.flush() or grads.reduce() first."
            raise shared_by_all(ArgumentError(text))
        self.preempted()
        return self._save(self._channel.share("run.save", lambda: loss), wait=wait)

    def _save(
        self, loss: float | None, *, wait: bool, last: bool = False, whole: bool = True
    ) -> Path:
        self._owed, logs, began = False, self._monitor.logs, time.monotonic()
        wait = bool(wait or self._stopping)
        self._interval.measure()
        self._monitor.flush(self._step, self.epoch)
        timer = self._channel.timer
        with timer.booking("saving", "checkpoint"), timer.awaiting("a save"):
            facts = {
                "step": self._step,
                "time": time.time(),
                "save_cost": self._interval.cost,
                "finished": self._finished,
                "training": [name for name, each in self._named_cursors().items() if each.trains],
                "changes": [list(change) for change in self._hyper.changes],
                "pending": self._channel.merge("run.save", self._changes, operator.add),
                "monitor": self._monitor.state(),
            }
            self._gate.before_save(self._channel, self._participants())
            path = self._checkpointer.save(
                self._step, loss, facts, [logs.metrics] if logs else [], whole, wait
            )
            if wait:
                self._checkpointer.finish()
        self._interval.restart(now := time.monotonic(), now - began)
        self._preemption.longest_save = self._checkpointer.longest
        self._saved_at = self._step, {each: each.progress for each in self._cursors()}
        if self._stopping or last:
            self._end()
        return path

    def _end(self) -> None:
        """Complete the logs, and exit if the job must stop."""
        self._monitor.flush(self._step, self.epoch, last=True)
        with self._monitor.writing():
            self._monitor.finish(self._step, self.epoch)
            self._monitor.event("end", self._step, reason=self._stopping or "finished")
        if self._stopping:
            self._close()
            if self._world.rank == 0:
                say(f"stopping for {self._stopping}: saved step {self._step:,}. Rerun to resume.")
            raise SystemExit(PREEMPTED)

    def preempted(self) -> bool:
        """Tell whether the job must stop, as the next `step` or `save` then does. Collective.

        It is false while gradients are half accumulated, since the job cannot stop then.
        """
        self._require_open()
        reason = self._preemption.look(time.monotonic())
        if self._channel.agree("run.preempted", bool(reason))[1]:
            self._stopping = self._channel.merge("run.preempted", reason, max)
        if not (self._stopping and self._may_save()):
            return False
        for each in self._cursors():
            each.note_preemption()
        return True

    def preemptible(self, batches: Iterable[Any]) -> Iterable[Any]:
        """Return `batches` for an evaluation that preemption may stop. Passes are collective.

        Call it before training: from then on the last step of each epoch saves. The job exits with
        status 75 between two batches, and a rerun does again all that followed that step. An
        evaluation that a rerun would skip goes on to its end.
        """
        self._require_open()
        if not (hasattr(batches, "__iter__") or hasattr(batches, "__getitem__")):
            raise ArgumentTypeError(f"batches must be iterable, not {type(batches).__name__}.")
        self._evaluates = True
        if isinstance(cursor := participant_of(batches), Cursor):
            cursor.evaluates = True
        return evaluation.Preemptible(self._channel, batches, self._look, self._stop_evaluating)

    def _rerun_comes_here(self) -> bool:
        step, progress = self._saved_at
        if step != self._step or progress is None:
            return step == self._step
        still = [each for each, saved in progress.items() if each.progress == saved]
        return len(still) < len(progress) and not any(each.ahead_of_loop for each in still)

    def _look(self) -> str:
        self._require_open()
        if self._rerun_comes_here():
            return self._preemption.look(time.monotonic())
        return self._preemption.reason  # the time limit must allow for the whole evaluation

    def _stop_evaluating(self, reason: str) -> None:
        # Saving now would keep half an evaluation's sums, or weights that were swapped in for it.
        if self._channel.agree(evaluation.WHAT, self._rerun_comes_here())[0]:
            self._stopping = reason
            self._checkpointer.finish()
            self._end()
        elif self._world.rank == 0:
            say(f"finishing the evaluation despite {reason}, since a rerun would skip it.")

    def log(self, values: Mapping[str, Any], weight: float = 1.0) -> None:
        """Log numbers at this step. The line holds each name's weighted mean over the ranks."""
        if self._phase != "open":
            self._require_open()
        self._monitor.log_buffer.add(self._step, values, weight)

    def register(self, name: str, kind: type, default: Any) -> None:
        """Declare a hyperparameter of type float, int, bool or str. Collective.

        A change made before a resume wins over `default`.
        """
        self._require_open()
        with self._channel.together("run.register") as details:
            self._hyper.register(name, kind, default)
            details[name] = self._hyper.values[name]

    def set(self, name: str, value: Any) -> None:
        """Change a hyperparameter from any one rank. All ranks have it after the next `step`."""
        self._require_open()
        self._changes.append((name, self._hyper.check(name, value), f"rank {self._world.rank}"))

    def changes(self, since: int = 0) -> list[Change]:
        """Return the changes of hyperparameters after version `since`."""
        return self._hyper.changes[integer("since", since) :]

    def advise_batch_size(self, current: int, *, memory: float | None = None) -> int | None:
        """Return the batch size to go on with, or None if no step has run at `current`. Collective.

        `memory` is the fraction in use of some other limit than the host's, such as a GPU's.
        """
        self._require_open()
        with self._channel.together("run.advise_batch_size") as details:
            details["current"] = current = integer("current", current, 1)
            share = -1.0 if memory is None else amount("memory", memory, zero=True)
            if share > 1:
                raise ArgumentError(f"memory is a fraction from 0 to 1, not {memory}.")
        fullest = self._channel.merge("run.advise_batch_size", share, max)
        self._monitor.flush(self._step, self.epoch)
        return self._monitor.advisor.advise(current, None if fullest < 0 else fullest)

    def _close(self) -> None:
        self._phase, self._channel.timer.training = "closed", []
        self._mark_finished(False)
        self._unhandled.signal = "" if self._stopping else self._preemption.signalled
        with contextlib.ExitStack() as stack:
            stack.callback(self._preemption.release, bool(self._stopping))
            stack.callback(self._checkpointer.close)
            self._monitor.close()

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        try:
            if error is None and self._phase == "open":
                self._channel.agree("the end of a Run")
                if not (whole := self._may_save()) and self._world.rank == 0:
                    warnings.warn(_HALF_ACCUMULATED, RuntimeWarning, stacklevel=2)
                self._check_trained()
                path = self._save(None, wait=True, last=True, whole=whole)
                self._gate.final = None if whole else path
            elif self._phase == "open":  # it may be this rank's alone, so nothing collective
                tell_step(self.directory, self._step)
                with contextlib.suppress(OSError):
                    self._monitor.event("end", self._step, reason=type(error).__name__)
        finally:
            self._close()
