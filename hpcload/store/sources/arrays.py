"""Fields from arrays, or lists of arrays, that the ranks have in memory."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from hpcload.comm.channel import Channel
from hpcload.errors import DataError
from hpcload.store.discovery.finder import SAME_ROWS
from hpcload.store.formats.casts import check_promotion
from hpcload.store.formats.source import Into, row_count
from hpcload.store.ragged import Ragged, join_rows
from hpcload.store.samples import as_row, plain
from hpcload.store.schema import FieldInfo, Name, Values, cuts
from hpcload.store.sources.inputs import (
    InputField,
    Inputs,
    check_fields,
    common_info,
)


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple)


def array_field(name: Name, given: Any) -> tuple[FieldInfo | None, Any]:
    """Return the form of rows in memory, or None for an empty list, and the rows themselves."""
    try:
        if isinstance(given, Ragged):
            return FieldInfo.of(plain(given.values).dtype, given.values.shape[1:], True), given
        if _is_list(given) and not given:
            return None, given
        if _is_list(given) and as_row(given[0]).ndim:
            rows = [as_row(row) for row in given]
            full = [row for row in rows if len(row)]
            shapes = {row.shape[1:] for row in full}
            if len(shapes) > 1:
                raise DataError(f"its rows may differ only in their first axis, not in {shapes}.")
            dtype = np.result_type(*{row.dtype for row in full or rows})
            for row in full:
                check_promotion(row, dtype, "a row")
            return FieldInfo.of(dtype, (full or rows)[0].shape[1:], True), rows
        array = plain(given)
        row_count(array.shape)
        return FieldInfo.of(array.dtype, array.shape[1:]), array
    except (ValueError, TypeError) as error:
        raise DataError(f"field {name!r}: {error}") from error


def _array_pieces(form: FieldInfo, rows: Any, into: Into) -> Iterator[Values]:
    piece_rows = 256 if form.ragged else form.piece_rows
    for start, stop in cuts(0, len(rows), piece_rows):
        piece = rows[start:stop]
        if form.ragged and _is_list(piece):
            yield join_rows(piece)
        elif form.ragged:
            yield piece
        else:
            out = into(stop - start)
            out[...] = piece
            yield out


def from_arrays(channel: Channel, fields: Mapping[Any, Any]) -> Inputs:
    """Check that the ranks' arrays fit together. Collective."""
    what = "Store.from_arrays"
    with channel.together(what) as details:
        check_fields(fields)
        names = sorted(fields, key=repr)
        details["fields"] = names
        mine = {name: array_field(name, fields[name]) for name in names}
        count = len(mine[names[0]][1])
        for name, (_, rows) in mine.items():
            if len(rows) != count:
                raise DataError(
                    f"field {name!r} has {len(rows):,} rows but {names[0]!r} has {count:,}. "
                    + SAME_ROWS
                )
    forms = {name: (form, _has_values(rows)) for name, (form, rows) in mine.items()}
    everyone = channel.gather(what, (count, forms))
    given = {}
    for name in channel.share(what, lambda: list(fields)):
        form = common_info(channel, name, [each[name] for _, each in everyone])
        given[name] = InputField(form, functools.partial(_array_pieces, form, mine[name][1]))
    return Inputs(what, given, [count for count, _ in everyone])


def _has_values(rows: Any) -> bool:
    if _is_list(rows):
        return any(map(len, rows))
    return len(rows) > 0
