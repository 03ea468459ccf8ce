"""Cut rows at random into parts of given sizes."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from hpcload.errors import ArgumentError, ArgumentTypeError, amount
from hpcload.kernels.permutation import Permutation
from hpcload.store.groups import group_numbers
from hpcload.store.rows import Rows
from hpcload.store.views.subset import Subset

_SPLIT_EPOCH = 2**64 - 2  # no loader reaches it, so a split is unrelated to every epoch's order


def split(rows: Rows, fractions: Sequence[float], seed: int, groups: Any) -> list[Subset]:
    """Return disjoint subsets that cover `rows`. With `groups`, each keeps the rows' order."""
    if not isinstance(fractions, Sequence | np.ndarray):
        raise ArgumentTypeError(f"fractions must be like [0.9, 0.1], not {fractions!r}.")
    ends = [0.0, *itertools.accumulate(amount("A fraction", f, zero=True) for f in fractions)]
    if abs(ends[-1] - 1) > 1e-6:
        raise ArgumentError(f"The fractions must add up to 1, not {ends[-1]:g}.")
    bounds = [round(end / ends[-1] * len(rows)) for end in ends]
    if groups is None:
        order = Permutation(len(rows), seed, _SPLIT_EPOCH)
        return [Subset(rows, range(*pair), order) for pair in itertools.pairwise(bounds)]
    numbers = group_numbers(rows, "groups", groups)
    sizes = np.bincount(numbers)
    shuffled = Permutation(len(sizes), seed, _SPLIT_EPOCH)[:]
    # A group goes to the part that its middle falls in.
    middles = sizes[shuffled].cumsum() - sizes[shuffled] / 2
    parts = np.empty_like(sizes)
    parts[shuffled] = np.searchsorted(bounds, middles, "right") - 1
    subsets = [Subset(rows, np.flatnonzero(parts[numbers] == k)) for k in range(len(fractions))]
    for subset, (start, stop) in zip(subsets, itertools.pairwise(bounds), strict=True):
        if stop > start and not len(subset):
            raise ArgumentError(
                f"The {len(sizes):,} groups, of up to {sizes.max():,} rows, leave none for a part "
                f"of {stop - start:,} rows. Make that part larger, or try another seed."
            )
    return subsets
