"""Find the files that a path, a glob or a folder means. The ranks share the walk through a tree."""

import functools
import glob
import itertools
import os
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy

from hpcload.errors import DataError
from hpcload.store import storage
from hpcload.store.formats.source import BYTES, Spread, blame
from hpcload.store.ragged import Ragged, join_bytes
from hpcload.store.schema import Indices

ZARR_MARKS = ("zarr.json", ".zarray", ".zgroup")
# The same as torchvision's, so that a folder has the same samples in both.
_IMAGES = (".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp")
# Files that are one sample each, in a format that only the user's transform reads.
_OTHER_IMAGES = (".gif", ".jfif", ".jp2", ".jxl", ".heic", ".avif", ".exr", ".dcm")
_SOUNDS = (".wav", ".flac", ".mp3", ".ogg", ".opus", ".m4a", ".aiff", ".sph")
_VIDEOS = (".mp4", ".avi", ".mkv", ".mov", ".webm")
_SAMPLES = (*_OTHER_IMAGES, *_SOUNDS, *_VIDEOS, ".nii", ".nii.gz", ".ply", ".txt", ".xml")
_NUMBER = re.compile(r"\d+")


def _sortable(number: re.Match[str]) -> str:
    """Put a number's length before its digits, so that text order is numeric order."""
    digits = str(int(number[0]))
    return f"\0{chr(len(digits))}{digits}"


def natural(path: str) -> str:
    """Return a key that sorts part-2 before part-10."""
    return f"{_NUMBER.sub(_sortable, path)}\0\0{path}"


def is_other_image(path: str) -> bool:
    """Tell whether a file is named as an image of a kind that is not taken for one."""
    return path.lower().endswith(_OTHER_IMAGES)


def is_sample(path: str) -> bool:
    """Tell whether a file is named as one sound, video, text or the like."""
    return path.lower().endswith(_SAMPLES)


def is_image(path: str) -> bool:
    """Tell whether a file is named as an image."""
    return path.lower().endswith(_IMAGES)


def is_zarr(path: str) -> bool:
    """Tell whether a folder is a Zarr group or array."""
    return any(storage.is_file(os.path.join(path, name)) for name in ZARR_MARKS)


class Expansion(NamedTuple):
    """The `paths` that a pattern matches. Those that are folders, and not Zarr, are `folders`."""

    root: str  # the deepest folder of the pattern that has no wildcard
    paths: list[str]
    folders: list[str]
    globbed: bool


def expand(pattern: str) -> Expansion:
    """Return what a path, a glob or a folder matches."""
    root = pattern if storage.is_folder(pattern) else os.path.dirname(pattern)
    globbed = False
    if storage.exists(pattern):
        paths = [pattern]
    elif storage.is_file(pattern + ".bin") and storage.is_file(pattern + ".idx"):
        paths = [pattern + ".bin"]  # Megatron names a pair by its prefix
    else:
        globbed = True
        storage.check_reachable(pattern)
        # A folder that exists is taken literally, even if its name has [ or *.
        above = storage.folders_above(pattern)
        root = next((path for path in above if _is_literal_folder(path)), "")
        found = storage.matches(glob.escape(root) + pattern[len(root) :])
        paths = sorted(found or storage.matches(pattern), key=natural)
    paths = [storage.absolute(path) for path in paths]
    folders = [path for path in paths if storage.is_folder(path) and not is_zarr(path)]
    return Expansion(storage.absolute(root), paths, folders, globbed)


def _is_literal_folder(path: str) -> bool:
    if storage.is_url(path) and not glob.has_magic(path):
        return True  # to ask would list it, and the glob may not need that
    return storage.is_folder(path)


