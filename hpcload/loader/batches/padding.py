"""Give every batch one shape, for compilers that trace a step once for each."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from hpcload.errors import ArgumentError
from hpcload.loader.batches.collate import map_rows
from hpcload.store.ragged import Ragged
from hpcload.trees import walk

VALID = "valid"


def check_fields(names: Any, ragged: list[Any]) -> None:
    """Refuse fields that cannot be padded."""
    if ragged:
        raise ArgumentError(
            f"pad=True gives batches one shape, which the ragged field {ragged[0]!r} has not. "
            f"Give its rows one length with a transform, and pass ragged={{{ragged[0]!r}: False}}."
        )
    if VALID in names:
        raise ArgumentError(f"pad=True adds the field {VALID!r}, which the data has. Rename it.")


def padded(batch: Any, count: int, size: int) -> Any:
    """Fill up a batch of `count` rows with copies of its last. If `count` is 0, it has one."""
    if not isinstance(batch, Mapping):
        raise ArgumentError(
            f"pad=True adds the field {VALID!r}, so a batch must be a dict, not a "
            f"{type(batch).__name__}."
        )
    check_fields(batch, [name for name, part in batch.items() if isinstance(part, Ragged)])
    if count < size:
        rows = np.arange(size).clip(max=max(count - 1, 0))
        batch = map_rows(lambda x: [x[k] for k in rows] if isinstance(x, list) else x[rows], batch)
    return walk.rebuild(batch, {**batch, VALID: np.arange(size) < count})
