"""Read files as a store does, but with no MPI: in order, and row by row from disk."""

import numpy as np

from hpcload import Field, Ragged
from hpcload.store.discovery.finder import Finder
from hpcload.store.formats.field import as_field
from hpcload.store.memory.mapped import map_alone


def plain(rows):
    return [row.tolist() for row in rows] if isinstance(rows, Ragged) else rows


def texts(rows):
    return [bytes(row).decode() for row in rows]


def describe(fields):
    finder = Finder()
    if isinstance(fields, dict):
        found = finder.match({name: as_field(name, spec) for name, spec in fields.items()})
    else:
        found = finder.match(finder.fields(as_field("", fields)))
    return {parts.name: parts for parts in found}, finder.warnings


def read(fields, warns=None):
    """Return each field whole, having checked that it is the same when it is left on disk."""
    found, warnings = describe(fields)
    assert any(warns in text for text in warnings) if warns else not warnings, warnings
    result = {}
    for name, parts in found.items():
        form, middle = parts.form, parts.rows // 3
        pieces = [
            *parts.pieces(0, middle, form.empty),
            *parts.pieces(middle, parts.rows, form.empty),
        ]
        if form.ragged:
            assert all(piece.values.dtype == form.dtype for piece in pieces)
            result[name] = rows = [row for piece in pieces for row in plain(piece)]
        else:
            result[name] = rows = np.concatenate([form.empty(0), *pieces])
        order = np.random.default_rng(0).permutation(parts.rows)
        mapped = map_alone([parts], 1 << 16) if parts.seekable else None
        for some in (order[:3], order, order[:0]) if mapped else ():
            taken = mapped.take(some)[name]
            if form.ragged:
                np.testing.assert_equal(plain(taken), [rows[k] for k in some])
            else:
                np.testing.assert_array_equal(taken, rows[some], strict=True)
    return result


def one(*arguments, warns=None, **options):
    return read({"x": Field(*arguments, **options)}, warns)["x"]


def same(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)
