"""Join samples into a batch of the same structure, and cut such batches."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcload.errors import DataError
from hpcload.store.ragged import Ragged, join_rows
from hpcload.store.samples import failure, is_record, plain
from hpcload.trees import walk


def like(sample: Any, parts: Sequence[Any]) -> Any:
    """Return `parts` as the same kind of tuple as `sample`. In a batch, a list would hold rows."""
    return walk.rebuild(() if isinstance(sample, list) else sample, dict(enumerate(parts)))


def _layout(sample: Any) -> object:
    if isinstance(sample, Mapping):
        return set(sample)
    return len(sample) if is_record(sample) else None


def _arrays(samples: Sequence[Any], indices: Sequence[int]) -> list[NDArray[Any]]:
    found: list[NDArray[Any]] = []
    try:
        found.extend(map(plain, samples))
    except Exception as error:
        raise failure(indices[len(found)], error) from error
    return found


def collate(samples: Sequence[Any], indices: Sequence[int], ragged: Any = ()) -> Any:
    """Stack numbers and arrays, within dicts and tuples. Anything else becomes a list.

    `ragged` names the keys whose rows may differ in length.
    """
    first, layout = samples[0], _layout(samples[0])
    for index, sample in zip(indices, samples, strict=True):
        if _layout(sample) != layout:
            raise DataError(f"sample {index} has other fields than sample {indices[0]}.")
    if isinstance(first, Mapping):
        columns = {key: [sample[key] for sample in samples] for key in first}
        fields = {
            key: join_rows(_arrays(rows, indices))
            if key in ragged and np.ndim(rows[0])
            else collate(rows, indices)
            for key, rows in columns.items()
        }
        return walk.rebuild(first, fields)
    if layout is not None:
        return like(first, [collate(part, indices) for part in zip(*samples, strict=True)])
    if isinstance(first, str | bytes) or _arrays([first], indices)[0].dtype.hasobject:
        return list(samples)
    rows = _arrays(samples, indices)
    for index, row in zip(indices, rows, strict=True):
        if row.shape != rows[0].shape or (row.dtype.kind in "OUS") != (rows[0].dtype.kind in "US"):
            raise DataError(
                f"sample {index} has {row.dtype} of shape {row.shape} where sample {indices[0]} "
                f"has {rows[0].dtype} of shape {rows[0].shape}. For rows of different lengths "
                "use Store.from_dataset, or give the loader a collate function."
            )
    return np.array(rows)


def _fields(batch: Any) -> walk.Children | None:
    return None if isinstance(batch, list) else walk.children(batch)  # a list holds rows


def length(batch: Any) -> int:
    """Return how many rows a batch has."""
    return next((len(part) for _, part in walk.leaves(batch, _fields) if _has_rows(part)), 0)


def rows(batch: Any, start: int, stop: int) -> Any:
    """Return views of some rows of a batch."""
    return map_rows(lambda part: part[start:stop], batch)


def map_rows(convert: Callable[[Any], Any], batch: Any) -> Any:
    """Convert each part of a batch. What has no rows is passed on as it is."""
    return walk.map_leaves(lambda _, x: convert(x) if _has_rows(x) else x, batch, _fields)


def _has_rows(part: Any) -> bool:
    return isinstance(part, list | Ragged) or getattr(part, "ndim", 0) > 0


def nbytes(batch: Any) -> int:
    """Return the size of the arrays in a batch."""
    return sum(
        int(x.values.nbytes + x.offsets.nbytes if type(x) is Ragged else getattr(x, "nbytes", 0))
        for _, x in walk.leaves(batch)
    )
