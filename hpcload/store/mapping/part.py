"""The growing files of one stretch, and its mark: the checkpoint of how much of them is valid.

The rank that maps the stretch appends through a `PartWriter`. Rank 0 calls `fill_gaps` before it
writes the manifest, and `reuse.py` reads `first_rows` back for its comparison.
"""

import contextlib
import dataclasses
import os
from typing import Any, Self

import numpy as np
import xxhash

from hpcload.errors import DataError
from hpcload.store import storage
from hpcload.store.coding import CodeWatch
from hpcload.store.formats import manifest
from hpcload.store.formats.manifest import OFFSETS, Tally
from hpcload.store.mapping import durable
from hpcload.store.mapping.batches import Batch, Forms, elements, form_of, readable, row_count
from hpcload.store.ragged import Ragged
from hpcload.store.schema import FieldInfo, Name, Values, raw


def hash_batch(batch: Batch, before: int) -> int:
    """Return the hash of a stretch's batches up to this one."""
    digest = xxhash.xxh3_64(seed=before)
    for name in sorted(readable(batch), key=repr):
        rows = batch[name]
        form = form_of(rows)
        digest.update(f"{name!a}:{form.dtype.str}:{form.shape}:{len(rows)};".encode())
        digest.update(raw(np.ascontiguousarray(elements(rows))).data)
        if isinstance(rows, Ragged):
            digest.update(np.ascontiguousarray(rows.offsets).data)
    return digest.intdigest()


@dataclasses.dataclass
class Mark:
    """All that a stretch needs to go on. `covered` is how much of its size has been mapped."""

    tally: Tally
    forms: Forms
    watch: CodeWatch
    covered: int = 0
    finished: bool = False

    def to_json(self) -> dict[str, Any]:
        """Return what the file holds."""
        fields = [
            [name, None if form is None else manifest.form_to_json(form), name in self.forms.sure]
            for name, form in self.forms.forms.items()
        ]
        return {
            "version": manifest.VERSION,
            "tally": vars(self.tally),
            "fields": fields,
            "codes": self.watch.to_json(),
            "covered": self.covered,
            "finished": self.finished,
        }

    @classmethod
    def from_json(cls, given: dict[str, Any], watch: CodeWatch) -> Self:
        """Undo `to_json`. It fills a new `watch`."""
        tally = Tally(**given["tally"])
        forms = Forms()
        forms.has_rows = tally.rows > 0
        for name, form, sure in given["fields"]:
            forms.forms[name] = None if form is None else manifest.form_from_json(form)
            if sure:
                forms.sure.add(name)
        watch.load_json(given["codes"])
        return cls(tally, forms, watch, given["covered"], given["finished"])


class _Array:
    """An .npy file to append to after `count` values. It overwrites a killed job's rest."""

    def __init__(self, path: str, form: FieldInfo, count: int) -> None:
        self._path = path
        self._form = form
        self._start = len(manifest.npy_header(form, 0))
        self._count = count
        self._is_new = True
        if count and (not storage.is_file(path) or storage.size_of(path) < self._end):
            raise DataError(
                f"{path} has lost rows that map had written. Remove the result, and map again."
            )
        os.makedirs(os.path.dirname(path), exist_ok=True)
        self._fd = os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)

    @property
    def _end(self) -> int:
        return self._start + self._count * self._form.width

    def add(self, values: Any) -> None:
        data = raw(np.ascontiguousarray(values, self._form.dtype))
        durable.write_at(self._fd, data.data, self._end)
        self._count += len(values)

    def sync(self, last: bool) -> None:
        """Sync it. Only the `last` call writes the header, so a partial file is no valid .npy."""
        if last:
            os.ftruncate(self._fd, self._end)
            durable.write_at(self._fd, manifest.npy_header(self._form, self._count), 0)
        os.fsync(self._fd)
        if self._is_new:
            field = os.path.dirname(self._path)
            durable.sync_folder(field)
            durable.sync_folder(os.path.dirname(field))
            self._is_new = False

    def close(self) -> None:
        os.close(self._fd)


