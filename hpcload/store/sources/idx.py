"""IDX files, as MNIST and its kin come."""

import struct
from typing import IO, Any

import numpy as np

from hpcload.store.sources.flat import Flat

DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


class Idx(Flat):
    """The array of an IDX file."""

    def _header(self, file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
        code, ndim = struct.unpack(">2xBB", file.read(4))
        return struct.unpack(f">{ndim}I", file.read(4 * ndim)), False, np.dtype(DTYPES[code])
