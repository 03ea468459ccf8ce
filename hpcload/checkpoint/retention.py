"""Which of a run's checkpoints stay."""

import contextlib
import enum
from pathlib import Path
from typing import NamedTuple

from hpcload.checkpoint import folders
from hpcload.checkpoint.format import Checkpoint
from hpcload.errors import CheckpointError


class Reason(enum.Enum):
    """Why a checkpoint was written, which decides how long it stays. The weakest comes first."""

    TIMED = "timed"  # only while a rerun would resume from it
    ASKED = "asked"  # while its step is among the last `keep` that were asked for
    MILESTONE = "milestone"  # for good


def stronger(one: Reason, other: Reason) -> Reason:
    """Return the reason that keeps a checkpoint longer."""
    return max(one, other, key=list(Reason).index)


class Record(NamedTuple):
    """What pruning knows of a checkpoint."""

    name: str
    step: int
    reason: Reason
    resumable: bool
    best: str | None  # as of this checkpoint
    abandoned: list[str]  # folders ahead of the checkpoint that a rerun resumed from


def record_of(checkpoint: Checkpoint) -> Record:
    """Return the record of a folder whose latest state is `checkpoint`."""
    manifest = checkpoint.manifest
    return Record(
        name=checkpoint.folder.name,
        step=manifest["step"],
        reason=Reason(manifest["reason"]),
        resumable=checkpoint.resumable,
        best=manifest["best"],
        abandoned=manifest["abandoned"],
    )


def _replaces(later: Record, earlier: Record) -> bool:
    return later.step == earlier.step and stronger(later.reason, earlier.reason) is later.reason


def staying(records: list[Record], keep: int | None) -> set[str]:
    """Return the names of the checkpoints that stay, given all of a run's, newest first."""
    newest = records[0]
    for_a_rerun = next((each for each in records if each.resumable), newest)
    names = {newest.name, for_a_rerun.name}
    names.update(filter(None, [newest.best, for_a_rerun.best]))
    steps: set[int] = set()
    for age, record in enumerate(records):
        if record.reason is Reason.TIMED:
            continue
        if record.name in newest.abandoned and any(_replaces(x, record) for x in records[:age]):
            continue
        # One that is ahead of the run was abandoned, and the rerun has not yet come that far.
        if record.reason is Reason.MILESTONE or record.step > newest.step:
            names.add(record.name)
        elif keep is None or record.step in steps or len(steps) < keep:
            names.add(record.name)
            steps.add(record.step)
    return names


class Retention:
    """Prunes a run's folder. For the one thread that publishes its checkpoints."""

    def __init__(self, directory: Path, keep: int | None) -> None:
        self._directory = directory
        self._keep = keep
        self._records: dict[Path, Record] = {}  # so that each manifest is read once

    def prune(self, changed: Path) -> None:
        """Remove what need not stay, now that the folder `changed` is new, completed or confirmed.

        It never raises: what cannot be read or removed stays until a later call.
        """
        self._records.pop(changed, None)
        with contextlib.suppress(CheckpointError):
            records = self._read()
            if changed in records:
                names = staying(list(records.values()), self._keep)
                for folder in records:
                    if folder.name not in names:
                        folders.discard(folder)
                for earlier in folders.completions(changed)[1:]:
                    folders.discard(earlier)
        folders.sweep(self._directory)

    def _read(self) -> dict[Path, Record]:
        records = {}
        for folder in folders.newest_first(self._directory):
            if folder in self._records:
                records[folder] = self._records[folder]
                continue
            with contextlib.suppress(CheckpointError):  # it may be a milestone, so it stays
                records[folder] = record_of(Checkpoint(folders.states(folder)[0]))
        self._records = records
        return records
