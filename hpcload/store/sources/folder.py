"""Folders with a file a sample, and maybe a folder a class."""

import collections
import itertools
import os
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcload.errors import DataError
from hpcload.store.ragged import Ragged, offsets_of
from hpcload.store.schema import FieldInfo, Indices, Name, Values
from hpcload.store.sources.decoder import convert
from hpcload.store.sources.field import Field, refuse
from hpcload.store.sources.listing import Entries, Folder
from hpcload.store.sources.source import BYTES, Catalog, File, Listed, Source, Stamp, pick_key


class SampleFolder(File):
    """The files that lie directly in one folder. `key` names the field of their bytes."""

    format, indexed = "folder of files", True

    def __init__(
        self, path: str, entries: Entries, key: str, classes: tuple[str, ...], label: int
    ) -> None:
        # Each file is checked as it is read, so the folder's own stamp is not.
        self.path, self.stamp = path, Stamp(0, 0, 0)
        self.entries, self.key, self.classes, self.label = entries, key, classes, label

    def catalog(self) -> Catalog:
        return Catalog([self.key, "label"] if self.classes else [self.key])

    def source(self, name: Name, field: Field) -> Source:
        refuse(field, "a folder of files", "along", "missing")
        if pick_key(self.catalog().keys, field.key, name) == self.key:
            refuse(field, "the bytes of files", "dtype")
            return _Contents(self)
        label = convert(np.array([self.label]), np.dtype(field.dtype or np.int64))
        labels = np.broadcast_to(label, len(self.entries.sizes))
        return Listed(self, labels, FieldInfo(label.dtype, (), categories=self.classes))


class _Contents(Source):
    form, by_row, text = BYTES, True, True

    def __init__(self, folder: SampleFolder) -> None:
        super().__init__(folder)
        self.entries, self.rows = folder.entries, len(folder.entries.sizes)

    def lengths(self, rows: Indices | slice = slice(None)) -> Indices:
        return self.entries.sizes[rows]

    def sample_name(self, row: int) -> str:
        return os.path.join(self.path, os.fsdecode(self.entries.names[row].tobytes()))

    def read(self, handle: Any, start: int, stop: int, out: NDArray[Any] | None = None) -> Values:
        return self.take(np.arange(start, stop))

    def take(self, rows: Indices) -> Values:
        offsets = offsets_of(self.lengths(rows))
        data, beyond = np.empty(offsets[-1], np.uint8), bytearray(1)
        for row, start, stop in zip(rows.tolist(), offsets[:-1], offsets[1:], strict=True):
            with open(path := self.sample_name(row), "rb", buffering=0) as file:
                if os.readv(file.fileno(), [data[start:stop].data, beyond]) != stop - start:
                    raise DataError(f"{path} no longer has the {stop - start:,} bytes it had.")
        return Ragged(data, offsets)


def _commonest_kind(tree: list[Folder]) -> dict[str, Entries]:
    """Return the files that have the commonest extension, which notes and tables have not."""
    kinds = [[os.path.splitext(name.tobytes().lower())[1] for name in f.others.names] for f in tree]
    [(kind, _)] = collections.Counter(itertools.chain(*kinds)).most_common(1)
    entries = {}
    for folder, theirs in zip(tree, kinds, strict=True):
        kept = np.flatnonzero([each == kind for each in theirs])
        names: Any = BYTES.select(folder.others.names, kept)
        entries[folder.path] = Entries(names, folder.others.sizes[kept])
    return entries


def sample_folders(tree: list[Folder], images: bool) -> tuple[list[SampleFolder], int]:
    """Return the parts of a tree, in torchvision's order, and how many files are in no class."""
    root, *below = tree
    key = "image" if images else "bytes"
    entries = {folder.path: folder.images for folder in tree} if images else _commonest_kind(tree)
    filled = sorted(folder.path for folder in below if len(entries[folder.path].sizes))
    if not filled:
        return [SampleFolder(root.path, entries[root.path], key, (), 0)], 0
    classes = tuple(os.path.basename(path) for path in root.folders)
    numbers = {name: number for number, name in enumerate(classes)}
    labels = {path: numbers[os.path.relpath(path, root.path).split("/")[0]] for path in filled}
    if empty := set(range(len(classes))) - set(labels.values()):
        raise DataError(
            f"{root.folders[min(empty)]} holds no {'images' if images else 'files'}, but would be "
            "numbered as a class. Remove it, or begin its name with a dot."
        )
    parts = [
        SampleFolder(path, entries[path], key, classes, labels[path])
        for path in sorted(filled, key=labels.__getitem__)
    ]
    return parts, len(entries[root.path].sizes)
