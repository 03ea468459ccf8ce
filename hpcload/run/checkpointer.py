"""What a run's checkpoints hold, and how a run comes back from one."""

import math
import warnings
from pathlib import Path
from typing import Any, TextIO

from hpcload.checkpoint import encoding, restore, resume
from hpcload.checkpoint import format as checkpoint
from hpcload.checkpoint.state import State
from hpcload.checkpoint.writer import Writer
from hpcload.comm.abort import say
from hpcload.comm.world import World, channel_of, context_of
from hpcload.errors import CheckpointError
from hpcload.reproducibility import Reproducibility
from hpcload.run.telemetry.logs import keep_old_log


class Checkpointer:
    """Saves and restores the user's `objects`, the generators, and the run's own facts."""

    def __init__(self, world: World, directory: Path, state: State, keep: int) -> None:
        self._world, self._channel, self._directory = world, channel_of(world), directory
        self._state, self._keep = state, keep
        self._reproducibility = context_of(world).attribute(Reproducibility)
        self._lock: TextIO | None = None
        self._writer: Writer | None = None
        self._serial = 0
        self._best: str | None = None
        self.best_loss: float | None = None

    def rehearse(self) -> None:
        """Raise if the state could not be saved."""
        for key, value in resume.entries(self._state, {}).items():
            encoding.encode(value, key, encoding.Arrays())

    def open(self, final: Path | None) -> tuple[dict[str, Any] | None, bool]:
        """Restore the newest checkpoint. Return its run's facts, and if the ranks are as many.

        Of those that were left within a window, only `final` will do.
        """
        channel = self._channel
        with channel.together(restore.WHAT):
            self._state.begin()
            self.rehearse()  # fail now, not at the first save
            if channel.rank == 0:
                self._lock = restore.claim(self._directory)
        found, damaged = restore.newest_whole(channel, self._directory, final)
        run = None if found is None else self._restore(found)
        with channel.together(restore.WHAT):
            for path in damaged if channel.rank == 0 else ():
                path.rename(path.with_name(f"{path.name}.damaged"))
            if channel.rank == 0 and found is None:
                keep_old_log(self._directory)
        folder = self._directory / checkpoint.FOLDER
        serials = (checkpoint.numbers_of(path)[0] for path in folder.glob("[0-9]*-step-[0-9]*"))
        self._serial = channel.share(restore.WHAT, lambda: max(serials, default=0))
        self._writer = Writer(self._world, self._directory, self._keep)
        return run, found is not None and found.manifest["ranks"] == channel.size

    def _restore(self, found: checkpoint.Checkpoint) -> dict[str, Any]:
        channel, manifest = self._channel, found.manifest
        run = resume.restore(self._world, found, self._state)
        best = manifest["best"]
        lost = best and not channel.share(restore.WHAT, found.path.with_name(best).exists)
        self._best, self.best_loss = (None, None) if lost else (best, manifest["best_loss"])
        if channel.rank == 0:
            if lost:
                text = f"The best checkpoint, {best}, is gone. The next loss will count as best."
                warnings.warn(text, RuntimeWarning, stacklevel=2)
            say(f"resuming {self._directory} at step {manifest['step']:,}")
        self._reproducibility.resume(channel, manifest["conditions"])
        return run

    @property
    def failed(self) -> bool:
        """Whether a save in the background has failed."""
        return self._writer is not None and self._writer.background.error is not None

    @property
    def longest(self) -> float:
        """The most seconds that writing a checkpoint has taken."""
        return 0.0 if self._writer is None else self._writer.longest

    def cpu_seconds(self) -> float | None:
        """Return the processor time that writing has taken, or None during a write."""
        assert self._writer is not None
        return None if self._writer.background.busy else self._writer.background.cpu_seconds

    def save(
        self,
        step: int,
        loss: float | None,
        run: dict[str, Any],
        logs: list[Path],
        whole: bool,
        wait: bool = False,
    ) -> Path:
        """Start a checkpoint, once the one before is written. Collective.

        One that is not of a `whole` window is for `load_checkpoint` alone. With `wait`, the state
        must stay as it is until `finish`.
        """
        assert self._writer is not None
        self.wait()
        self._serial += 1
        name = checkpoint.name_of(self._serial, step, whole)
        self._before = self._best, self.best_loss
        if loss is not None and math.isfinite(loss) and loss < _or_inf(self.best_loss):
            self._best, self.best_loss = name, loss
        facts = {
            "step": step,
            "best": self._best,
            "best_loss": self.best_loss,
            "conditions": self._reproducibility.conditions,
        }
        mine = run if self._channel.rank == 0 else {}
        try:
            self._writer.save(name, lambda: resume.entries(self._state, mine), facts, logs, wait)
        except Exception:
            self._best, self.best_loss = self._before
            raise
        return self._directory / checkpoint.FOLDER / name

    def wait(self) -> None:
        """Wait for the checkpoint being written. If that failed, every rank raises."""
        try:
            if self._writer is not None:
                self._writer.background.join()
        except CheckpointError:
            self._best, self.best_loss = self._before
            raise

    def finish(self) -> None:
        """Wait for the checkpoint and free its copy, so that training may have that memory."""
        self.wait()
        if self._writer is not None:
            self._writer.release()

    def close(self) -> None:
        """Finish writing, and let go of the directory."""
        if self._writer is not None:
            self._writer.close()
        if self._lock is not None:
            self._lock.close()


def _or_inf(loss: float | None) -> float:
    return math.inf if loss is None else loss
