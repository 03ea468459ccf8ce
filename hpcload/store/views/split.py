"""Cut rows at random into parts of given sizes."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from hpcload.errors import ArgumentError, ArgumentTypeError, amount
from hpcload.kernels.permutation import Permutation
from hpcload.store.groups import group_numbers
from hpcload.store.rows import Overlap, Rows
from hpcload.store.schema import Indices
from hpcload.store.views.subset import Subset

_SPLIT_EPOCH = 2**64 - 2  # no loader reaches it, so a split is unrelated to every epoch's order
_MOST_GROUPED_ROWS = 1 << 26  # each takes some tens of bytes on every rank


def split(rows: Rows, fractions: Sequence[float], seed: int, groups: Any) -> list[Subset]:
    """Return disjoint subsets that cover `rows`. With `groups`, each keeps the rows' order."""
    if not isinstance(fractions, Sequence | np.ndarray):
        raise ArgumentTypeError(f"fractions must be like [0.9, 0.1], not {fractions!r}.")
    ends = [0.0, *itertools.accumulate(amount("A fraction", f, zero=True) for f in fractions)]
    if abs(ends[-1] - 1) > 1e-6:
        raise ArgumentError(f"The fractions must add up to 1, not {ends[-1]:g}.")
    bounds = [round(end / ends[-1] * len(rows)) for end in ends]
    if groups is not None:
        return _by_groups(rows, bounds, seed, group_numbers(rows, "groups", groups))
    overlap = rows.overlap()
    if overlap is not None and len(set(bounds)) > 2:
        numbers = _overlapping_groups(rows, overlap)
        if numbers.max() + 1 < len(rows):
            try:
                return _by_groups(rows, bounds, seed, numbers)
            except ArgumentError as error:
                raise _would_leak(overlap, "too many rows are linked in that way") from error
    order = Permutation(len(rows), seed, _SPLIT_EPOCH)
    return [Subset(rows, range(*pair), order) for pair in itertools.pairwise(bounds)]


def _overlapping_groups(rows: Rows, overlap: Overlap) -> Indices:
    if len(rows) > _MOST_GROUPED_ROWS:
        raise _would_leak(overlap, f"more than {_MOST_GROUPED_ROWS:,} cannot be kept together")
    _, numbers = np.unique(overlap.groups(np.arange(len(rows))), return_inverse=True)
    return numbers


def _would_leak(overlap: Overlap, problem: str) -> ArgumentError:
    return ArgumentError(
        f"A random split would leak values from one part into another: {overlap.cause}, and "
        f"{problem}. Split the data first, by subset, by split(groups=) or by whole arrays, and "
        "then make this view of each part. Or choose what stays together yourself, with groups=."
    )


def _by_groups(rows: Rows, bounds: list[int], seed: int, numbers: Indices) -> list[Subset]:
    """Return parts of whole groups, whose sizes are as near to `bounds` as those allow."""
    sizes = np.bincount(numbers)
    shuffled = Permutation(len(sizes), seed, _SPLIT_EPOCH)[:]
    # A group goes to the part that its middle falls in.
    middles = sizes[shuffled].cumsum() - sizes[shuffled] / 2
    parts = np.empty_like(sizes)
    parts[shuffled] = np.searchsorted(bounds, middles, "right") - 1
    subsets = [Subset(rows, np.flatnonzero(parts[numbers] == k)) for k in range(len(bounds) - 1)]
    for subset, (start, stop) in zip(subsets, itertools.pairwise(bounds), strict=True):
        if stop > start and not len(subset):
            raise ArgumentError(
                f"The {len(sizes):,} groups, of up to {sizes.max():,} rows, leave none for a part "
                f"of {stop - start:,} rows. Make that part larger, or try another seed."
            )
    return subsets
