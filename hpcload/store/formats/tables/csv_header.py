"""The header of a CSV file, which may stand below titles."""

import collections
import contextlib
import csv
import re
from typing import NamedTuple

from hpcload.errors import DataError


class Header(NamedTuple):
    """The names of the columns."""

    names: list[str]
    named: int  # columns up to the last that has a name
    lines: int  # of the file, up to and including the header


def _is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)([eE][+-]?\d+)?", cell.strip()))


def _used(row: list[str]) -> int:
    """Return how many cells a row has, without the empty ones at its end."""
    return next((k for k in range(len(row), 0, -1) if row[k - 1].strip()), 0)


def _rows(lines: list[str], delimiter: str) -> list[tuple[list[str], int]]:
    """Return the rows that hold anything, each with the number of its last line."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    rows = []
    with contextlib.suppress(csv.Error):  # at a cell of over 128 KiB, which is no name
        for row in reader:
            if _used(row):
                rows.append((row, reader.line_num))
    return rows


def _two_headers(first: int, second: int) -> DataError:
    return DataError(
        f"its header may be line {first} or line {second}, which has more cells. Name every "
        "column that has a value, or remove the titles."
    )


def _below_titles(rows: list[tuple[list[str], int]]) -> tuple[list[str], int]:
    """Return the header, which is the fullest row of the usual width, and its last line's number.

    Raises DataError if another row could as well be the header.
    """
    counts = collections.Counter(len(row) for row, _ in rows)
    width = max(counts, key=lambda width: (counts[width], width))
    full = [(row, line) for row, line in rows if len(row) == width]
    widest, widest_line = max(full, key=lambda each: _used(each[0]))
    header = widest
    line = widest_line
    above = [(row, end) for row, end in rows if end < line]
    # A row with numbers is data, so the header is above it, even if that has another width.
    while above and any(map(_is_number, header)) and (width == 1 or _used(above[-1][0]) > 1):
        header, line = above.pop()
    filled = collections.Counter(_used(row) for row, _ in full)
    usual = max(filled, key=lambda used: (filled[used], used))
    like = [end for row, end in above if len(row) == width and _used(row) >= usual]
    titles_allowed = int(usual == 1)  # in a single column, one line above may be a title
    if len(like) > titles_allowed:  # they may be data, above a row with a note in a further cell
        raise _two_headers(like[0], line)
    next_below = next((end for _, end in rows if end > line), None)
    years = any(re.fullmatch(r"(1[89]|2[01])\d\d", cell.strip()) for cell in widest)
    if next_below == widest_line and len(header) == width and years:  # they may name columns
        raise _two_headers(line, widest_line)
    return header, line


def find_header(lines: list[str], delimiter: str) -> Header | None:
    """Return the header among a file's first lines, if they hold any row."""
    rows = _rows(lines, delimiter)
    if not rows:
        return None
    cells, count = _below_titles(rows)
    if any("\0" in cell for cell in cells):
        raise DataError(f"line {count} has NUL bytes, as UTF-16 has. Save it as UTF-8.")
    numbers = [cell.strip() for cell in cells if _is_number(cell)]
    counted = numbers == list(map(str, range(len(numbers))))  # as pandas names columns
    if not counted and (len(numbers) == _used(cells) or not "".join(numbers).isdigit()):
        raise DataError(
            f"line {count} should name the columns, but has numbers such as {numbers[0]}. Add a "
            "header."
        )
    names = [cell.strip() or f"Unnamed: {k}" for k, cell in enumerate(cells)]
    name, times = collections.Counter(names).most_common(1)[0]
    if times > 1:
        raise DataError(f"line {count} has several columns named {name!r}. Rename them.")
    return Header(names, _used(cells), count)
