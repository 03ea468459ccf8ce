"""The parts of a folder that `map` has written."""

import contextlib
import math
import os
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from hpcload.errors import DataError
from hpcload.store import storage
from hpcload.store.formats import manifest
from hpcload.store.formats.decoder import Decoder
from hpcload.store.formats.field import Field, conversion, refuse
from hpcload.store.formats.manifest import OFFSETS, Manifest, Tally
from hpcload.store.formats.source import (
    BYTES,
    Catalog,
    File,
    Offsets,
    Source,
    Strided,
    pick_key,
)
from hpcload.store.ragged import Ragged
from hpcload.store.schema import FieldInfo, Indices, Name, Values, raw
from hpcload.store.storage import Stamp


class MapPart(File):
    """The output of `map` for one stretch of its source. Its path is the manifest's."""

    format = "map"

    def __init__(self, folder: str, whole: Manifest, tally: Tally) -> None:
        super().__init__(os.path.join(folder, manifest.MANIFEST))
        self._folder = folder
        self._names = {str(name): name for name in whole.forms}
        self._forms = whole.forms
        self.coding = whole.coding
        self.tally = tally

    def catalog(self) -> Catalog:
        return Catalog(list(self._names))

    def field_name(self, key: str) -> Name:
        return self._names[key]

    def source(self, name: Name, field: Field) -> Source:
        refuse(field, "what map has written", "along")
        stored = self._names[pick_key(list(self._names), field.key, str(name))]
        return _MapRows(self, self._folder, stored, self._forms[stored], field)


def parts_of(folder: str) -> list[File]:
    """Return the parts that have rows, or else the first, which tells the fields."""
    whole = Manifest.read(folder)
    tallies = [tally for tally in whole.parts if tally.rows] or whole.parts[:1]
    return [MapPart(folder, whole, tally) for tally in tallies]


def _checked(path: str, form: FieldInfo, count: int) -> tuple[Stamp, int]:
    """Return a file's stamp and where its values begin, if it is what the manifest says."""
    header = manifest.npy_header(form, count)
    promised = len(header) + count * form.width
    try:
        stamp = storage.stamp_of(path)
    except FileNotFoundError:
        raise DataError(f"{path} is missing. Copy the folder whole, or map again.") from None
    if stamp.size != promised:
        raise DataError(
            f"{path} has {stamp.size:,} bytes, not the {promised:,} that were written. Copy the "
            "folder whole, or map again."
        )
    return stamp, len(header)


def _fill(file: IO[bytes], at: int, out: NDArray[Any]) -> NDArray[Any]:
    file.seek(at)
    if out.nbytes and file.readinto(raw(out).data) != out.nbytes:  # type: ignore[attr-defined]
        raise DataError("it is truncated.")
    return out


class _MapRows(Source):
    layout: Strided | Offsets

    def __init__(
        self, part: MapPart, folder: str, name: Name, form: FieldInfo, field: Field
    ) -> None:
        super().__init__(part)
        number = part.tally.number
        self.rows = part.tally.rows
        self.coding = part.coding
        self.text = form == BYTES
        self.decoder = Decoder(dtype=conversion(field), missing=field.missing)
        self.form = form._replace(dtype=self.decoder.result(form.dtype))
        self._stored = form
        self._count = part.tally.values.get(manifest.field_folder(name), 0)
        self.path = manifest.part_path(folder, name, "values", number)
        self.stamp, start = _checked(self.path, form, self._count)
        self.layout = Strided(form.dtype, start)
        if form.ragged:
            path = manifest.part_path(folder, name, "offsets", number)
            stamp, offsets_at = _checked(path, OFFSETS, self.rows + 1)
            self.layout = Offsets(form.dtype, start, path, stamp, offsets_at)

    @property
    def nbytes(self) -> int:
        return self._count * math.prod(self.form.shape) * self.form.dtype.itemsize

    def _offsets(self, start: int, stop: int) -> Indices:
        assert isinstance(self.layout, Offsets)
        at = self.layout.offsets_at + start * OFFSETS.width
        with storage.open_bytes(self.layout.path) as file:
            offsets = _fill(file, at, OFFSETS.empty(stop - start + 1))
        if offsets[0] < 0 or offsets[-1] > self._count or (offsets[1:] < offsets[:-1]).any():
            raise DataError(f"its offsets in {self.layout.path} are damaged.")
        return offsets

    def lengths(self, rows: Indices | slice = slice(None)) -> Indices | None:
        if not self.form.ragged:
            return None
        if isinstance(rows, slice):
            start, stop, step = rows.indices(self.rows)
            return np.diff(self._offsets(start, stop))[::step]
        return np.diff(self._offsets(0, self.rows))[rows]

    @contextlib.contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        with storage.open_bytes(self.path) as file:
            yield file

    def _values(self, file: IO[bytes], start: int, stop: int) -> NDArray[Any]:
        at = self.layout.offset + start * self._stored.width
        return self.decoder(_fill(file, at, self._stored.empty(stop - start)))

    def read(self, handle: Any, start: int, stop: int, out: NDArray[Any] | None = None) -> Values:
        if not self.form.ragged:
            return self._values(handle, start, stop)
        offsets = self._offsets(start, stop)
        return Ragged(self._values(handle, int(offsets[0]), int(offsets[-1])), offsets - offsets[0])
