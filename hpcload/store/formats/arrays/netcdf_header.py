"""Where the variables of a classic NetCDF file lie, which its library does not tell."""

import math
from typing import IO, NamedTuple

from hpcload.errors import DataError

_SIZES = (0, 1, 1, 2, 4, 4, 8, 1, 2, 4, 8, 8)  # of an item, by the number of its type


class Header(NamedTuple):
    """Its own `size`, and each variable's first byte and the bytes between its records."""

    size: int
    variables: list[tuple[int, int]]


class _Reader:
    def __init__(self, file: IO[bytes]) -> None:
        self.file = file
        version = file.read(4)[3]
        self.count_bytes = 8 if version == 5 else 4
        self.offset_bytes = 4 if version == 1 else 8

    def number(self, size: int) -> int:
        data = self.file.read(size)
        if len(data) < size:
            raise DataError("it is truncated within its header.")
        return int.from_bytes(data, "big")

    def count(self) -> int:
        return self.number(self.count_bytes)

    def item_size(self) -> int:
        kind = self.number(4)
        if not 0 < kind < len(_SIZES):
            raise DataError("its header is damaged.")
        return _SIZES[kind]

    def skip(self, size: int) -> None:
        self.file.seek(size + -size % 4, 1)

    def entries(self) -> range:
        self.number(4)  # which list it is
        return range(self.count())

    def skip_attributes(self) -> None:
        for _ in self.entries():
            self.skip(self.count())
            self.skip(self.item_size() * self.count())


def read_header(file: IO[bytes]) -> Header:
    """Parse the header of CDF-1, CDF-2 or CDF-5."""
    reader = _Reader(file)
    reader.count()  # of the records
    lengths = []  # 0 for the dimension of the records
    for _ in reader.entries():
        reader.skip(reader.count())
        lengths.append(reader.count())
    reader.skip_attributes()
    found = []  # each one's first byte, and its bytes in a record
    for _ in reader.entries():
        reader.skip(reader.count())
        shape = [lengths[reader.count()] for _ in range(reader.count())]
        reader.skip_attributes()
        size = reader.item_size() * math.prod(shape[1:])
        reader.count()  # a size that may have overflowed
        begin = reader.number(reader.offset_bytes)
        has_records = shape[:1] == [0]
        found.append((begin, size if has_records else 0))
    sizes = [size for _, size in found if size]
    record = sum(size + -size % 4 for size in sizes)
    if len(sizes) == 1:  # the records of a single variable are not padded
        record = sizes[0]
    return Header(file.tell(), [(begin, record if size else 0) for begin, size in found])
