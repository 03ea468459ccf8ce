"""Read a checkpoint in any program. Needs no MPI."""

import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hpcload.checkpoint import folders, stages
from hpcload.checkpoint.format import Checkpoint, DamageError
from hpcload.errors import CheckpointError, integer
from hpcload.probe.probe import PROBE


def load_checkpoint(
    path: str | os.PathLike[str], *, best: bool = False, part: int | None = None
) -> dict[str, Any]:
    """Return rank 0's `state` from a run's newest checkpoint, or its `best`. Needs no MPI.

    `path` is a run's directory, or one checkpoint's. Objects come as their state dicts.
    The stages of a pipeline are joined. An entry in which they clash raises `CheckpointError` when
    it is looked up, and `part`, counted from 0, gives one stage's state alone.
    """
    given = Path(path)
    if PROBE is not None:
        given = PROBE.locate(given)

    def newest_two() -> list[Path]:
        return list(itertools.islice(_candidates(given), 2))

    while True:
        listed = newest_two()
        if not listed:
            raise CheckpointError(f"There is no checkpoint in {given}.")
        try:
            return _load(listed[0], best, part)
        except CheckpointError as error:
            if newest_two()[:1] != listed[:1]:  # a live run has saved, and pruned what we read
                continue
            if isinstance(error, DamageError) and len(listed) > 1:
                raise DamageError(f"{error} For older weights, load {listed[1]}.") from error
            raise


def _candidates(given: Path) -> Iterator[Path]:
    if folders.is_checkpoint(given):
        yield given
        return
    for folder in folders.newest_first(given):
        yield from folders.states(folder)


def _load(path: Path, best: bool, part: int | None) -> dict[str, Any]:
    checkpoint = Checkpoint(path)
    if best:
        name = checkpoint.manifest["best"]
        if name is None:
            raise CheckpointError(f"The run of {path} has no best checkpoint: see run.save(loss).")
        checkpoint = Checkpoint(checkpoint.folder.with_name(name))
    ranks = checkpoint.stages
    if part is not None:
        ranks = [ranks[integer("part", part, 0, len(ranks) - 1)]]
    parts = checkpoint.manifest["parts"]
    if ranks == [0]:
        parts = checkpoint.parts_of_first_rank()
    with checkpoint.held_open(parts):
        checkpoint.verify(parts)
        return stages.read(checkpoint, ranks)
