"""The parts of a field, a `Source` for each file, checked against each other and read as one.

`Finder.parts` makes a `Parts` for each field as a store opens. `store.memory` then reads the rows
through it.
"""

import collections
from collections.abc import Iterator, Sequence

import numpy as np

from hpcload.errors import DataError
from hpcload.store import storage
from hpcload.store.formats import registry
from hpcload.store.formats.derived import NULL_TEXT, Coded, CutByOffsets, Stacked, names_in
from hpcload.store.formats.field import Field, as_text, changed
from hpcload.store.formats.series import make_all, models, pick, rows_of
from hpcload.store.formats.source import File, Into, Source, Spread, blame, listed
from hpcload.store.ragged import offsets_of
from hpcload.store.schema import FieldInfo, Name, Values, cuts
from hpcload.store.storage import Extent

_SCAN_ROWS = 1 << 20  # that a rank searches for categories at a time
_AHEAD_BYTES = 1 << 26
_LEAST_COST = 1 << 13  # of an extent, since whole pages are fetched


def _source(file: File, name: Name, field: Field) -> Source:
    with blame(file.path, name):
        if isinstance(field.key, tuple) and not registry.is_table(file):
            members = [file.source(name, changed(field, key=key)) for key in field.key]
            source: Source = Stacked(members, field.key)
        else:
            source = file.source(name, field)
        if field.offsets is not None:
            source = CutByOffsets(source, file.source(name, Field(field.paths, field.offsets)))
        if as_text(field) and not source.text:
            raise DataError(f"dtype=str is for text, and its rows are {source.form}.")
        return source


def _sources(files: Sequence[File], name: Name, field: Field, spread: Spread) -> Sequence[Source]:
    if all(file.indexed for file in files):
        return [_source(file, name, field) for file in files]
    return make_all(lambda file: _source(file, name, field), files, spread)


def _coded(files: Sequence[File], name: Name, field: Field, spread: Spread) -> Sequence[Source]:
    """Return the sources of a field with `categories=`. Unless given, those are found by a scan."""
    parts = _sources(files, name, changed(field, dtype=None, missing=None), spread)
    form = next((part for part in parts if part.form_is_known), parts[0]).form
    if form.categories and field.categories in (True, form.categories):
        return _sources(files, name, field, spread)  # they are codes already
    has_names = any(part.text for part in parts) or form.dtype.kind in "biuS"
    if form.categories or form.shape or not has_names:
        what = f"codes for {listed(form.categories, 10)}" if form.categories else form
        raise DataError(f"field {name!r}: categories= needs a text or integer a row, not {what}.")
    if form.ragged and registry.is_table(files[0]):
        null = field.missing if isinstance(field.missing, str) else NULL_TEXT
        parts = _sources(files, name, changed(field, dtype=None, missing=null), spread)
        parts[0].reconcile(parts)

    def scan(task: tuple[Source, int, int]) -> set[str]:
        part, start, stop = task
        with blame(part.path, name):
            pieces = part.pieces(start, stop, form.empty)
            return {each for rows in pieces for each in names_in(rows)} - {NULL_TEXT}

    names = field.categories
    if not isinstance(names, tuple):
        tasks = [(part, *span) for part in parts for span in cuts(0, part.rows, _SCAN_ROWS)]
        found = set[str]().union(*spread(scan, tasks))
        are_integers = form.dtype.kind in "iu" and not form.ragged
        names = tuple(sorted(found, key=int if are_integers else str))
    dtype = np.dtype(np.int64) if field.dtype is None else field.dtype
    codes = {each: code for code, each in enumerate(names)}
    coded = FieldInfo(dtype, (), categories=names)
    return [Coded(part, coded, codes, field.missing) for part in parts]


def _with_read_ahead(
    pieces: Iterator[Values], steps: Iterator[tuple[int, list[Extent]]]
) -> Iterator[Values]:
    """Yield pieces, and prefetch the `steps` to come: each a row count and its byte ranges."""
    expected = collections.deque[tuple[int, int]]()  # the last row and the cost of each step
    cost = 0
    rows_expected = 0
    rows_done = 0
    while True:
        while expected and expected[0][0] <= rows_done:
            cost -= expected.popleft()[1]
        while cost < _AHEAD_BYTES:
            step = next(steps, None)
            if step is None:
                break
            rows, extents = step
            storage.expect(extents)
            rows_expected += rows
            nbytes = sum(max(each.stop - each.start, _LEAST_COST) for each in extents)
            expected.append((rows_expected, nbytes + _LEAST_COST))
            cost += expected[-1][1]
        piece = next(pieces, None)
        if piece is None:
            return
        rows_done += len(piece)
        yield piece


