"""Which rows belong together, such as those of one storm or one patient."""

from typing import Any

import numpy as np

from hpcload.errors import ArgumentError, ArgumentTypeError, DataError, choice
from hpcload.store.ragged import Ragged
from hpcload.store.rows import Rows
from hpcload.store.samples import unmasked
from hpcload.store.schema import Indices, Name


def group_numbers(rows: Rows, what: str, groups: Any) -> Indices:
    """Return each row's group number, from 0 in the sorted order of the labels.

    `groups` is a field's name, or one label for each row. `what` names that argument in errors.
    `split(groups=)` and `windows(within=)` call it.
    """
    if isinstance(groups, Name):
        labels = rows.column(choice(what, groups, rows.schema))
    else:
        labels = np.asarray(unmasked(what, groups))
        if labels.shape[:1] != (len(rows),):
            raise ArgumentError(
                f"{what} must name a field or have a label for each of the {len(rows):,} rows, "
                f"not shape {labels.shape}."
            )
    if isinstance(labels, Ragged):  # such as text
        labels = np.array([row.tobytes() for row in labels], object)
    nans = np.argwhere(labels != labels)
    if len(nans):
        raise DataError(f"{what} must put each row in a group, but row {nans[0, 0]:,} has NaN.")
    axis = 0 if labels.ndim > 1 else None
    try:
        _, numbers = np.unique(labels, return_inverse=True, axis=axis)
    except TypeError as error:
        raise ArgumentTypeError(
            f"{what} must be all numbers or all text, with no None: {error}."
        ) from error
    return numbers.reshape(-1)
