"""IDX files, as MNIST and its kin come."""

import struct
from typing import IO

import numpy as np

from hpcload.errors import DataError
from hpcload.store.formats.arrays.flat import FlatFile, Header
from hpcload.store.formats.field import Field

DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


class Idx(FlatFile):
    """The array of an IDX file."""

    format = "IDX"

    def header(self, file: IO[bytes], field: Field) -> Header:
        code, ndim = struct.unpack(">2xBB", file.read(4))
        lengths = file.read(4 * ndim)
        if len(lengths) < 4 * ndim:
            raise DataError("it is truncated within its header.")
        return Header(struct.unpack(f">{ndim}I", lengths), False, np.dtype(DTYPES[code]))
