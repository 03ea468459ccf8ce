"""Join samples into a batch of the same structure, and walk such structures."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcload.errors import DataError
from hpcload.store.ragged import Ragged, join_rows
from hpcload.store.samples import failure, is_record, plain


def like(sample: Any, parts: Sequence[Any]) -> Any:
    """Return `parts` as the same kind of tuple as `sample`."""
    return type(sample)(*parts) if hasattr(sample, "_fields") else tuple(parts)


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
        return {
            key: join_rows(_arrays(rows, indices))
            if key in ragged and np.ndim(rows[0])
            else collate(rows, indices)
            for key, rows in columns.items()
        }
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


def map_leaves(convert: Callable[[Any], Any], batch: Any) -> Any:
    """Return the batch with `convert` applied to all that its dicts and tuples hold."""
    if isinstance(batch, Mapping):
        return {key: map_leaves(convert, value) for key, value in batch.items()}
    if isinstance(batch, tuple):
        return like(batch, [map_leaves(convert, value) for value in batch])
    return convert(batch)


def leaves(batch: Any) -> list[Any]:
    """Return all that the dicts and tuples of a batch hold."""
    found: list[Any] = []
    map_leaves(found.append, batch)
    return found


def rows(batch: Any, start: int, stop: int) -> Any:
    """Return views of some rows of a batch. What has no rows is passed on whole."""
    return map_leaves(lambda part: part[start:stop] if has_rows(part) else part, batch)


def has_rows(part: Any) -> bool:
    """Tell whether a part of a batch has a row for each sample."""
    return isinstance(part, list | Ragged) or getattr(part, "ndim", 0) > 0


def nbytes(batch: Any) -> int:
    """Return the size of the arrays in a batch."""
    if isinstance(batch, Ragged):
        return int(batch.values.nbytes + batch.offsets.nbytes)
    if isinstance(batch, Mapping | tuple | list):
        return sum(map(nbytes, batch.values() if isinstance(batch, Mapping) else batch))
    return int(getattr(batch, "nbytes", 0))
