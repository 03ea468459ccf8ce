"""NumPy's .npy files and .npz archives."""

import zipfile
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy_format

from hpcload.data.readers.flat import Flat
from hpcload.data.readers.source import pick_key


class Npy(Flat):
    """One .npy array."""

    def _header(self, file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
        if npy_format.read_magic(file) == (1, 0):
            return npy_format.read_array_header_1_0(file)
        return npy_format.read_array_header_2_0(file)


def open_npz(path: str, key: str | None, field: object) -> Npy:
    """Return one array of an archive."""
    with zipfile.ZipFile(path) as archive:
        keys = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
    return Npy(path, member=pick_key(keys, key, field) + ".npy")
