"""A run's checkpoints: the one that a job starts from, and those that it adds.

`Run` calls `open` on entry and `close` on exit, and `Saver` calls `save`. This module chooses the
folders and tracks the best one. `hpcload.checkpoint` reads the files, and writes them in the
background.
"""

import contextlib
import functools
import math
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from hpcload.checkpoint import encoding, folders, links, restore, resume
from hpcload.checkpoint.claim import Claim
from hpcload.checkpoint.division import Division
from hpcload.checkpoint.format import Checkpoint
from hpcload.checkpoint.migrations import migrate_facts
from hpcload.checkpoint.retention import Reason, stronger
from hpcload.checkpoint.shares import WHAT
from hpcload.checkpoint.state import State
from hpcload.checkpoint.writer import Writer
from hpcload.comm.abort import say
from hpcload.comm.world import World, channel_of, context_of
from hpcload.errors import CheckpointError
from hpcload.reproducibility import Reproducibility
from hpcload.run.copies import Copies
from hpcload.run.telemetry.logs import inherit_log, keep_old_log
from hpcload.trees import walk

__all__ = ["Checkpointer", "Reason", "Resumed"]

T = TypeVar("T")


class Resumed(NamedTuple):
    """What a job has started from."""

    facts: dict[str, Any]  # the run's, as they were given to `save`
    same_ranks: bool
    branched: bool  # from `start_from`
    path: Path  # the checkpoint's folder


class _Best(NamedTuple):
    name: str | None = None
    loss: float | None = None


class _Last(NamedTuple):
    """The run's newest checkpoint, which may still be completed or confirmed."""

    path: Path  # of its latest state
    step: int
    reason: Reason
    confirmable: bool  # written by this job, and not yet resumable


def _set_aside(damaged: list[Path]) -> None:
    for path in damaged:
        path.rename(path.with_name(f"{path.name}.damaged"))