class PartWriter:
    """Appends to a stretch's files from where `mark` stands, and keeps its counts."""

    def __init__(self, folder: str, mark: Mark) -> None:
        self._folder = folder
        self._mark = mark
        self._arrays: dict[tuple[Name, str], _Array] = {}
        self._closers = contextlib.ExitStack()

    def _array(self, name: Name, kind: str, form: FieldInfo, count: int) -> _Array:
        if (name, kind) not in self._arrays:
            path = manifest.part_path(self._folder, name, kind, self._mark.tally.number)
            self._arrays[name, kind] = _Array(path, form, count)
            self._closers.callback(self._arrays[name, kind].close)
        return self._arrays[name, kind]

    def _offsets(self, name: Name) -> _Array:
        rows = self._mark.tally.rows
        return self._array(name, "offsets", OFFSETS, rows + 1 if rows else 0)

    def _values(self, name: Name) -> _Array:
        form = self._mark.forms.forms[name]
        assert form is not None
        count = self._mark.tally.values.get(manifest.field_folder(name), 0)
        return self._array(name, "values", form, count)

    def add(self, made: Batch) -> int:
        """Append rows whose forms the mark has seen, and return their bytes."""
        if not row_count(made):
            return 0
        tally = self._mark.tally
        nbytes = 0
        for name, rows in made.items():
            key = manifest.field_folder(name)
            before = tally.values.get(key, 0)
            values = elements(rows)
            if isinstance(rows, Ragged):
                offsets = rows.offsets[1:] if tally.rows else rows.offsets
                self._offsets(name).add(offsets + before)
            if len(values):  # else their dtype may be unknown yet
                self._values(name).add(values)
            tally.values[key] = before + len(values)
            nbytes += values.nbytes
        tally.rows += row_count(made)
        return nbytes

    def sync(self) -> None:
        """Put on disk all that the mark counts."""
        mark = self._mark
        if mark.finished and mark.tally.rows:  # perhaps all from an earlier job
            for name, form in mark.forms.forms.items():
                if form is not None and form.ragged:
                    self._offsets(name)
                if name in mark.forms.sure:
                    self._values(name)
        for each in self._arrays.values():
            each.sync(mark.finished)

    def close(self) -> None:
        """Close the files."""
        self._closers.close()


def fill_gaps(folder: str, tally: Tally, forms: dict[Name, FieldInfo]) -> None:
    """Write the files of a part that have no values, now that their dtypes are known."""
    for name, form in forms.items():
        empty = {}
        if not tally.values.get(manifest.field_folder(name)):
            empty["values"] = manifest.npy_header(form, 0)
        if form.ragged and not tally.rows:
            empty["offsets"] = manifest.npy_header(OFFSETS, 1) + bytes(OFFSETS.width)
        for kind, data in empty.items():
            path = manifest.part_path(folder, name, kind, tally.number)
            os.makedirs(os.path.dirname(path), exist_ok=True)
            durable.write_file(path, data)
            durable.sync_folder(os.path.dirname(path))


def _first_values(path: str, form: FieldInfo, count: int) -> Any:
    values = form.empty(count)
    if values.nbytes:
        with storage.open_bytes(path) as file:
            file.seek(len(manifest.npy_header(form, 0)))
            data = file.read(values.nbytes)
        if len(data) < values.nbytes:
            raise DataError(f"{path} is truncated. Remove the result, and map again.")
        raw(values)[:] = np.frombuffer(data, np.uint8)
    return values


def first_rows(folder: str, tally: Tally, name: Name, form: FieldInfo) -> Values:
    """Return a field of what a stretch's first batch gave, which must be some rows."""
    path = manifest.part_path(folder, name, "values", tally.number)
    if not form.ragged:
        rows: Values = _first_values(path, form, tally.first_rows)
        return rows
    offsets_path = manifest.part_path(folder, name, "offsets", tally.number)
    offsets = _first_values(offsets_path, OFFSETS, tally.first_rows + 1)
    return Ragged(_first_values(path, form, int(offsets[-1])), offsets)
