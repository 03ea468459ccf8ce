"""The loader's `pad` option: one batch shape, since XLA and its like recompile for each shape."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from hpcload.errors import ArgumentError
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


def with_valid(batch: Any, count: int, size: int) -> Any:
    """Add the mask `valid` to a batch of `size` rows, true for the first `count`."""
    if not isinstance(batch, Mapping):
        raise ArgumentError(
            f"pad=True adds the field {VALID!r}, so a batch must be a dict, not a "
            f"{type(batch).__name__}."
        )
    check_fields(batch, [name for name, part in batch.items() if isinstance(part, Ragged)])
    return walk.rebuild(batch, {**batch, VALID: np.arange(size) < count})


def padded(batch: dict[Any, Any], count: int, size: int) -> Any:
    """Pad a store's `count` rows to `size` by repeating the last. With none, it is an example."""
    if count < size:
        rows = np.arange(size).clip(max=max(count - 1, 0))
        batch = {name: part[rows] for name, part in batch.items()}
    return with_valid(batch, count, size)
