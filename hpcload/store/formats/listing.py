"""Find the files that a path, a glob or a folder means. The ranks share the walk through a tree."""

import glob
import os
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from hpcload.errors import DataError
from hpcload.store import storage
from hpcload.store.formats.source import BYTES, Spread, blame
from hpcload.store.ragged import Ragged, join_bytes
from hpcload.store.schema import Indices

ZARR_MARKS = ("zarr.json", ".zarray", ".zgroup")
# The same as torchvision's, so that a folder has the same samples in both.
_IMAGES = (".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp")


def natural(path: str) -> tuple[list[Any], str]:
    """Return a key that sorts part-2 before part-10."""
    return [int(t) if i % 2 else t for i, t in enumerate(re.split(r"(\d+)", path))], path


def is_image(path: str) -> bool:
    """Tell whether a file is named as an image."""
    return path.lower().endswith(_IMAGES)


def is_zarr(path: str) -> bool:
    """Tell whether a folder is a Zarr group or array."""
    return any(storage.is_file(os.path.join(path, name)) for name in ZARR_MARKS)


def expand(pattern: str) -> tuple[str, list[tuple[str, bool]]]:
    """Return the folder from which a pattern starts, and its matches: is each a plain folder?"""
    root = pattern if storage.is_folder(pattern) else os.path.dirname(pattern)
    if storage.exists(pattern):
        paths = [pattern]
    elif storage.exists(pattern + ".bin") and storage.exists(pattern + ".idx"):
        paths = [pattern + ".bin"]  # Megatron names a pair by its prefix
    else:
        while root and not storage.is_folder(root):  # one that exists is meant as it is spelled
            root = os.path.dirname(root)
        found = storage.matches(glob.escape(root) + pattern[len(root) :])
        paths = sorted(found or storage.matches(pattern), key=natural)
    folders = [storage.is_folder(path) and not is_zarr(path) for path in paths]
    return os.path.abspath(root), list(zip(map(os.path.abspath, paths), folders, strict=True))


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
        return (os.path.join(folder, os.fsdecode(name.tobytes())) for name in self.names)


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


def _scan(path: str) -> Folder:
    folders, images, others = [], list[_Entry](), list[_Entry]()
    with blame(path):
        zarr, real = is_zarr(path), storage.resolved(path)
        for entry in [] if zarr else sorted(storage.entries(path), key=lambda entry: entry.name):
            if entry.name.startswith("."):
                continue
            if not entry.is_dir():
                kind = images if is_image(entry.name) else others
                kind.append((os.fsencode(entry.name), *storage.size_and_mark(entry.path)))
            elif entry.is_symlink() and f"{real}/".startswith(f"{storage.resolved(entry.path)}/"):
                raise DataError(f"{entry.name} is a link to a folder that holds it.")
            else:
                folders.append(entry.path)
    return Folder(path, folders, _entries(images), _entries(others), zarr)


def walk(root: str, spread: Spread) -> list[Folder]:
    """Return a folder and all below it. Collective."""
    found, level = [], [root]
    while level:
        scanned = spread(_scan, level)
        found += scanned
        level = [path for folder in scanned for path in folder.folders]
    return found
