"""NumPy's .npy files and .npz archives."""

import ast
import zipfile
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy_format

from hpcload.store.sources.flat import Flat
from hpcload.store.sources.source import pick_key


class Npy(Flat):
    """One .npy array."""

    def _header(self, file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
        if (version := npy_format.read_magic(file)) == (1, 0):
            return npy_format.read_array_header_1_0(file)
        shape, fortran, dtype = npy_format.read_array_header_2_0(file)
        if version == (3, 0):  # the same in UTF-8, for which NumPy has no public reader
            length = file.tell() - file.seek(12)
            dtype = npy_format.descr_to_dtype(ast.literal_eval(file.read(length).decode())["descr"])
        return shape, fortran, dtype


def open_npz(path: str, key: str | None, field: object) -> Npy:
    """Return one array of an archive."""
    with zipfile.ZipFile(path) as archive:
        keys = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
    return Npy(path, member=pick_key(keys, key, field) + ".npy")