class Entries(NamedTuple):
    """Files of one folder in order of name, held compactly since there may be millions."""

    names: Ragged
    sizes: Indices
    marks: Indices  # see `storage.size_and_mark`

    def select(self, rows: Indices) -> "Entries":
        """Return some of them, in that order."""
        names: Any = BYTES.select(self.names, rows)
        return Entries(names, self.sizes[rows], self.marks[rows])

    def paths(self, folder: str) -> Iterator[str]:
        """Yield the whole paths."""
        prefix = os.path.join(folder, "")
        data = self.names.values.tobytes()
        for start, stop in itertools.pairwise(self.names.offsets.tolist()):
            yield prefix + os.fsdecode(data[start:stop])


class Folder(NamedTuple):
    """What lies directly in a folder. Names that begin with a dot are left out."""

    path: str
    folders: list[str]
    images: Entries
    others: Entries
    zarr: bool


_Entry = tuple[bytes, int, int]


def _entries(found: list[_Entry]) -> Entries:
    names = join_bytes([name for name, _, _ in found])
    sizes = np.array([size for _, size, _ in found], np.int64)
    return Entries(names, sizes, np.array([mark for _, _, mark in found], np.int64))


def _dump(folder: Folder) -> bytes:
    names = [os.fsencode(os.path.basename(path)) for path in folder.folders]
    arrays = {"folders": np.frombuffer(b"/".join(names), np.uint8), "zarr": np.array([folder.zarr])}
    for kind, entries in ("images", folder.images), ("others", folder.others):
        arrays[f"{kind} names"] = entries.names.values
        arrays[f"{kind} offsets"] = entries.names.offsets
        arrays[f"{kind} sizes"] = entries.sizes
        arrays[f"{kind} marks"] = entries.marks
    return safetensors.numpy.save(arrays)


def _load(path: str, data: bytes) -> Folder:
    arrays = safetensors.numpy.load(data)

    def entries(kind: str) -> Entries:
        names = Ragged(arrays[f"{kind} names"], arrays[f"{kind} offsets"])
        return Entries(names, arrays[f"{kind} sizes"], arrays[f"{kind} marks"])

    names = filter(None, os.fsdecode(arrays["folders"].tobytes()).split("/"))
    folders = [os.path.join(path, name) for name in names]
    return Folder(path, folders, entries("images"), entries("others"), bool(arrays["zarr"][0]))


def _indexed(path: str) -> Folder:
    """Return `_scan` of a folder, from cache_dir if it is there."""
    with blame(path):
        codec = _dump, functools.partial(_load, path)
        return storage.kept_index("folder 1", path, None, lambda: _scan(path), codec)


def _scan(path: str) -> Folder:
    folders: list[str] = []
    images: list[_Entry] = []
    others: list[_Entry] = []
    storage.list_ahead(path)
    if is_zarr(path):  # its chunks are not listed
        return Folder(path, folders, _entries(images), _entries(others), zarr=True)
    real = storage.resolved(path)
    for entry in sorted(storage.entries(path), key=lambda entry: entry.name):
        if entry.name.startswith("."):
            continue
        if not entry.is_dir():
            kind = images if is_image(entry.name) else others
            kind.append((os.fsencode(entry.name), *storage.size_and_mark(entry.path)))
        elif entry.is_symlink() and f"{real}/".startswith(f"{storage.resolved(entry.path)}/"):
            raise DataError(f"{entry.name} is a link to a folder that holds it.")
        else:
            folders.append(entry.path)
    return Folder(path, folders, _entries(images), _entries(others), zarr=False)


def class_folders(folder: str) -> tuple[str, ...]:
    """Return the names of a folder's subfolders, which are its classes, without listing those."""
    if not storage.can_list(folder) or not storage.is_folder(folder):
        return ()
    with blame(folder):
        names = [entry.name for entry in storage.entries(folder) if entry.is_dir()]
    return tuple(sorted(name for name in names if not name.startswith(".")))


def walk(root: str, spread: Spread) -> list[Folder]:
    """Return a folder and all below it. Collective."""
    found = []
    level = [root]
    while level:
        scanned = spread(_indexed, level)
        found += scanned
        level = [path for folder in scanned for path in folder.folders]
    return found
