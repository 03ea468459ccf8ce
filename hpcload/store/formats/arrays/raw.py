"""Files of bare values, such as the token files of nanoGPT."""

from typing import IO

from hpcload.errors import DataError
from hpcload.store.formats.arrays.flat import FlatFile, Header
from hpcload.store.formats.field import Field


class Raw(FlatFile):
    """A file with no header. A dtype with a shape, such as `("u2", 1024)`, gives longer rows."""

    format = "raw"

    def header(self, file: IO[bytes], field: Field) -> Header:
        assert field.raw is not None
        if file.read(6) == b"\x93NUMPY":
            raise DataError("it is .npy, whose header is no data. Leave out raw=.")
        file.seek(0)
        width = field.raw.itemsize
        if not width or self.stamp.size % width:
            raise DataError(
                f"its {self.stamp.size:,} bytes are no whole number of {field.raw} values. It is "
                "truncated, or raw= is wrong."
            )
        return Header((self.stamp.size // width, *field.raw.shape), False, field.raw.base)
