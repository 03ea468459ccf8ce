"""Find the checkpoint that a job starts from: its run's newest intact one, or another run's."""

import contextlib
import os
import warnings
from collections.abc import Iterator
from pathlib import Path

from hpcload.checkpoint import folders
from hpcload.checkpoint.format import Checkpoint, DamageError
from hpcload.comm.channel import Channel, shared_by_all
from hpcload.comm.claim import LOCK
from hpcload.errors import CheckpointError

WHAT = "entering a Run"


def _holds_checkpoints(path: Path) -> bool:
    return path.name == folders.FOLDER and bool(folders.newest_first(path.parent))


def _within_checkpoints(directory: Path) -> bool:
    if _holds_checkpoints(directory):
        return True
    # Users call folders "checkpoints" too, and may keep copies there beside their runs.
    if any(os.path.exists(x.parent / LOCK) and _holds_checkpoints(x) for x in directory.parents):
        return True
    return any(map(folders.is_checkpoint, [directory, *directory.parents]))


def check_places(directory: Path, start_from: Path | None) -> None:
    """Raise `CheckpointError` unless a run can live in `directory` and begin at `start_from`.

    Call it before anything is created.
    """
    if _within_checkpoints(directory.resolve()):
        raise CheckpointError(
            f"{directory} is part of a run's checkpoints, and a Run needs a folder of its own. To "
            "resume that run, give the folder that holds `checkpoints`. To begin at one of its "
            "checkpoints, use Run(world, new_folder, start_from=checkpoint)."
        )
    if start_from is None:
        return
    if start_from.resolve().is_relative_to(directory.resolve()):
        raise CheckpointError(
            f"start_from={start_from} lies in the run's own folder, where a Run always resumes "
            "from the newest checkpoint. To roll back, give the Run a new folder: "
            "Run(world, new_folder, start_from=checkpoint)."
        )
    if not folders.newest_first(directory):
        _folders_at(start_from)


def _folders_at(start_from: Path) -> list[Path]:
    """Return the checkpoints that `start_from` stands for, newest first, or refuse it."""
    if folders.is_checkpoint(start_from):
        return [start_from]
    if _holds_checkpoints(start_from):
        return folders.newest_first(start_from.parent)
    found = folders.newest_first(start_from)
    if not found:
        fault = "does not exist"
        if start_from.exists():
            fault = "holds no checkpoint"
        raise CheckpointError(
            f"start_from={start_from} {fault}. Give a checkpoint's folder or a run's, or leave "
            "start_from out to start afresh."
        )
    return found


def _resumable(listed: list[Path], final: Path | None = None) -> Iterator[Checkpoint | Path]:
    """Yield the states to resume from in some folders, and the path of each unsound manifest."""
    for folder in listed:
        for path in folders.states(folder):
            try:
                found = Checkpoint(path)
            except DamageError:
                yield path
                continue
            if found.resumable or path == final:
                yield found


def _damage(channel: Channel, found: Checkpoint) -> str:
    """Verify the checksums, divided among the ranks. Return any fault. Collective."""
    problem = ""
    with channel.together(WHAT):
        try:
            found.verify(list(found.manifest["parts"])[channel.rank :: channel.size])
        except DamageError as error:
            problem = str(error)
    return channel.merge(WHAT, problem, max)


def _first_whole(
    channel: Channel, candidates: Iterator[Checkpoint | Path], held: contextlib.ExitStack | None
) -> tuple[Checkpoint | None, dict[Path, str]]:
    """Return the first of rank 0's `candidates` that is whole, and the faults of those before.

    Its files stay open in `held`, if that is given. Collective.
    """
    problems: dict[Path, str] = {}
    while True:
        found = channel.share(WHAT, lambda: next(candidates, None))
        if found is None:
            return None, problems
        if isinstance(found, Path):
            problems[found] = f"{found / folders.MANIFEST} is missing, truncated or altered."
            continue
        if held is not None:
            held.close()
            held.enter_context(found.held_open(found.manifest["parts"]))
        problem = _damage(channel, found)
        if not problem:
            return found, problems
        problems[found.path] = problem


def _warn_of_damage(channel: Channel, problems: dict[Path, str], found: Checkpoint) -> None:
    if problems and channel.rank == 0:
        text = f"{' '.join(problems.values())} Resuming from {found.folder.name} instead."
        warnings.warn(text, RuntimeWarning, stacklevel=2)


def newest_whole(
    channel: Channel, directory: Path, final: Path | None
) -> tuple[Checkpoint | None, list[Path]]:
    """Return the checkpoint to resume from, and the damaged ones after it. Collective.

    Of those that are not resumable, only `final` will do.
    """
    listed = channel.share(WHAT, lambda: folders.newest_first(directory))
    found, problems = _first_whole(channel, _resumable(listed, final), None)
    if found is not None:
        _warn_of_damage(channel, problems, found)
    elif problems:
        text = (
            f"No checkpoint is whole. {' '.join(problems.values())} To start afresh, move "
            f"{directory} away."
        )
        raise shared_by_all(CheckpointError(text))
    return found, list(problems)


def origin(channel: Channel, start_from: Path, held: contextlib.ExitStack) -> Checkpoint:
    """Return the checkpoint that a branch begins at, and change nothing there. Collective.

    Its files stay open in `held`, since its run may be live and prune it.
    """

    def states() -> list[Path]:
        return [path for folder in _folders_at(start_from) for path in folders.states(folder)]

    while True:
        before = channel.share(WHAT, states)
        listed = list(dict.fromkeys(map(folders.folder_of, before)))
        if before == [start_from]:  # it may be a completion, copied or not
            listed = before
        found, problems = _first_whole(channel, _resumable(listed), held)
        # What looks like damage may be the pruning of a live run, which then has a newer one.
        if not problems or channel.share(WHAT, states) == before:
            break
    if found is not None:
        _warn_of_damage(channel, problems, found)
        return found
    if problems:
        text = f"start_from={start_from} holds no whole checkpoint. {' '.join(problems.values())}"
    else:
        text = channel.share(WHAT, lambda: _never_completed(listed[0]))
    raise shared_by_all(CheckpointError(text))


def run_of(folder: Path) -> Path | None:
    """Return the directory of the run that a checkpoint lies in, unless it was copied away."""
    parent = folder.resolve().parent
    if parent.name == folders.FOLDER:
        return parent.parent
    return None


def _never_completed(folder: Path) -> str:
    text = (
        f"start_from cannot take {folder}: it was saved in the middle of a step and has not been "
        "completed, so only load_checkpoint reads it."
    )
    run = run_of(folder)
    listed = []
    if run is not None:
        listed = folders.newest_first(run)
    earlier = [each for each in listed if each.name < folder.name]
    for other in _resumable(earlier + listed):
        if isinstance(other, Checkpoint):
            return f"{text} Use start_from={other.folder}."
    return f"{text} Use a checkpoint that its run has trained on from, or has ended with."
