"""NumPy's .npy files and .npz archives."""

import ast
import functools
import io
import zipfile
from collections.abc import Hashable
from typing import IO

from numpy.lib import format as npy_format

from hpcload.errors import DataError
from hpcload.store import storage
from hpcload.store.formats.arrays.description import Variable
from hpcload.store.formats.arrays.flat import Flat, FlatFile, Header
from hpcload.store.formats.arrays.variables import largest_family
from hpcload.store.formats.field import Field
from hpcload.store.formats.source import Catalog, Source, pick_key
from hpcload.store.schema import Name


@functools.lru_cache(1024)
def _parsed(header: bytes) -> Header:
    """Parsing costs more than reading, and the parts of a field have few different headers."""
    return Header(*npy_format.read_array_header_1_0(io.BytesIO(header)))


def _header(file: IO[bytes]) -> Header:
    version = npy_format.read_magic(file)
    if version == (1, 0):
        size = file.read(2)
        return _parsed(size + file.read(int.from_bytes(size, "little")))
    shape, fortran, dtype = npy_format.read_array_header_2_0(file)
    if version == (3, 0):  # the same in UTF-8, for which NumPy has no public reader
        length = file.tell() - file.seek(12)
        dtype = npy_format.descr_to_dtype(ast.literal_eval(file.read(length).decode())["descr"])
    return Header(shape, fortran, dtype)


class Npy(FlatFile):
    """One .npy array."""

    format = ".npy"

    def header(self, file: IO[bytes], field: Field) -> Header:
        return _header(file)


class Npz(Npy):
    """The arrays of an archive."""

    format = ".npz"
    keyed = True

    def __init__(self, path: str) -> None:
        super().__init__(path)
        with storage.open_bytes(path) as file:
            if not zipfile.is_zipfile(file):
                raise DataError("it is truncated: a zip archive ends with a list of its members.")
        with storage.open_zip(path) as archive:
            self.keys = [name[:-4] for name in archive.namelist() if name.endswith(".npy")]
        if not self.keys:
            raise DataError(
                "it is a zip archive with no .npy arrays, such as a spreadsheet or a file of "
                "torch.save. Unpack or export it, or use Store.from_arrays."
            )

    def kind(self) -> Hashable:
        return type(self), tuple(self.keys)

    def catalog(self) -> Catalog:
        found = {}
        with storage.open_zip(self.path) as archive:
            for key in self.keys:
                with archive.open(key + ".npy") as file:
                    shape, _, dtype = _header(file)
                found[key] = Variable(shape, dtype, None, (None,) * len(shape), {})
        return largest_family(found)

    def source(self, name: Name, field: Field) -> Source:
        return Flat(self, field, pick_key(self.keys, field.key, name) + ".npy")
