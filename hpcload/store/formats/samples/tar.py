"""Tar shards in WebDataset's convention: neighbours with one stem are the fields of a sample."""

import array
import os
import posixpath
import tarfile
from collections.abc import Iterator
from typing import IO

import numpy as np

from hpcload.errors import DataError
from hpcload.store.formats.decoder import fill
from hpcload.store.formats.field import Field, conversion, refuse
from hpcload.store.formats.source import BYTES, Catalog, File, Listed, Source, Spans, pick_key
from hpcload.store.formats.spans import SpanRows
from hpcload.store.ragged import join_bytes
from hpcload.store.schema import FieldInfo, Name
from hpcload.store.storage import open_bytes

_INTEGERS = ("cls", "cls2")
_STEM = "__key__"
_ABSENT = -(2**63)


def _members(file: IO[bytes]) -> Iterator[tuple[str, tarfile.TarInfo]]:
    """Yield the name of each file, and the member that has its contents."""
    try:
        with tarfile.open(fileobj=file, mode="r:") as archive:
            seen: dict[str, tarfile.TarInfo] = {}
            for member in archive:
                if member.issym() or member.issparse():
                    raise DataError(
                        f"{member.name} is a symbolic link or a sparse file. Make the archive "
                        "with --dereference, and without --sparse."
                    )
                if member.isfile() or member.islnk():
                    seen[member.name] = seen[member.linkname] if member.islnk() else member
                    yield member.name, seen[member.name]
            file.seek(archive.offset)
    except tarfile.ReadError as error:
        raise DataError(f"it is truncated or damaged: {error}.") from error
    if file.read(512) != bytes(512):  # tarfile takes a bad header for the end
        raise DataError(f"it is truncated or damaged at byte {archive.offset:,}.")


class Tar(File):
    """One shard. For each extension the index has the members' spans, or their integers."""

    format, indexed = "tar", True

    def __init__(self, path: str, zipped: bool) -> None:
        super().__init__(path)
        self.zipped = zipped
        stems: list[str] = []
        found: dict[str, array.array[int]] = {}
        with open_bytes(path, zipped) as file:
            for name, member in _members(file):
                base, dot, extension = posixpath.basename(name).partition(".")
                if not base or not dot or (name.startswith("__") and "__/" in name):
                    continue  # hidden files and metadata, which WebDataset passes over too
                if (stem := name[: -len(extension) - 1]) not in stems[-1:]:
                    stems.append(stem)
                entries = found.setdefault(extension.lower(), array.array("q"))
                if entries and entries[-3] == len(stems) - 1:
                    raise DataError(f"it holds {name} twice.")
                start = member.offset_data
                entry = start, start + member.size
                if extension.lower() in _INTEGERS:
                    file.seek(start)
                    entry = _integer(name, file.read(min(member.size, 64))), 0
                entries.extend((len(stems) - 1, *entry))
        self.stems = join_bytes([os.fsencode(stem) for stem in stems])
        self.index = {}
        for extension, entries in found.items():
            rows, *columns = np.array(entries).reshape(-1, 3).T
            self.index[extension] = np.full((2, len(stems)), _ABSENT)
            self.index[extension][:, rows] = columns

    def stem(self, row: int) -> str:
        """Return the name that the members of a sample share."""
        return os.fsdecode(self.stems[row].tobytes())

    def catalog(self) -> Catalog:
        return Catalog(list(self.index))

    def source(self, name: Name, field: Field) -> Source:
        refuse(field, "a tar archive", "along")
        if (field.key or name) == _STEM:
            return Listed(self, self.stems, BYTES)
        key = field.key.lower() if isinstance(field.key, str) else None
        if key and key not in self.index and (field.missing is not None or not len(self.stems)):
            starts = stops = np.full(len(self.stems), _ABSENT)
        else:
            starts, stops = self.index[key := pick_key(list(self.index), key, name)]
        absent = starts == _ABSENT
        if absent.any() and field.missing is None:
            raise DataError(
                f"sample {self.stem(int(absent.argmax()))!r} has no .{key} beside it. Give "
                "Field(..., missing=) a value; or, if a sample's files lie apart, make the "
                "archive with --sort=name."
            )
        if key in _INTEGERS:
            dtype = np.dtype(conversion(field) or starts.dtype)
            labels = fill(starts, absent, dtype, field.missing, "absent members")
            return Listed(self, labels, FieldInfo(dtype, ()))
        if absent.any():
            if field.missing not in ("", b"", []):
                raise DataError(f'an absent .{key} can only be empty: give missing=b"".')
            starts, stops = np.where(absent, 0, [starts, stops])
        return _Members(self, field, key, Spans(BYTES.dtype, starts, stops))


class _Members(SpanRows):
    text = True

    def __init__(self, file: Tar, field: Field, extension: str, spans: Spans) -> None:
        super().__init__(file, field, spans, file.zipped)
        self.file, self.extension = file, extension

    def sample_name(self, row: int) -> str:
        return f"{self.file.stem(row)}.{self.extension} in {self.path}"


def _integer(name: str, text: bytes) -> int:
    try:
        return int(text)
    except ValueError:
        raise DataError(f"{name} must hold one integer, not {text!r}.") from None
