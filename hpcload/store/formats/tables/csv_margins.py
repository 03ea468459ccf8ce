"""Rows that a spreadsheet adds to its table, and that are no samples: totals and padding."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcload.store.formats.tables import csv_cells
from hpcload.store.formats.tables.arrow_values import arrow
from hpcload.store.formats.tables.csv_cells import COMMA, POINT, matches

_TOTAL = r"(?i)^\s*(grand |sub-?)?(totals?|sum|summe|gesamt|totale|totaal|totalt) ?:?\s*$"
_INTEGERS = {"int64", "uint64"}
_FLOATS = {"point", "comma"}


def total_label(row: Sequence[str]) -> int | None:
    """Return the column of a word such as Total, if it is the first value of a row."""
    first = next((k for k, cell in enumerate(row) if cell.strip()), None)
    if first is not None and matches(row[first], _TOTAL).as_py():
        return first
    return None


def sums(columns: Sequence[Any]) -> NDArray[np.float64]:
    """Return the sum of the numbers in each column of text."""
    pc = arrow().compute
    found = []
    for column in columns:
        cells = csv_cells.trimmed(column)
        cells = cells.filter(matches(cells, f"{POINT}|{COMMA}"))
        found.append(pc.sum(csv_cells.typed(cells, "comma"), min_count=0).as_py())
    return np.array(found)


def adds_up(row: Sequence[Any], expected: NDArray[np.float64]) -> bool:
    """Return whether the columns of one row hold any of these sums."""
    own = sums(row)
    return bool((np.isclose(own, expected, rtol=1e-3, atol=0) & (own != 0)).any())


def inner_total(columns: Sequence[Any]) -> int | None:
    """Return the first row that is named as a total, if it sums all rows above it or below it."""
    row = int(matches(columns[0], _TOTAL).index(True).as_py())
    if row < 0:
        return None
    for others in slice(0, row), slice(row + 1, None):
        cells = [column[others] for column in columns]
        if len(cells[0]) > 1 and adds_up([each[row : row + 1] for each in columns], sums(cells)):
            return row
    return None


def empty_rows_at_end(columns: Sequence[Any]) -> int:
    """Return how many of the last rows have only empty cells."""
    used = 0
    for column in columns:
        if used == len(column):
            break
        filled = matches(column[used:], r"\S").to_numpy(zero_copy_only=False)
        used += int(np.flatnonzero(filled).max(initial=-1)) + 1
    return len(columns[0]) - used


def is_padded(kinds: Sequence[str], complete: Sequence[str]) -> bool:
    """Return whether the empty rows at the end of a table are padding, and no missing samples.

    A sample that lacks its measurements still has its name, date or id. `complete` has the kinds
    of the columns that all other rows fill.
    """
    if set(complete) - _INTEGERS - _FLOATS:
        return True
    return not _INTEGERS.isdisjoint(complete) and not _FLOATS.isdisjoint(kinds)