class Parts:
    """The sources of one field, in order. Source k has the rows from `bounds[k]` on.

    Collective to make, which raises DataError if they disagree. After that it needs no MPI and does
    not change, so any thread may use it.
    """

    def __init__(self, name: Name, field: Field, files: Sequence[File], spread: Spread) -> None:
        self.name = name
        self.field = field
        self.format = files[0].format
        self.pattern = field.paths[0] + (" and more" if len(field.paths) > 1 else "")
        if field.categories:
            parts = _coded(files, name, field, spread)
        else:
            parts = _sources(files, name, field, spread)
        rows = rows_of(parts)
        kept = np.flatnonzero(rows)
        if not len(kept):
            kept = np.zeros(1, np.int64)  # an empty field still has a form
        self.sources = pick(parts, kept)
        # At least one source of each kind: to check these is to check all.
        self.kinds = [part for part in models(parts) if part.rows] or list(parts[:1])
        first = self.sources[0]
        first.reconcile([part for part in self.kinds if type(part) is type(first)])
        self._check_alike()
        self.form = first.form
        self.bounds = offsets_of(rows[kept])
        self.rows = int(self.bounds[-1])
        self.seekable = all(part.seekable for part in self.kinds)
        self.nbytes = self.rows * self.form.width
        if self.form.ragged:
            self.nbytes = sum(part.nbytes for part in self.sources)
        self.chunk_rows = max(min(part.chunk_rows, max(part.rows, 1)) for part in self.kinds)

    def _check_alike(self) -> None:
        first = self.sources[0]
        first_with: dict[str, Source] = {}  # the first source that has each property
        for part in self.kinds:
            for what, value in part.meaning.items():
                other = first_with.setdefault(what, part)
                if other.meaning[what] != value:
                    raise DataError(
                        f"field {self.name!r}: the parts differ in their {what}: {other.path} has "
                        f"{other.meaning[what]:.200}, but {part.path} has {value:.200}. Their "
                        "numbers would not mean the same, so convert one of them."
                    )
            if part.form.categories != first.form.categories:
                raise DataError(
                    f"field {self.name!r}: {part.path} and {first.path} have other class names, so "
                    "their labels would not mean the same."
                )
            if part.form != first.form:
                cast = part.form[1:] == first.form[1:]
                raise DataError(
                    f"field {self.name!r}: the rows of {part.path} are {part.form}, but those of "
                    f"{first.path} are {first.form}. All parts need the same shape and dtype"
                    + (", which Field(..., dtype=) can give them." if cast else ".")
                    + (f" Note that {first.remark}" if first.remark else "")
                )

    def pieces(self, start: int, stop: int, into: Into) -> Iterator[Values]:
        """Yield rows `start` to `stop` in order."""
        pieces = self._pieces(start, stop, into)
        if storage.is_supplied(self.sources[0].path):
            return _with_read_ahead(pieces, self._extents(start, stop))
        return pieces

    def _pieces(self, start: int, stop: int, into: Into) -> Iterator[Values]:
        for part, low, high in self._stretches(start, stop):
            with blame(part.path, self.name):
                yield from part.pieces(low, high, into)

    def _extents(self, start: int, stop: int) -> Iterator[tuple[int, list[Extent]]]:
        """Yield the row count and the bytes of each step."""
        for part, low, high in self._stretches(start, stop):
            with blame(part.path, self.name):
                for first, last in part.steps(low, high):
                    yield last - first, part.extents(first, last)

    def _stretches(self, start: int, stop: int) -> Iterator[tuple[Source, int, int]]:
        """Yield each source that has some of rows `start` to `stop`, with its own range of them."""
        begin = int(self.bounds.searchsorted(start, "right")) - 1
        for k in range(begin, min(int(self.bounds.searchsorted(stop)), len(self.sources))):
            part = self.sources[k]
            first = int(self.bounds[k])
            low = max(start - first, 0)
            high = min(stop - first, part.rows)
            if low < high:
                yield part, low, high

    def sample_name(self, row: int) -> str | None:
        """Return the file or archive member that holds just this row, if there is one."""
        k = int(self.bounds.searchsorted(row, "right")) - 1
        return self.sources[k].sample_name(row - int(self.bounds[k]))
