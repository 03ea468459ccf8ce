"""Folders with a file a sample, and maybe a folder a class; and lists of such files."""

import collections
import itertools
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcload.errors import DataError
from hpcload.store import storage
from hpcload.store.formats import stamps
from hpcload.store.formats.casts import convert
from hpcload.store.formats.field import Field, refuse
from hpcload.store.formats.listing import Entries, Folder, class_folders
from hpcload.store.formats.source import (
    BYTES,
    Catalog,
    File,
    Listed,
    Source,
    Spread,
    blame,
    listed,
    pick_key,
)
from hpcload.store.ragged import Ragged, join_bytes, offsets_of
from hpcload.store.schema import FieldInfo, Indices, Name, Values, cuts
from hpcload.store.storage import Extent, Stamp, Version

_PATH = "path"  # a key that is read only when it is asked for
_LABEL = "label"
_STATS_A_TASK = 4096


class SampleFolder(File):
    """Files in one folder, at or below the `root` that was opened. `key` names their bytes.

    `label` is their number among the `classes`: one for all, or one each. If they were `chosen` by
    a glob or a list, the label is read only when it is asked for.
    """

    format = "folder of files"
    indexed = True

    def __init__(
        self,
        root: str,
        path: str,
        entries: Entries,
        key: str,
        classes: tuple[str, ...] = (),
        label: int | Indices = 0,
        chosen: bool = False,
    ) -> None:
        self.root = root
        self.path = path
        self.stamp = Stamp(0, 0, 0)  # each file is checked as it is read, and the folder is not
        self.entries = entries
        self.key = key
        self.classes = classes
        self.label = label
        self.chosen = chosen

    def paths(self) -> Iterator[str]:
        """Yield the whole paths of the files."""
        return self.entries.paths(self.path)

    def catalog(self) -> Catalog:
        if self.classes and not self.chosen:
            return Catalog([self.key, _LABEL])
        return Catalog([self.key])

    def source(self, name: Name, field: Field) -> Source:
        refuse(field, "a folder of files", "along", "missing")
        if (field.key or name) == _PATH:
            refuse(field, "the paths of files", "dtype")
            paths = [os.fsencode(storage.name_below(self.root, path)) for path in self.paths()]
            return Listed(self, join_bytes(paths), BYTES)
        keys = self.catalog().keys
        if self.classes and (field.key or name) == _LABEL:
            keys = [_LABEL]
        if pick_key(keys, field.key, name) == self.key:
            refuse(field, "the bytes of files", "dtype")
            return _Contents(self)
        return self._labels(field)

    def _labels(self, field: Field) -> Source:
        if not field.categories and not storage.can_list(self.root):
            raise DataError(
                "a web server does not list its folders, so a class that these files lack would "
                "shift the others. Give all classes in categories=[...]."
            )
        classes = self.classes
        numbers = np.atleast_1d(self.label)
        if isinstance(field.categories, tuple):
            classes = field.categories
            used, places = np.unique(numbers, return_inverse=True)
            names = [self.classes[number] for number in used.tolist()]
            for own in names:
                if own not in classes:
                    raise DataError(f"its class {own!r} is not among {listed(classes, 10)}.")
            numbers = np.array([classes.index(own) for own in names])[places]
        numbers = convert(numbers, np.dtype(field.dtype or np.int64))
        labels = np.broadcast_to(numbers, len(self.entries.sizes))
        return Listed(self, labels, FieldInfo(numbers.dtype, (), categories=classes))


class _Contents(Source):
    """The bytes of each file of a `SampleFolder`."""

    form = BYTES
    by_row = True
    text = True

    def __init__(self, folder: SampleFolder) -> None:
        super().__init__(folder)
        self.root = folder.root
        self.entries = folder.entries
        self.rows = len(folder.entries.sizes)

    def lengths(self, rows: Indices | slice = slice(None)) -> Indices:
        return self.entries.sizes[rows]

    def sample_name(self, row: int) -> str:
        return os.path.join(self.path, os.fsdecode(self.entries.names[row].tobytes()))

    def read(self, handle: Any, start: int, stop: int, out: NDArray[Any] | None = None) -> Values:
        return self.take(np.arange(start, stop))

    def extents(self, start: int, stop: int) -> list[Extent]:
        return self.row_extents(np.arange(start, stop))

    def row_extents(self, rows: Indices) -> list[Extent]:
        sizes = self.entries.sizes[rows].tolist()
        marks = self.entries.marks[rows].tolist()
        versions = map(Version, map(self.sample_name, rows.tolist()), sizes, marks)
        return [Extent(version, 0, version.size) for version in versions]

    def take(self, rows: Indices) -> Values:
        offsets = offsets_of(self.lengths(rows))
        data = np.empty(offsets[-1], np.uint8)
        if storage.is_supplied(self.path):
            storage.mount().supply.read_into(self.row_extents(rows), data.data)
            return Ragged(data, offsets)
        beyond = bytearray(1)  # a read into this shows that a file has grown
        for row, start, stop in zip(rows.tolist(), offsets[:-1], offsets[1:], strict=True):
            path = self.sample_name(row)
            with storage.open_unbuffered(path) as file:
                if os.readv(file.fileno(), [data[start:stop].data, beyond]) != stop - start:
                    raise DataError(f"{path} no longer has the {stop - start:,} bytes it had.")
                self._check_mark(row, path, file.fileno())
        return Ragged(data, offsets)

    def _check_mark(self, row: int, path: str, fd: int) -> None:
        """Raise DataError if an open file is not the one that was listed."""
        if storage.size_and_mark(fd)[1] == self.entries.marks[row]:
            return
        # A node's own copy has another mark too, but it and its folders are older than the store.
        if storage.touched(fd) > self.described:
            raise stamps.changed(path)
        folder = os.path.dirname(path)
        while len(folder) > len(self.root):
            if storage.entry_touched(folder) > self.described:
                raise stamps.changed(path, "lies in a folder that has been replaced")
            if folder == os.path.dirname(folder):
                break
            folder = os.path.dirname(folder)


