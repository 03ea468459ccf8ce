"""Columns and rows of a CSV file that would give wrong numbers, and the cells that show it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpcload.store.formats.tables import csv_cells
from hpcload.store.formats.tables.arrow_values import arrow
from hpcload.store.formats.tables.csv_cells import COMMA, POINT, matches

_AS_TEXT = (
    "or, if the column is text, name the fields in a dict, and give this one dtype=str or "
    "categories=."
)


class Flaw(NamedTuple):
    """Why a column cannot be read as numbers, with the end of the error message."""

    lacks: tuple[str, ...]  # a chunk that has the flaw has none of these flags in its profile
    advice: str


NO_NUMBER = Flaw(
    ("point", "comma"),
    "which is no plain number. Save plain numbers, with no marks of thousands and no totals, and "
    f"leave missing cells empty; {_AS_TEXT}",
)
TWO_MARKS = Flaw(
    ("point",),
    "and others with a decimal point. Save numbers with one decimal mark and no marks of "
    f"thousands; {_AS_TEXT}",
)
ROUNDED = Flaw(
    ("exact",),
    "which float64 may round, and no integer dtype holds the whole column. Give dtype=str to keep "
    'the digits, or dtype="f8" to round them.',
)
GROUPED = Flaw(
    ("int64",),
    "whose mark may be of thousands or of decimals. Save it with no thousands marks, or give "
    'dtype="f8" if they are decimals.',
)


def are_codes(total: np.void) -> bool:
    """Return whether the numbers of a column of text stand among codes, as ticket numbers do."""
    others = total["filled"] - total["numbers"]
    return bool(total["codes"] and 2 * total["codes"] >= others and not total["shown"])


def flaws_of(kinds: Sequence[str], total: NDArray[np.void], delimiter: str) -> list[Flaw | None]:
    """Return what is wrong with each column, if it is read as its kind."""
    # Files with a semicolon as the delimiter have decimal commas; all others have points.
    unusual = "point" if delimiter == ";" else "comma"
    has_unusual_mark = np.array(kinds) == unusual
    # One number such as 1,5 proves that the mark is a decimal one.
    is_decimal = (has_unusual_mark & ~total["grouped"]).any()
    flaws: list[Flaw | None] = [None] * len(kinds)
    if not is_decimal:
        for k in np.flatnonzero(has_unusual_mark):
            flaws[k] = GROUPED
    for k in np.flatnonzero(np.isin(kinds, ["point", "comma"]) & ~total["exact"]):
        flaws[k] = ROUNDED
    for k in np.flatnonzero(np.array(kinds) == "string"):
        if 2 * total["numbers"][k] >= total["filled"][k] and not are_codes(total[k]):
            flaws[k] = NO_NUMBER
    return flaws


def showing(flaw: Flaw, cells: Any) -> int:
    """Return the row of the first trimmed cell that shows a flaw, or -1."""
    pc = arrow().compute
    if flaw is ROUNDED:
        shows = csv_cells.rounded(cells)
    elif flaw is GROUPED:
        shows = matches(cells, "[.,]")
    elif flaw is TWO_MARKS:
        shows = pc.invert(matches(cells, POINT))
    else:
        shows = pc.invert(matches(cells, f"{POINT}|{COMMA}"))
    return int(shows.index(True).as_py())


def overflow(cells: Any, values: Any) -> int:
    """Return the place of the first cell that became infinite though it is a number, or -1."""
    pa = arrow()
    if not pa.types.is_floating(values.type):
        return -1
    infinite = pa.compute.is_inf(values)
    if not infinite.true_count:
        return -1
    return int(pa.compute.and_(infinite, matches(cells, r"\d")).index(True).as_py())
