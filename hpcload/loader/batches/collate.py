"""The default collation of samples into a batch, and operations on batches of any structure."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcload.errors import DataError
from hpcload.store.ragged import Ragged, join_rows
from hpcload.store.samples import as_row, failure, is_record, plain
from hpcload.trees import walk

_LINE = 64  # bytes


def like(sample: Any, parts: Sequence[Any]) -> Any:
    """Return `parts` as the same kind of tuple as `sample`. A list becomes a plain tuple.

    In a batch, a list always means one item a row.
    """
    if isinstance(sample, list):
        sample = ()
    return walk.rebuild(sample, dict(enumerate(parts)))


def _layout(sample: Any) -> object:
    """Return a mapping's keys, a record's length, or None for a leaf."""
    if isinstance(sample, Mapping):
        return set(sample)
    if is_record(sample):
        return len(sample)
    return None


def _arrays(samples: Sequence[Any], indices: Sequence[int]) -> list[NDArray[Any]]:
    found: list[NDArray[Any]] = []
    try:
        found.extend(map(plain, samples))
    except Exception as error:
        raise failure(indices[len(found)], error) from error
    return found


def _collate_ragged(rows: Sequence[Any], indices: Sequence[int]) -> Ragged:
    arrays = _arrays([as_row(x) if isinstance(x, str | bytes) else x for x in rows], indices)
    model = next((k for k, row in enumerate(arrays) if row.size), 0)
    for index, row in zip(indices, arrays, strict=True):
        if row.ndim == 0 or (len(row) and row.shape[1:] != arrays[model].shape[1:]):
            raise DataError(
                f"sample {index} has shape {row.shape} and sample {indices[model]} "
                f"{arrays[model].shape}, but a ragged field's rows differ in their first axis "
                "alone. Bring them to one size, or give the loader a collate function."
            )
    return join_rows(arrays)


def collate(
    samples: Sequence[Any], indices: Sequence[int], ragged: Callable[..., bool] | None = None
) -> Any:
    """Stack numbers and arrays, within dicts and tuples. Anything else becomes a list.

    `indices` number the samples, for errors. `ragged(sample, name, rows)` tells whether a top-level
    field is to become a `Ragged`. Raises `DataError` for samples that do not match.
    """
    first = samples[0]
    layout = _layout(first)
    for index, sample in zip(indices, samples, strict=True):
        if _layout(sample) != layout:
            raise DataError(f"sample {index} has other fields than sample {indices[0]}.")

    def field(name: Any) -> Any:
        rows = [sample[name] for sample in samples]
        if ragged is not None and ragged(first, name, rows):
            return _collate_ragged(rows, indices)
        return collate(rows, indices)

    if isinstance(first, Mapping):
        return walk.rebuild(first, {key: field(key) for key in first})
    if layout is not None:
        return like(first, [field(place) for place in range(len(first))])
    if isinstance(first, str | bytes) or _arrays([first], indices)[0].dtype.hasobject:
        return list(samples)
    rows = _arrays(samples, indices)
    is_text = rows[0].dtype.kind in "US"
    for index, row in zip(indices, rows, strict=True):
        if row.shape != rows[0].shape or (row.dtype.kind in "OUS") != is_text:
            raise DataError(
                f"sample {index} has {row.dtype} of shape {row.shape} where sample {indices[0]} "
                f"has {rows[0].dtype} of shape {rows[0].shape}. Crop images to one size. For "
                "rows of different lengths use ragged= or Store.from_dataset, or give the loader "
                "a collate function."
            )
    return np.array(rows)


def _fields(batch: Any) -> walk.Children | None:
    if isinstance(batch, list):  # it holds rows, not fields
        return None
    return walk.children(batch)


def length(batch: Any) -> int:
    """Return how many rows a batch has."""
    for _, part in walk.leaves(batch, _fields):
        if _has_rows(part):
            return len(part)
    return 0


def rows(batch: Any, start: int, stop: int) -> Any:
    """Return views of some rows of a batch. A leaf that has no rows is passed on as it is."""

    def cut(_: walk.Path, part: Any) -> Any:
        if _has_rows(part):
            return part[start:stop]
        return part

    return walk.map_leaves(cut, batch, _fields)


def aligned(batch: Any) -> Any:
    """Return a batch whose arrays begin on cache lines, copying those that do not.

    The bits of a matrix product depend on the addresses of its operands.
    """
    return walk.map_leaves(lambda _, x: _aligned(x), batch, _fields)


def _aligned(part: Any) -> Any:
    if isinstance(part, Ragged):
        return Ragged(_aligned(part.values), part.offsets)
    if hasattr(part, "data_ptr"):
        if part.data_ptr() % _LINE:
            return part.clone()  # PyTorch aligns what it allocates
        return part
    if type(part) is not np.ndarray or part.dtype.kind not in "fc":
        return part
    if part.ctypes.data % _LINE == 0:
        return part
    memory = np.empty(part.nbytes + _LINE, np.uint8)
    start = -memory.ctypes.data % _LINE
    copy = np.ndarray(part.shape, part.dtype, memory, start)
    copy[...] = part
    return copy


def _has_rows(part: Any) -> bool:
    return isinstance(part, list | Ragged) or getattr(part, "ndim", 0) > 0


def nbytes(batch: Any) -> int:
    """Return the size of the arrays in a batch."""
    # The usual cases come first, since this runs for every batch and a walk is slow.
    if type(batch) is np.ndarray:
        return batch.nbytes
    if type(batch) is Ragged:
        return int(batch.values.nbytes + batch.offsets.nbytes)
    if type(batch) is dict:
        return sum(map(nbytes, batch.values()))
    if walk.children(batch) is None:
        return int(getattr(batch, "nbytes", 0))
    return sum(nbytes(leaf) for _, leaf in walk.leaves(batch))