def _commonest_kind(tree: list[Folder]) -> dict[str, Entries]:
    """Return each folder's files with the tree's commonest extension, and so no notes or tables."""
    kinds = []
    for folder in tree:
        names = (name.tobytes().lower() for name in folder.others.names)
        kinds.append([os.path.splitext(name)[1] for name in names])
    [(kind, _)] = collections.Counter(itertools.chain(*kinds)).most_common(1)
    entries = {}
    for folder, theirs in zip(tree, kinds, strict=True):
        kept = np.flatnonzero([each == kind for each in theirs])
        entries[folder.path] = folder.others.select(kept)
    return entries


def sample_folders(tree: list[Folder], images: bool) -> list[SampleFolder]:
    """Return the folders of a tree that hold samples, in the order of torchvision's ImageFolder."""
    root, *below = tree
    if images:
        key = "image"
        entries = {folder.path: folder.images for folder in tree}
    else:
        key = "bytes"
        entries = _commonest_kind(tree)
    filled = sorted(folder.path for folder in below if len(entries[folder.path].sizes))
    if not filled:
        return [SampleFolder(root.path, root.path, entries[root.path], key)]
    classes = tuple(os.path.basename(path) for path in root.folders)
    numbers = {name: number for number, name in enumerate(classes)}
    labels = {path: numbers[os.path.relpath(path, root.path).split("/")[0]] for path in filled}
    empty = set(range(len(classes))) - set(labels.values())
    if empty:
        raise DataError(
            f"{root.folders[min(empty)]} holds no {'images' if images else 'files'}, but would be "
            "numbered as a class. Remove it, or begin its name with a dot."
        )
    loose = list(itertools.islice(entries[root.path].paths(""), 4))
    if loose:
        raise DataError(
            f"{root.path}: it has a folder a class, but {listed(loose, 3)} in none. Move those, or "
            f"give a glob such as {os.path.join(root.path, '*/*')!r} for both {key!r} and 'label'."
        )
    return [
        SampleFolder(root.path, path, entries[path], key, classes, labels[path])
        for path in sorted(filled, key=labels.__getitem__)
    ]


def _sizes_and_marks(paths: Sequence[str]) -> Indices:
    found = np.empty((2, len(paths)), np.int64)
    for k, path in enumerate(paths):
        with blame(path):
            found[:, k] = storage.size_and_mark(path)
    return found


def sample_list(root: str, paths: Sequence[str], key: str, spread: Spread) -> SampleFolder:
    """Return files as one part, in the order given. Their patterns start from `root`."""
    root = storage.common_folder([root, *map(os.path.dirname, paths)])  # ".." may lead out
    tasks = [paths[start:stop] for start, stop in cuts(0, len(paths), _STATS_A_TASK)]
    found = spread(_sizes_and_marks, tasks)
    skipped = len(os.path.join(root, ""))
    names = join_bytes([os.fsencode(path[skipped:]) for path in paths])
    entries = Entries(names, *np.concatenate(found, 1))
    steps = [storage.name_below(root, path).partition("/") for path in paths]
    if not all(slash for _, slash, _ in steps):
        return SampleFolder(root, root, entries, key)
    # All folders count, so that two lists from one tree have one numbering.
    classes = sorted({*spread(class_folders, [root])[0], *(folder for folder, _, _ in steps)})
    numbers = {name: number for number, name in enumerate(classes)}
    labels = np.array([numbers[folder] for folder, _, _ in steps], np.int64)
    return SampleFolder(root, root, entries, key, tuple(classes), labels, chosen=True)


def rearranged(folders: Sequence[SampleFolder], order: Indices) -> SampleFolder:
    """Return the files of some folders as one part, in another order."""
    first = folders[0]
    root = storage.common_folder(folder.root for folder in folders)
    skipped = len(os.path.join(root, ""))
    names = join_bytes([os.fsencode(path[skipped:]) for each in folders for path in each.paths()])
    sizes = np.concatenate([folder.entries.sizes for folder in folders])
    marks = np.concatenate([folder.entries.marks for folder in folders])
    entries = Entries(names, sizes, marks).select(order)
    if not all(folder.classes for folder in folders):
        return SampleFolder(root, root, entries, first.key)
    classes = sorted({name for each in {folder.classes for folder in folders} for name in each})
    numbers = {name: number for number, name in enumerate(classes)}
    labels = [
        numbers[folder.classes[label]]
        for folder in folders
        for label in np.broadcast_to(folder.label, len(folder.entries.sizes)).tolist()
    ]
    label = np.array(labels, np.int64)[order]
    return SampleFolder(root, root, entries, first.key, tuple(classes), label, first.chosen)
