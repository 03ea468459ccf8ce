"""Join the per-sample values of batches and ranks, whatever their shapes, and put them in order."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcload.comm.channel import Channel, shared_by_all
from hpcload.errors import ArgumentError
from hpcload.store.ragged import Ragged, offsets_of, spread
from hpcload.trees.arrays import numbers

Rows = NDArray[Any] | Ragged
_WHAT = "metrics.gather"


def gather(channel: Channel, values: Any, indices: Any) -> Rows:
    """Return all ranks' rows of `values` in the order of their `indices`. Collective."""
    with channel.together(_WHAT):
        if _count_in_batches(indices):
            positions = _of_batches(indices)
        else:
            positions = _of_batch(indices)
        if isinstance(positions, Ragged) or positions.ndim != 1:
            raise ArgumentError("indices must be one number a sample, or a list with each batch's.")
        counted = _count_in_batches(values)
    # A list may hold an array for each batch or for each sample. One rank's list can fit both
    # readings, so it is taken for batches only if every rank's fits that.
    has_batches = channel.agree(_WHAT, counted == len(positions))[0]
    with channel.together(_WHAT):
        if has_batches:
            rows = _of_batches(values)
        else:
            rows = _of_batch(values)
        if len(rows) != len(positions):
            found = len(rows)
            if counted and counted != len(positions):
                found = counted
            raise ArgumentError(f"There are {found:,} values for {len(positions):,} indices.")
    all_rows, all_positions = zip(*channel.gather(_WHAT, (rows, positions)), strict=True)
    try:
        rows = _joined(all_rows)
    except ArgumentError as error:
        raise shared_by_all(error) from None
    non_empty = [each for each in all_positions if len(each)]
    if non_empty:
        positions = np.concatenate(non_empty)
    unique, order, counts = np.unique(positions, return_index=True, return_counts=True)
    if len(unique) < len(positions):
        raise shared_by_all(ArgumentError(f"Sample {unique[counts.argmax()]} came twice."))
    if not isinstance(rows, Ragged):
        return rows[order]
    lengths = rows.lengths[order]
    return Ragged(rows.values[spread(rows.offsets[order], lengths)], offsets_of(lengths))


def _has_rows(value: Any) -> bool:
    return isinstance(value, list | tuple | Ragged) or bool(getattr(value, "ndim", 0))


def _count_in_batches(given: Any) -> int | None:
    """Return how many rows there are if `given` is a list of batches, and None if it cannot be."""
    if isinstance(given, list | tuple) and all(map(_has_rows, given)):
        return sum(map(len, given))
    return None


def _array(value: Any) -> NDArray[Any]:
    if np.ma.is_masked(value):
        raise ArgumentError("gather would lose the mask. Fill the values in, with `filled`.")
    return numbers(value)


def _objects(rows: Any) -> NDArray[Any]:
    return np.fromiter(rows, object, len(rows))


def _of_batches(batches: Sequence[Any]) -> Rows:
    return _joined([_of_batch(each) for each in batches])


def _of_batch(batch: Any) -> Rows:
    """Return the rows of an array, a Ragged, or a list with an item for each sample."""
    if isinstance(batch, Ragged):
        return Ragged(_array(batch.values), batch.offsets)
    if not isinstance(batch, list | tuple):
        return np.atleast_1d(_array(batch))
    if any(isinstance(each, str | bytes) for each in batch):
        return _objects(batch)  # NumPy's text pads all to the longest, and drops trailing zeros
    if all(type(each) in (int, float, bool) for each in batch):
        return np.array(batch)
    return _joined([_of_sample(each) for each in batch])


def _of_sample(sample: Any) -> NDArray[Any]:
    """Return one sample as a batch of one row."""
    if not _has_rows(sample):
        return _array(sample)[None]
    row = _of_batch(sample)
    if isinstance(row, Ragged):
        return _objects([row])
    return row[None]


def _joined(blocks: Sequence[Rows]) -> Rows:
    """Concatenate blocks of rows.

    The result is an array if all rows have one shape, a Ragged if only their lengths differ, and
    otherwise an array of objects.
    """
    full = [each for each in blocks if len(each)]
    if not full:
        if blocks:
            return blocks[0]
        return np.empty(0)
    arrays = [each for each in full if not isinstance(each, Ragged)]
    if len(arrays) == len(full) and len({each.shape[1:] for each in arrays}) == 1:
        return np.concatenate(arrays)
    flat = [each for each in arrays if each.ndim == 1]
    if any(each.dtype != object for each in flat):
        raise ArgumentError("The values differ in shape: some are single numbers, and some rows.")
    if flat:
        return _objects([row for each in full for row in each])
    ragged = [_as_ragged(each) for each in full]
    # An empty row, such as [], says nothing of the others' shape and dtype.
    values = [each.values for each in ragged if len(each.values)]
    if len({each.shape[1:] for each in values}) > 1:
        return _objects([row for each in full for row in each])
    lengths = np.concatenate([each.lengths for each in ragged])
    return Ragged(np.concatenate(values or [ragged[0].values]), offsets_of(lengths))


def _as_ragged(block: Rows) -> Ragged:
    if isinstance(block, Ragged):
        return block
    count, length, *rest = block.shape
    return Ragged(block.reshape(count * length, *rest), length * np.arange(count + 1))
