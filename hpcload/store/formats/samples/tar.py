"""Tar shards in WebDataset's convention: neighbours with one stem are the fields of a sample."""

import array
import json
import os
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import safetensors.numpy

from hpcload.errors import DataError
from hpcload.store import storage
from hpcload.store.formats.decoder import fill
from hpcload.store.formats.field import Field, conversion, refuse
from hpcload.store.formats.samples.tar_headers import Member, members
from hpcload.store.formats.samples.tar_hops import open_headers
from hpcload.store.formats.source import (
    BYTES,
    Catalog,
    File,
    Listed,
    Source,
    Spans,
    listed,
    pick_key,
)
from hpcload.store.formats.spans import SpanRows
from hpcload.store.ragged import Ragged, join_bytes, offsets_of
from hpcload.store.schema import FieldInfo, Indices, Name

_INTEGERS = ("cls", "cls2")
_STEM = "__key__"
_ABSENT = -(2**63)
_MOST_SPARSE = 100  # cells of the table of samples and extensions for each member that fills one
_MOST_KEYS = 1000  # frame.0001.png, frame.0002.png and so on would be one sample
_DOTS = (
    "A sample's name ends at its first dot, and the rest is the extension. If your names hold "
    "other dots, as in 1700000000.123456.jpg, replace those."
)


class _Index(NamedTuple):
    """The members of a shard, sorted by extension: those of `keys[k]` are from `bounds[k]` on."""

    keys: list[str]
    stems: Ragged  # the name of each sample
    members: Indices  # three rows: the sample, and the start and stop. For .cls, start is its value
    bounds: Indices


def _index_of(found: Iterator[Member]) -> _Index:
    keys: dict[str, int] = {}
    stems: list[bytes] = []
    entries = array.array("q")
    present: set[str] = set()  # in the last sample
    for name, start, stop, head, _ in found:
        base, dot, extension = name.rpartition(b"/")[2].partition(b".")
        if not base or not dot or (name.startswith(b"__") and b"__/" in name):
            continue  # hidden files and metadata, which WebDataset skips too
        stem = name[: -len(extension) - 1]
        if not stems or stem != stems[-1]:
            stems.append(stem)
            present.clear()
        key = os.fsdecode(extension).lower()
        if key in present:
            raise DataError(f"it holds {os.fsdecode(name)} twice.")
        present.add(key)
        if key in _INTEGERS:
            start = _integer(name, head)
        entries.extend((keys.setdefault(key, len(keys)), len(stems) - 1, start, stop))
    table = np.frombuffer(entries, np.int64).reshape(-1, 4)
    order = table[:, 0].argsort(kind="stable")
    by_key = np.ascontiguousarray(table[order, 1:].T)
    return _Index(list(keys), join_bytes(stems), by_key, offsets_of(np.bincount(table[:, 0])))


def _dump(index: _Index) -> bytes:
    return safetensors.numpy.save(
        {
            "keys": np.frombuffer(json.dumps(index.keys).encode(), np.uint8),
            "stems": index.stems.values,
            "stem offsets": index.stems.offsets,
            "members": index.members,
            "bounds": index.bounds,
        }
    )


def _load(data: bytes) -> _Index:
    arrays = safetensors.numpy.load(data)
    stems = Ragged(arrays["stems"], arrays["stem offsets"])
    return _Index(json.loads(arrays["keys"].tobytes()), stems, arrays["members"], arrays["bounds"])


class Tar(File):
    """One shard. The index has each member's sample, and its span or its integer."""

    format = "tar"
    indexed = True

    def __init__(self, path: str, compressed: bool) -> None:
        super().__init__(path)
        self.compressed = compressed
        index = storage.kept_index("tar 1", path, self.stamp, self._scanned, (_dump, _load))
        self.keys = {key: number for number, key in enumerate(index.keys)}
        self.stems = index.stems
        self._index = index.members
        self._bounds = index.bounds

    def _scanned(self) -> _Index:
        if storage.is_url(self.path) and not self.compressed:
            opened = open_headers(self.path)
        else:
            opened = storage.open_bytes(self.path, self.compressed)
        with opened as file:
            return _index_of(members(file, self.compressed))

    def _column(self, key: str) -> Indices:
        """Return the starts and stops of an extension's members, for all samples."""
        first, last = self._bounds[self.keys[key] :][:2]
        if last - first == len(self.stems):
            return self._index[1:, first:last]  # no copy, so a node's ranks share it
        column = np.full((2, len(self.stems)), _ABSENT)
        column[:, self._index[0, first:last]] = self._index[1:, first:last]
        return column

    def stem(self, row: int) -> str:
        """Return the name that the members of a sample share."""
        return os.fsdecode(self.stems[row].tobytes())

    def catalog(self) -> Catalog:
        is_sparse = len(self.keys) * len(self.stems) > _MOST_SPARSE * self._bounds[-1]
        if is_sparse or len(self.keys) > _MOST_KEYS:
            raise DataError(
                f"its {len(self.stems):,} samples have {len(self.keys):,} different extensions, "
                f"such as {listed(list(self.keys), 3)}. {_DOTS}"
            )
        return Catalog(list(self.keys))

    def source(self, name: Name, field: Field) -> Source:
        refuse(field, "a tar archive", "along")
        if (field.key or name) == _STEM:
            return Listed(self, self.stems, BYTES)
        key = field.key.lower() if isinstance(field.key, str) else None
        if key and key not in self.keys and (field.missing is not None or not len(self.stems)):
            starts = stops = np.full(len(self.stems), _ABSENT)
        else:
            key = pick_key(list(self.keys), key, name)
            starts, stops = self._column(key)
        absent = starts == _ABSENT
        if absent.any() and field.missing is None:
            raise DataError(
                f"sample {self.stem(int(absent.argmax()))!r} has no .{key} beside it. Give "
                "Field(..., missing=) a value; or, if a sample's files lie apart, make the "
                "archive with --sort=name." + (f" {_DOTS}" if "." in key else "")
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
        super().__init__(file, field, spans, file.compressed)
        self.file = file
        self.extension = extension

    def sample_name(self, row: int) -> str:
        return f"{self.file.stem(row)}.{self.extension} in {self.path}"


def _integer(name: bytes, text: bytes) -> int:
    try:
        return int(text)
    except ValueError:
        raise DataError(f"{os.fsdecode(name)} must hold one integer, not {text!r}.") from None
