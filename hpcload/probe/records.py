"""The files that a launch leaves: lines of JSON from each rank, and the leader's gradients.

The probe appends records, saves the gradients in the leader, and loads them in a follower. The
command's process reads the records through a `Reader` while the launch runs.
"""

import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from hpcload.probe.plan import Step
from hpcload.probe.sketches import assemble
from hpcload.trees.arrays import numbers, restore, sharded
from hpcload.trees.pieces import Box, Piece


def append(folder: str, kind: str, /, **facts: Any) -> None:
    """Add a record to this process's file."""
    with Path(folder, f"{os.getpid()}.jsonl").open("a") as file:
        file.write(json.dumps({"kind": kind, **facts}) + "\n")


class Reader:
    """Follows the files of a launch while they grow."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._read: dict[Path, int] = {}  # bytes

    def new_records(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """Yield the whole records that have been added, each with the name of its process."""
        for path in sorted(self._folder.glob("*.jsonl")):
            with path.open("rb") as file:
                file.seek(self._read.setdefault(path, 0))
                for line in file:
                    if not line.endswith(b"\n"):
                        break
                    self._read[path] += len(line)
                    yield path.stem, json.loads(line)


def _place(folder: str, step: Step, name: str) -> Path:
    hashed = xxhash.xxh3_64_hexdigest(name.encode())
    return Path(folder, "gradients", f"{step.phase}-{step.number}", hashed)


def _pieces(value: Any) -> list[Piece]:
    found = sharded(value)
    if found is None:
        return [Piece((0,) * value.ndim, value)]
    return found.pieces


def save_gradients(folder: str, step: Step, rank: int, gradients: Mapping[str, Any]) -> None:
    """Write this rank's pieces of those that are sharded, and on rank 0 the others."""
    for name, value in gradients.items():
        if rank and sharded(value) is None:
            continue
        place = _place(folder, step, name)
        place.mkdir(parents=True, exist_ok=True)
        for number, (offset, values) in enumerate(_pieces(value)):
            path = place / f"{rank}-{number}.npz"
            np.savez(path, shape=value.shape, offset=offset, values=numbers(values))


def load_gradients(folder: str, step: Step, gradients: Mapping[str, Any]) -> None:
    """Overwrite `gradients` with the saved ones, where those have the same name and shape."""
    for name, value in gradients.items():
        saved = []
        for path in _place(folder, step, name).glob("*.npz"):
            with np.load(path, allow_pickle=False) as file:
                if file["shape"].tolist() == list(value.shape):
                    saved.append(Piece(tuple(file["offset"].tolist()), file["values"]))
        if not saved:
            continue
        whole = assemble(value.shape, saved)
        for offset, values in _pieces(value):
            restore(values, whole[Box(offset, tuple(values.shape)).slices()])
