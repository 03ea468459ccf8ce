"""Find a field's files, tell their format, and read them as one array."""

import contextlib
import glob
import gzip
import os
import re
from collections.abc import Iterator
from typing import Any

from hpcload.errors import ArgumentTypeError, DataError, HpcloadError
from hpcload.store.ragged import offsets_of
from hpcload.store.schema import Name, Values
from hpcload.store.sources import idx
from hpcload.store.sources.hdf5 import Hdf5, is_hdf5
from hpcload.store.sources.npy import Npy, open_npz
from hpcload.store.sources.parquet import Parquet
from hpcload.store.sources.source import Into, Source


def parse(name: Name, spec: Any) -> tuple[str, str | None]:
    """Return the path or glob of a field, and its key in the files."""
    path, key = spec if isinstance(spec, tuple | list) and len(spec) == 2 else (spec, None)
    if not isinstance(path, str | os.PathLike) or not isinstance(key, str | None):
        raise ArgumentTypeError(
            f"field {name!r} must be a path, a glob or (path or glob, key), not a "
            f"{type(spec).__name__}. Arrays in memory go to Store.from_arrays."
        )
    return os.path.expanduser(path), key


def _natural(path: str) -> tuple[list[Any], str]:
    return [int(t) if i % 2 else t for i, t in enumerate(re.split(r"(\d+)", path))], path


def _source(path: str, key: str | None, name: Name) -> Source:
    # By content, because extensions vary: .h5, .hdf5, .nc, .mat, or none at all.
    if os.path.isdir(path):
        raise DataError(f"it is a folder. Name its parts with a glob, such as {path}/*.parquet.")
    with open(path, "rb") as file:
        head = file.read(8)
    if zipped := head.startswith(b"\x1f\x8b"):
        with gzip.open(path) as stream:
            head = stream.read(8)
    elif head.startswith(b"PK"):
        return open_npz(path, key, name)
    elif head.startswith(b"PAR1"):
        return Parquet(path, key, name)
    elif not head.startswith(b"\x93NUMPY") and is_hdf5(path):
        return Hdf5(path, key, name)
    elif head.startswith(b"CDF"):
        raise DataError("it is classic NetCDF. Convert it with `nccopy -k nc4`.")
    is_idx = len(head) > 3 and head[:2] == b"\0\0" and head[2] in idx.DTYPES
    if not is_idx and not head.startswith(b"\x93NUMPY"):
        raise DataError(
            "it is not .npy, .npz, HDF5, NetCDF-4, Parquet or IDX. Store.from_dataset takes all "
            "else."
            if head
            else "it is empty."
        )
    if key is not None:
        raise DataError(f"it has no keys, so leave out {key!r}. Name several parts with a glob.")
    return (idx.Idx if is_idx else Npy)(path, zipped)


class Files:
    """The parts of one field, in natural order."""

    def __init__(self, name: Name, pattern: str, key: str | None) -> None:
        self.name, self.pattern = name, pattern
        literal = os.path.exists(pattern)
        paths = [pattern] if literal else sorted(glob.glob(pattern, recursive=True), key=_natural)
        if not paths:
            raise DataError(f"field {name!r} ({pattern}): no such file.")
        parts = []
        for path in paths:
            with self._blame(path):
                parts.append(_source(os.path.abspath(path), key, name))
        self.parts = [part for part in parts if part.rows] or parts[:1]
        first = next((part for part in self.parts if part.sure), self.parts[0])
        for part in self.parts:
            if not part.sure and first.form.ragged:
                part.form = first.form
            if part.form != first.form:
                raise DataError(
                    f"field {name!r}: the rows of {part.path} are {part.form}, but those of "
                    f"{first.path} are {first.form}. All parts need the same shape and dtype."
                )
        self.form = first.form
        self.bounds = offsets_of([part.rows for part in self.parts])
        self.rows = int(self.bounds[-1])

    @contextlib.contextmanager
    def _blame(self, path: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            plain = isinstance(error, HpcloadError | PermissionError | MemoryError)
            cause = f"{error}" if plain else f"it cannot be read; it may be truncated: {error}"
            raise DataError(f"field {self.name!r} ({path}): {cause}") from error

    def pieces(self, start: int, stop: int, into: Into) -> Iterator[Values]:
        """Yield rows `start` to `stop` in order."""
        for part, first in zip(self.parts, self.bounds.tolist(), strict=False):
            low, high = max(start - first, 0), min(stop - first, part.rows)
            if low < high:
                with self._blame(part.path):
                    yield from part.pieces(low, high, into)
