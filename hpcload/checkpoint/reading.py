"""Read a checkpoint in any program. Needs no MPI."""

import itertools
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hpcload.checkpoint import encoding, folders
from hpcload.checkpoint.format import STATE, Checkpoint, DamageError
from hpcload.errors import CheckpointError
from hpcload.probe.probe import PROBE


def load_checkpoint(path: str | os.PathLike[str], *, best: bool = False) -> dict[str, Any]:
    """Return rank 0's `state` from a run's newest checkpoint, or its `best`. Needs no MPI.

    `path` is a run's directory, or one checkpoint's. Objects come as their state dicts.
    """
    given = Path(path)
    if PROBE is not None:
        given = PROBE.locate(given)
    damaged: list[Path] = []

    def next_two() -> list[Path]:
        untried = (each for each in _candidates(given) if each not in damaged)
        return list(itertools.islice(untried, 2))

    while listed := next_two():
        try:
            return _load(listed[0], best)
        except CheckpointError as error:
            if next_two()[:1] != listed[:1]:  # a live run has saved, and pruned what we read
                continue
            if len(listed) == 1 or not isinstance(error, DamageError):
                raise
            damaged.append(listed[0])
            warnings.warn(f"{error} Trying the checkpoint before.", RuntimeWarning, stacklevel=2)
    raise CheckpointError(f"There is no checkpoint in {given}.")


def _candidates(given: Path) -> Iterator[Path]:
    if folders.is_checkpoint(given):
        yield given
        return
    for folder in folders.newest_first(given):
        yield from folders.states(folder)


def _load(path: Path, best: bool) -> dict[str, Any]:
    checkpoint = Checkpoint(path)
    if best:
        name = checkpoint.manifest["best"]
        if name is None:
            raise CheckpointError(f"The run of {path} has no best checkpoint: see run.save(loss).")
        checkpoint = Checkpoint(checkpoint.folder.with_name(name))
    parts = checkpoint.parts_of_first_rank()
    with checkpoint.held_open(parts):
        checkpoint.verify(parts)
        trees, load = checkpoint.reader()
        users = {k.removeprefix(STATE): tree for k, tree in trees.items() if k.startswith(STATE)}
        return {name: encoding.decode(tree, load) for name, tree in users.items()}