class Checkpointer:
    """Saves and restores the user's `state`, the generators, and the run's own facts.

    `keep` is how many requested checkpoints stay, or None for all. Only the thread that entered the
    Run may call it.
    """

    def __init__(
        self,
        world: World,
        directory: Path,
        state: State,
        keep: int | None,
        start_from: Path | None,
    ) -> None:
        self._world = world
        self._channel = channel_of(world)
        self._directory = directory
        self._state = state
        self._keep = keep
        self._start_from = start_from
        self.division = Division(context_of(world), context_of(world))  # a Run may set another
        self._claim: Claim | None = None
        self._claim_can_be_lost = False
        self._writer: Writer | None = None
        self._restored: Checkpoint | None = None
        self._branched = False
        self._copies: Copies | None = None
        self._parents_files = contextlib.ExitStack()
        self._serial = 0
        self._abandoned: list[str] = []
        self._last: _Last | None = None
        self._best = _Best()
        self._best_written = _Best()

    @property
    def _reproducibility(self) -> Reproducibility:
        return self.division.context.attribute(Reproducibility)

    def rehearse(self) -> None:
        """Raise if the state could not be saved."""
        for key, value in resume.entries(self._state, {}).items():
            encoding.encode(value, key, encoding.Arrays())

    def open(self, final: Path | None) -> Resumed | None:
        """Claim the directory, and restore its newest checkpoint or else `start_from`. Collective.

        `final` is one that is not resumable, but that this process may go on from. Raises
        `CheckpointError` on every rank. Call `close` in any case.
        """
        channel = self._channel
        with channel.together(restore.WHAT):
            self._state.begin()
            self.rehearse()  # fail now, not at the first save
            if channel.rank == 0:
                restore.check_places(self._directory, self._start_from)
                self._claim = Claim(self._directory)
        can_be_lost = self._claim is not None and self._claim.can_be_lost
        self._claim_can_be_lost = bool(channel.agree(restore.WHAT, int(can_be_lost))[1])
        own, damaged = restore.newest_whole(channel, self._directory, final)
        resumed = None
        earlier = links.NOTHING
        if own is not None:
            resumed = self._resume(own, damaged)
            earlier = links.Earlier(own.path, own.manifest)
        elif self._start_from is not None:
            resumed = self._branch(restore.origin(channel, self._start_from, self._parents_files))
        else:
            notice = self._on_first_rank(lambda: keep_old_log(self._directory))
            if notice and channel.rank == 0:
                say(notice)
        self._list_existing(own)
        self._writer = Writer(
            self._world, self.division, self._directory, self._keep, self._claim, earlier
        )
        return resumed

    def _on_first_rank(self, action: Callable[[], T]) -> T:
        """Return on every rank what `action` gives on rank 0, which uses the directory for it."""

        def attempt() -> T:
            try:
                return action()
            except OSError as error:
                raise CheckpointError(f"{self._directory} cannot hold a run: {error}.") from error

        return self._channel.share(restore.WHAT, attempt)

    def _restore(self, found: Checkpoint) -> Resumed:
        manifest = found.manifest
        same_ranks = manifest["ranks"] == self._channel.size
        part = self.division.part
        savers = len(self.division.savers(found.groups))
        if savers != part.size and part.size > 1:
            self._copies = Copies(part, self._state, savers)
        facts = resume.restore(
            self._world, found, self._state, division=self.division, branching=self._branched
        )
        if self._copies is not None:
            self._copies.note_restore()
        self._reproducibility.resume(manifest["conditions"])
        self._restored = found
        facts = migrate_facts(facts, manifest["version"])
        return Resumed(facts, same_ranks, self._branched, found.folder)

    def _resume(self, found: Checkpoint, damaged: list[Path]) -> Resumed:
        resumed = self._restore(found)
        self._on_first_rank(lambda: _set_aside(damaged))
        best = _Best(found.manifest["best"], found.manifest["best_loss"])
        if best.name is None or self._on_first_rank(found.folder.with_name(best.name).exists):
            self._best = best
            self._best_written = best
        elif self._channel.rank == 0:
            text = f"The best checkpoint, {best.name}, is gone. The next loss will count as best."
            warnings.warn(text, RuntimeWarning, stacklevel=2)
        if self._channel.rank == 0:
            say(f"resuming {self._directory} at step {found.manifest['step']:,}")
        return resumed

    def _branch(self, found: Checkpoint) -> Resumed:
        self._branched = True
        resumed = self._restore(found)
        monitor = resumed.facts["monitor"]
        monitor["length"] = self._on_first_rank(
            lambda: inherit_log(self._directory, restore.run_of(found.folder), monitor["length"])
        )
        if self._channel.rank == 0:
            step = found.manifest["step"]
            say(f"starting {self._directory} from {found.folder} at step {step:,}")
        return resumed

    def _list_existing(self, own: Checkpoint | None) -> None:
        """Note what the folder holds beside the checkpoint that this job resumes."""
        self._serial = self._on_first_rank(lambda: folders.last_serial(self._directory))
        listed = self._on_first_rank(lambda: folders.newest_first(self._directory))
        names = [folder.name for folder in listed]
        if own is None:
            self._abandoned = names
            return
        newer = names[: names.index(own.folder.name)]
        self._abandoned = newer + [name for name in own.manifest["abandoned"] if name in names]
        if not newer:
            reason = Reason(own.manifest["reason"])
            self._last = _Last(own.path, own.manifest["step"], reason, confirmable=False)

    def restore_again(self, kept: Mapping[walk.Path, Any] | None) -> None:
        """Restore what `open` did once more, but for `kept`. Collective, and before any `save`."""
        assert self._restored is not None
        resume.restore(
            self._world,
            self._restored,
            self._state,
            division=self.division,
            branching=self._branched,
            kept=kept,
        )

    def check_copies(self) -> None:
        """Raise if a value that a resume has copied to all ranks is each rank's own. Collective."""
        if self._copies is not None:
            with self._channel.together(WHAT):
                self._copies.check()

    @property
    def best_loss(self) -> float | None:
        """The lowest loss that this run has saved with."""
        return self._best.loss

    @property
    def failed(self) -> bool:
        """Whether `wait` will raise, as far as this rank knows."""
        if self._writer is not None and self._writer.background.error is not None:
            return True
        return self._claim_can_be_lost and self._claim is not None and self._claim.lost

    @property
    def longest(self) -> float:
        """The most seconds that writing a checkpoint has taken."""
        if self._writer is None:
            return 0.0
        return self._writer.longest

    def cpu_seconds(self) -> float | None:
        """Return the processor time that writing has taken, or None during a write."""
        assert self._writer is not None
        if self._writer.background.busy:
            return None
        return self._writer.background.cpu_seconds

    def save(
        self,
        step: int,
        facts: dict[str, Any],
        logs: list[Path],
        *,
        reason: Reason = Reason.ASKED,
        loss: float | None = None,
        resumable: bool = True,
        completes: bool = False,
        wait: bool = False,
    ) -> Path:
        """Start a checkpoint, once the one before is written, and return its folder. Collective.

        One that is not `resumable` is for `load_checkpoint` alone, until it is completed or
        confirmed. A state that `completes` goes into the folder of the run's newest checkpoint, if
        that is of this step. It gets its own if it has a `loss`, or if only that one is resumable.
        With `wait`, the state must stay as it is until `finish`. Without the memory for a copy, it
        waits anyway.
        """
        assert self._writer is not None
        self.wait()
        self._restored = None
        self._parents_files.close()
        path = None
        if completes and loss is None:
            path = self._completion_at(step, resumable)
        if path is None:
            self._serial += 1
            path = self._directory / folders.FOLDER / folders.name_of(self._serial, step)
        else:
            assert self._last is not None
            reason = stronger(reason, self._last.reason)
        folder = folders.folder_of(path)
        best = self._best
        if loss is not None and math.isfinite(loss) and (best.loss is None or loss < best.loss):
            best = _Best(folder.name, loss)
        manifest = {
            "step": step,
            "reason": reason.value,
            "resumable": resumable,
            "abandoned": self._abandoned,
            "best": best.name,
            "best_loss": best.loss,
            "conditions": self._reproducibility.conditions,
            **self.division.describe(self._state.models_digest),
        }
        mine = {}
        if self._channel.rank == 0:
            mine = facts
        self._last = None  # if this fails, nothing older may be confirmed in its place
        entries = functools.partial(resume.entries, self._state, mine)
        self._writer.save(path, entries, self._state.frozen(), manifest, logs, wait)
        self._best = best
        self._last = _Last(path, step, reason, confirmable=not resumable)
        return folder

    def _completion_at(self, step: int, resumable: bool) -> Path | None:
        """Return where a later state of `step` goes, if that step has the newest checkpoint."""
        last = self._last
        if last is None or last.step != step or not (resumable or last.confirmable):
            return None
        folder = folders.folder_of(last.path)

        def place() -> Path | None:
            if not folders.is_checkpoint(folder):  # the user has moved it away
                return None
            return folders.next_completion(folder)

        return self._channel.share(WHAT, place)

    def confirm(self) -> None:
        """Make the last checkpoint resumable as it is, once it is written. Collective."""
        assert self._writer is not None
        if self._last is not None and self._last.confirmable:
            self._writer.confirm(self._last.path)
            self._last = self._last._replace(confirmable=False)

    def wait(self) -> None:
        """Wait for the checkpoint being written. Collective.

        Every rank raises `CheckpointError` if that failed, or if another job has the directory now.
        """
        if self._writer is None:
            return
        try:
            self._writer.background.join()
        except CheckpointError:
            self._best = self._best_written
            self._last = None
            raise
        self._best_written = self._best
        if self._claim_can_be_lost:
            with self._channel.together(WHAT):
                if self._claim is not None:
                    self._claim.check()

    def finish(self) -> None:
        """`wait`, and free the checkpoint's copy, so that training may have that memory."""
        self.wait()
        if self._writer is not None:
            self._writer.snapshots.release()

    def close(self) -> None:
        """Finish writing, and release the claim on the directory."""
        self._parents_files.close()
        if self._writer is not None:
            self._writer.close()
        if self._claim is not None:
            self._claim.close()
