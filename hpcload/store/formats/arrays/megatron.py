"""Megatron's token files: a .bin of tokens, and an .idx that says where the documents lie."""

import struct
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from hpcload.errors import DataError
from hpcload.store import storage
from hpcload.store.formats.field import Field, refuse
from hpcload.store.formats.source import Catalog, File, Source, Spans, pick_key
from hpcload.store.formats.spans import SpanRows
from hpcload.store.ragged import offsets_of
from hpcload.store.schema import Name

MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")  # the magic, version, dtype, sequences and document bounds
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 6: "<f8", 7: "<f4", 8: "<u2"}


def _array(file: IO[bytes], dtype: str, count: int) -> NDArray[Any]:
    return np.frombuffer(file.read(count * np.dtype(dtype).itemsize), dtype)


class Megatron(File):
    """A pair of files, by the path of its .bin. A row is a document, of one sequence or more."""

    format = "Megatron"
    indexed = True

    def __init__(self, path: str) -> None:
        super().__init__(path)
        index = path.removesuffix(".bin") + ".idx"
        with storage.open_bytes(index) as file:
            head = file.read(_HEADER.size)
            if len(head) < _HEADER.size or not head.startswith(MAGIC):
                raise DataError(f"{index} is not Megatron's index. For bare tokens give raw=.")
            _, version, code, count, documents = _HEADER.unpack(head)
            if version != 1 or code not in _DTYPES:
                raise DataError(f"{index} has version {version} and dtype {code}, not 1 and 1-8.")
            size = storage.size_of(index)
            end = _HEADER.size + 12 * count + 8 * documents
            if size < end:
                raise DataError(f"{index} is truncated: it promises {end:,} bytes, not {size:,}.")
            self.dtype = np.dtype(_DTYPES[code])
            lengths = _array(file, "<i4", count)
            places = offsets_of(lengths) * self.dtype.itemsize
            if (lengths < 0).any() or (_array(file, "<i8", count) != places[:-1]).any():
                raise DataError(f"{index} is damaged: its sequences do not lie end to end.")
            bounds = _array(file, "<i8", documents)
        if not documents or bounds[0] or bounds[-1] != count or (bounds[1:] < bounds[:-1]).any():
            raise DataError(f"{index} is damaged: its documents do not cover its sequences.")
        if places[-1] != self.stamp.size:
            raise DataError(
                f"{index} promises {places[-1]:,} bytes, not {self.stamp.size:,}. The file is "
                "truncated, or the index is another's."
            )
        self.places = places[bounds]

    def catalog(self) -> Catalog:
        return Catalog(["tokens"])

    def source(self, name: Name, field: Field) -> Source:
        refuse(field, "Megatron's documents", "along", "missing")
        pick_key(["tokens"], field.key, name)
        return SpanRows(self, field, Spans(self.dtype, self.places[:-1], self.places[1:]))
