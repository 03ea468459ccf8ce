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

NULL_TEXT = "\0null\0"  # stands for a null between a text source and its codes


class _Derived(Source):
    def __init__(self, inner: Source) -> None:
        super().__init__(inner)
        self.inner, self.rows, self.seekable = inner, inner.rows, inner.seekable
        self.meaning, self.remark, self.reopens = inner.meaning, inner.remark, inner.reopens
        small = max(SMALL_CHUNK * inner.rows // max(inner.nbytes, 1), 1)
        self.chunk_rows = min(small, 4096) if inner.layout or inner.by_row else inner.chunk_rows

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
    return categories[0] if len(keys_of) == 1 else None


class Stacked(_Derived):
    """Arrays of one shape, along a new first axis of each row."""

    def __init__(self, members: Sequence[Source], keys: Sequence[str]) -> None:
        super().__init__(first := members[0])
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
        self.follow()

    def follow(self) -> None:
        """Take the form and the meaning that the members have now."""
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
            part.follow()

    @contextlib.contextmanager
    def open(self) -> Iterator[list[Any]]:
        with contextlib.ExitStack() as stack:
            yield [stack.enter_context(each.open()) for each in self.members]

    def extents(self, start: int, stop: int) -> list[Extent]:
        return [extent for each in self.members for extent in each.extents(start, stop)]

    def read(self, handle: Any, start: int, stop: int, out: NDArray[Any] | None = None) -> Values:
        out = self.form.empty(stop - start) if out is None else out
        for k, each in enumerate(self.members):
            values: Any = each.read(handle[k], start, stop)
            check_promotion(values, out.dtype, repr(self.keys[k]))
            out[:, k] = convert(values, out.dtype) if out.dtype.kind in "mM" else values
        return out


class Cut(_Derived):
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
        self.offsets = offsets if offsets[-1] == values.rows else np.append(offsets, values.rows)
        self.rows, self.form = len(self.offsets) - 1, values.form._replace(ragged=True)
        # Each of our chunks shares one of the file's with each neighbour, so it takes several.
        span = self.chunk_rows * (1 if values.layout else 8)
        self.chunk_rows = max(span * self.rows // max(values.rows, 1), 1)

    def reconcile(self, parts: Sequence[Any]) -> None:
        self.inner.reconcile([part.inner for part in parts])
        for part in parts:
            part.form, part.meaning = part.inner.form._replace(ragged=True), part.inner.meaning

    def lengths(self, rows: Indices | slice = slice(None)) -> Indices:
        return self.offsets[1:][rows] - self.offsets[:-1][rows]

    def extents(self, start: int, stop: int) -> list[Extent]:
        low, high = self.offsets[[start, stop]].tolist()
        return self.inner.extents(low, high) if low < high else []

    def read(self, handle: Any, start: int, stop: int, out: NDArray[Any] | None = None) -> Values:
        low, high = self.offsets[[start, stop]].tolist()
        values = self.inner.read(handle, low, high) if low < high else self.form.empty(0)
        return Ragged(values, self.offsets[start : stop + 1] - low)


def names_in(rows: Values) -> list[str]:
    """Return rows of text, or whole numbers, as strings."""
    if isinstance(rows, Ragged):
        data, bounds = rows.values.tobytes(), itertools.pairwise(rows.offsets.tolist())
        return [data[start:stop].decode() for start, stop in bounds]
    return [each.decode() if isinstance(each, bytes) else str(each) for each in rows.tolist()]


class Coded(_Derived):
    """Text as the numbers in `codes`, which all parts share."""

    def __init__(self, inner: Source, form: FieldInfo, codes: Mapping[str, int], missing: Any):
        super().__init__(inner)
        self.form, self.codes, self.missing = form, codes, missing
        self.grids = inner.grids

    def bounds(self) -> Indices:
        return super().bounds() if self.inner.layout or self.inner.by_row else self.inner.bounds()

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
