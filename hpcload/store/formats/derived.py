"""Sources made of others: stacked keys, values cut by offsets, and text as codes."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcload.errors import DataError
from hpcload.store.formats.casts import check_promotion, common_dtype, convert
from hpcload.store.formats.decoder import null_value
from hpcload.store.formats.source import SMALL_CHUNK, Into, Source, listed
from hpcload.store.ragged import Ragged
from hpcload.store.schema import FieldInfo, Indices, Values
from hpcload.store.storage import Extent

NULL_TEXT = "\0null\0"  # stands for a null on its way from a text source to `Coded`


class _Derived(Source):
    """A source that wraps `inner`. It has no layout, so on disk it is read by chunk."""

    def __init__(self, inner: Source) -> None:
        super().__init__(inner)
        self.inner = inner
        self.rows = inner.rows
        self.seekable = inner.seekable
        self.meaning = inner.meaning
        self.remark = inner.remark
        self.reopens = inner.reopens
        self.decodes_ahead = inner.decodes_ahead
        self.chunk_rows = inner.chunk_rows
        if inner.layout or inner.by_row:  # so it has no chunks of its own
            small = max(SMALL_CHUNK * inner.rows // max(inner.nbytes, 1), 1)
            self.chunk_rows = min(small, 4096)

    def open(self) -> contextlib.AbstractContextManager[Any]:
        return self.inner.open()

    def extents(self, start: int, stop: int) -> list[Extent]:
        return self.inner.extents(start, stop)


def shared_categories(
    keys: Sequence[str], categories: Sequence[tuple[str, ...] | None]
) -> tuple[str, ...] | None:
    """Return the categories of a list of keys, if all have the same. No name may have two codes."""
    keys_of = dict(zip(categories, keys, strict=True))
    first: dict[str, tuple[int, str]] = {}
    for names, key in keys_of.items():
        for code, name in enumerate(names or ()):
            other_code, other_key = first.setdefault(name, (code, key))
            if other_code != code and other_key != key:
                raise DataError(
                    f"the categories of its keys differ: {name!r} is {other_code} in "
                    f"{other_key!r}, and {code} in {key!r}. Make them fields of their own."
                )
    if len(keys_of) > 1:
        return None
    return categories[0]


class Stacked(_Derived):
    """Arrays of one shape, along a new first axis of each row."""

    def __init__(self, members: Sequence[Source], keys: Sequence[str]) -> None:
        first = members[0]
        super().__init__(first)
        for key, each in zip(keys, members, strict=True):
            each.align(first)
            if each.form.ragged or (each.rows, each.form.shape) != (first.rows, first.form.shape):
                raise DataError(
                    f"a list of keys needs arrays of one fixed shape, but {key!r} has "
                    f"{each.rows:,} rows of {each.form}, and {keys[0]!r} {first.rows:,} of "
                    f"{first.form}."
                )
        self.members = members
        self.keys = keys
        self.grids = [grid for each in members for grid in each.grids]
        self.update_form()

    def update_form(self) -> None:
        """Derive the form and the meaning from those that the members have now."""
        dtype = common_dtype(self.keys, [each.form.dtype for each in self.members])
        names = shared_categories(self.keys, [each.form.categories for each in self.members])
        self.form = FieldInfo(dtype, (len(self.members), *self.inner.form.shape), categories=names)
        self.remark = self.inner.remark
        self.meaning = {
            f"{what} of {key!r}": value
            for key, each in zip(self.keys, self.members, strict=True)
            for what, value in each.meaning.items()
        }

    def reconcile(self, parts: Sequence[Any]) -> None:
        for k, member in enumerate(self.members):
            member.reconcile([part.members[k] for part in parts])
        for part in parts:
            part.update_form()

    @contextlib.contextmanager
    def open(self) -> Iterator[list[Any]]:
        with contextlib.ExitStack() as stack:
            yield [stack.enter_context(each.open()) for each in self.members]

    def extents(self, start: int, stop: int) -> list[Extent]:
        return [extent for each in self.members for extent in each.extents(start, stop)]

    def read(self, handle: Any, start: int, stop: int, out: NDArray[Any] | None = None) -> Values:
        if out is None:
            out = self.form.empty(stop - start)
        for k, each in enumerate(self.members):
            values: Any = each.read(handle[k], start, stop)
            check_promotion(values, out.dtype, repr(self.keys[k]))
            if out.dtype.kind in "mM":
                values = convert(values, out.dtype)
            out[:, k] = values
        return out


class CutByOffsets(_Derived):
    """A flat array as ragged rows. The offsets may leave out the last end."""

    def __init__(self, values: Source, index: Source) -> None:
        super().__init__(values)
        if index.form.dtype.kind not in "iu" or index.form.shape or index.form.ragged:
            raise DataError(f"offsets must be one integer a row, not {index.form}.")
        if values.form.ragged:
            raise DataError("its rows are ragged already, so leave out offsets=.")
        pieces: Any = index.pieces(0, index.rows, index.form.empty)
        offsets = np.concatenate([index.form.empty(0), *pieces]).astype(np.int64)
        if offsets[:1].tolist() != [0] or (np.diff(offsets, append=values.rows) < 0).any():
            raise DataError(
                f"offsets must rise from 0 to the {values.rows:,} values, not {offsets}."
            )
        if offsets[-1] != values.rows:
            offsets = np.append(offsets, values.rows)
        self.offsets = offsets
        self.rows = len(offsets) - 1
        self.form = values.form._replace(ragged=True)
        # The file's chunks at both ends of one of ours are decoded twice, so ours span several.
        span = self.chunk_rows * (1 if values.layout else 8)
        self.chunk_rows = max(span * self.rows // max(values.rows, 1), 1)

    def reconcile(self, parts: Sequence[Any]) -> None:
        self.inner.reconcile([part.inner for part in parts])
        for part in parts:
            part.form = part.inner.form._replace(ragged=True)
            part.meaning = part.inner.meaning

    def lengths(self, rows: Indices | slice = slice(None)) -> Indices:
        return self.offsets[1:][rows] - self.offsets[:-1][rows]

    def extents(self, start: int, stop: int) -> list[Extent]:
        low, high = self.offsets[[start, stop]].tolist()
        if low == high:
            return []
        return self.inner.extents(low, high)

    def read(self, handle: Any, start: int, stop: int, out: NDArray[Any] | None = None) -> Values:
        low, high = self.offsets[[start, stop]].tolist()
        values: Values = self.form.empty(0)
        if low < high:
            values = self.inner.read(handle, low, high)
        return Ragged(values, self.offsets[start : stop + 1] - low)


def names_in(rows: Values) -> list[str]:
    """Return rows of text, or whole numbers, as strings."""
    if isinstance(rows, Ragged):
        data = rows.values.tobytes()
        bounds = itertools.pairwise(rows.offsets.tolist())
        return [data[start:stop].decode() for start, stop in bounds]
    return [each.decode() if isinstance(each, bytes) else str(each) for each in rows.tolist()]


class Coded(_Derived):
    """Text as the numbers in `codes`, which all parts share."""

    def __init__(self, inner: Source, form: FieldInfo, codes: Mapping[str, int], missing: Any):
        super().__init__(inner)
        self.form = form
        self.codes = codes
        self.missing = missing
        self.grids = inner.grids

    def bounds(self) -> Indices:
        if self.inner.layout or self.inner.by_row:
            return super().bounds()
        return self.inner.bounds()

    def _code(self, name: str) -> Any:
        if name == NULL_TEXT:
            return null_value(self.form.dtype, self.missing, "among its categories")[0]
        if name not in self.codes:
            raise DataError(f"it has {name!r}, which is not among {listed(list(self.codes), 10)}.")
        return self.codes[name]

    def _encode(self, rows: Values) -> NDArray[Any]:
        names = names_in(rows)
        codes = {name: self._code(name) for name in dict.fromkeys(names)}
        return convert(np.array([codes[name] for name in names]), self.form.dtype)

    def read(self, handle: Any, start: int, stop: int, out: NDArray[Any] | None = None) -> Values:
        return self._encode(self.inner.read(handle, start, stop))

    def pieces(self, start: int, stop: int, into: Into) -> Iterator[Values]:
        for rows in self.inner.pieces(start, stop, self.inner.form.empty):
            out = into(len(rows))
            out[...] = self._encode(rows)
            yield out
