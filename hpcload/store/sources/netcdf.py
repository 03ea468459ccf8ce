"""What NetCDF's attributes say of an HDF5 dataset: its packing, and which values are nulls."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcload.errors import DataError
from hpcload.store.schema import PIECE_BYTES, cuts

_DIMENSION = b"This is a netCDF dimension but not a netCDF variable"
# What was never written. Bytes are left out, as NetCDF advises: all their values are in use.
_UNWRITTEN = {
    "i2": -32767,
    "u2": 2**16 - 1,
    "i4": -2147483647,
    "u4": 2**32 - 1,
    "i8": -9223372036854775806,
    "u8": 2**64 - 2,
    "f4": 9.969209968386869e36,
    "f8": 9.969209968386869e36,
}


def is_dimension(data: Any) -> bool:
    """Tell whether a dataset only stands for an axis."""
    name = data.attrs.get("NAME")
    return isinstance(name, bytes) and name.startswith(_DIMENSION)


def _numbers(attrs: Any, name: str) -> NDArray[Any]:
    values = np.ravel(attrs.get(name, ()))
    return values if values.dtype.kind in "iuf" else np.empty(0)


class Conventions:
    """`dtype` is that of the values, which the file holds as `stored`."""

    def __init__(self, data: Any, stored: np.dtype[Any]) -> None:
        attrs = data.attrs
        unsigned = stored.kind == "i" and attrs.get("_Unsigned") in ("true", b"true")
        self._packed = np.dtype(f"u{stored.itemsize}") if unsigned else stored
        self.packing = {}
        for name in {"scale_factor", "add_offset"} & set(attrs):
            if (value := _numbers(attrs, name)).size != 1:
                raise DataError(f"its {name} must be one number, not {attrs[name]!r}.")
            self.packing[name] = value.reshape(())
        self.dtype = self._packed
        if self.packing:
            self.dtype = np.result_type(np.float32, self._packed, *self.packing.values())
        self._fills: list[Any] = []
        self._lows: list[Any] = []
        self._highs: list[Any] = []
        if stored.kind not in "iuf":
            return
        self._fills = [*_numbers(attrs, "_FillValue"), *_numbers(attrs, "missing_value")]
        unwritten = None if unsigned else _UNWRITTEN.get(stored.str[1:])
        if unwritten is not None and data.dtype.kind in "iuf" and data.fillvalue == unwritten:
            self._fills.append(data.fillvalue)
        both = self._bounds(attrs, "valid_range", stored)
        self._lows = both[:1] or self._bounds(attrs, "valid_min", stored)
        self._highs = both[1:] or self._bounds(attrs, "valid_max", stored)

    def _bounds(self, attrs: Any, name: str, stored: np.dtype[Any]) -> list[Any]:
        values = _numbers(attrs, name)
        if stored.kind == "f" and not self.packing:  # round a limit as the values were
            with np.errstate(over="ignore"):
                values = values.astype(stored)
        if values.dtype == stored:
            return list(values.view(self._packed))
        # Some writers give a packed variable's range in unpacked units, which NetCDF ignores.
        return [] if self.packing and values.dtype.kind == "f" else list(values)

    def null(self, values: NDArray[Any]) -> str | None:
        """Say why some of the stored `values` are nulls, if any are."""
        flat = values.reshape(-1)
        for start, stop in cuts(0, len(flat), PIECE_BYTES):
            part = flat[start:stop]
            for fill in self._fills:
                if (part == fill).any():
                    return f"its fill value {fill}"
            for bounds, outside in (self._lows, np.less), (self._highs, np.greater):
                if bounds and outside(part.view(self._packed), bounds[0]).any():
                    return f"values beyond its valid limit {bounds[0]}"
        return None

    def unpack(self, values: NDArray[Any], out: NDArray[Any]) -> NDArray[Any]:
        """Write what the stored `values` stand for."""
        out[...] = values.view(self._packed)
        if self.packing:
            out *= self.packing.get("scale_factor", 1)
            out += self.packing.get("add_offset", 0)
        return out
