"""Find and decode the coordinates of an array in HDF5, NetCDF or Zarr."""

import dataclasses
import math
import posixpath
import re
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from hpcload.errors import DataError
from hpcload.store.formats.arrays import conventions
from hpcload.store.formats.arrays.conventions import TimeScale
from hpcload.store.formats.arrays.description import Arrays, Variable
from hpcload.store.formats.grids import Axis, Coordinate, Labels

MOST_VALUES = 1 << 26  # of a coordinate that is compared
_MADE_UP = re.compile(r"(phony_)?dim_\d+")  # what libraries call a dimension that has no name
_TIME = re.compile(r"t|(valid_)?time(s|\d+|_counter|_?steps?)?", re.I)
_SECOND = 10**9


@dataclasses.dataclass(frozen=True)
class _Stored(Coordinate):
    file: Arrays = dataclasses.field(compare=False)

    def read(self) -> Labels:
        with self.file.open() as root:
            variable = self.file.describe(root, self.key)
            assert variable is not None
            return _labels(self.file, root, self.key, variable)


def _texts(values: NDArray[Any]) -> NDArray[Any]:
    if values.dtype == "S1" and values.ndim == 2:  # classic NetCDF has only characters
        values = np.array([row.tobytes().rstrip(b"\0") for row in values])
    items = values.reshape(-1).tolist()
    return np.array([conventions.as_str(item) for item in items])


def _labels(file: Arrays, root: Any, key: str, variable: Variable) -> Labels:
    if math.prod(variable.shape) > MOST_VALUES:
        raise DataError(
            f"its coordinate {key!r} has the shape {variable.shape}, and at most {MOST_VALUES:,} "
            "values can be compared."
        )
    index = (slice(None),) * min(len(variable.shape), 1)
    stored = np.asarray(file.slab(file.array(root, key), index, None))
    if stored.dtype.kind == "M":
        seconds = (stored.reshape(-1) - np.datetime64(0, "s")) / np.timedelta64(1, "s")
        return Labels(seconds, "", "standard", 1e-6)
    if stored.dtype.kind == "m":
        return Labels(stored.reshape(-1) / np.timedelta64(1, "s"), "'seconds'")
    if variable.text or stored.dtype.kind not in "iuf":
        return Labels(_texts(stored))
    values = stored.reshape(-1).astype(stored.dtype.newbyteorder("="))
    decoder = conventions.decoder(variable.attrs, values.dtype, None)
    # A coordinate has no nulls, so a value that equals its fill value is real.
    values = dataclasses.replace(decoder, fills=(), low=None, high=None)(values)
    error = 0.0
    finite = values[np.isfinite(values)]
    if values.dtype.kind == "f" and (finite != np.rint(finite)).any():
        error = 2 * float(np.spacing(np.abs(finite).max()))
    scale = TimeScale.of(variable.attrs)
    if scale is None:
        return Labels(values, conventions.meaning(variable.attrs, {}).get("units", ""), "", error)
    try:
        unit, origin = scale.nanoseconds()
    except (DataError, ValueError):  # such as months, which compare only on the same scale
        return Labels(values, repr(f"{scale.unit} since {scale.origin}"), "", error)
    seconds = values.astype(np.float64) * (unit / _SECOND) + origin / _SECOND
    # Days since the year 1 are rounded to some microseconds.
    error = error * unit / _SECOND + 1e-6 + abs(origin / _SECOND) * 1e-15
    return Labels(seconds, "", scale.family, error)


def _summary(labels: Labels) -> str:
    """Return a text that is the same for one grid in any precision."""
    values = labels.values
    if values.dtype.kind == "f" and (values != np.rint(values)).any():
        with np.errstate(over="ignore"):
            values = values.round(3) if labels.calendar else values.astype("f4")
        values = values + 0  # -0 becomes 0
    elif values.dtype.kind in "iuf":
        with np.errstate(invalid="ignore"):
            values = values.astype(np.int64)
    digest = xxhash.xxh32_hexdigest(values.tobytes() + labels.calendar.encode())
    return f"{labels.spell(0)} to {labels.spell(-1)} (checksum {digest})"


def is_time(name: str | None, variable: Variable | None) -> bool:
    """Tell whether a dimension is time, by its coordinate if it has one, or else by its name."""
    if variable is not None and (variable.dtype.kind == "M" or TimeScale.of(variable.attrs)):
        return True
    return _TIME.fullmatch(str(name)) is not None


def by_place(ndim: int) -> list[str]:
    """Return the keys of `Source.meaning` that name a row's coordinates by their axis number."""
    return [f"coordinate of a row's axis {number}" for number in range(ndim - 1)]


class Coordinates:
    """The coordinates of one array. Use it only while its file is open."""

    def __init__(self, file: Arrays, root: Any, key: str, variable: Variable) -> None:
        self._file = file
        self._root = root
        self._key = key
        self._variable = variable
        self._found: dict[str, tuple[str, Variable]] = {}
        listed = conventions.text(variable.attrs, "coordinates").split()
        for name in dict.fromkeys([*filter(None, variable.dims), *listed]):
            self._find(name)

    def _find(self, name: str) -> Variable | None:
        """Look in the array's group and then in those above it, as NetCDF does."""
        keys = []
        if name in self._variable.scales:
            keys.append(self._variable.scales[name])
        group = self._key.strip("/")
        while group:
            group = posixpath.dirname(group)
            keys.append(posixpath.join(group, name))
        for key in dict.fromkeys(keys):
            each = self._file.describe(self._root, key)
            if each is not None and not each.dtype.hasobject and each.text == each.ragged:
                self._found[name] = key, each
                return each
        return None

    def _coordinate(self, name: str) -> Coordinate:
        return _Stored(self._file.name, self._found[name][0], self._file)

    def axis(self, number: int) -> Axis:
        """Describe one of the array's axes."""
        dim = self._variable.dims[number]
        length = self._variable.shape[number]
        coordinates = {}
        main = None
        for name, (_, each) in self._found.items():
            shape = each.shape[:1] if each.dtype == "S1" else each.shape
            runs_along = name == dim or (dim is not None and each.dims[:1] == (dim,))
            if runs_along and shape == (length,):
                coordinates[name] = self._coordinate(name)
                if name == dim:
                    main = each
        if dim and not coordinates and _MADE_UP.fullmatch(dim):
            dim = None
        return Axis(dim, length, is_time(dim, main), coordinates)

    def single(self, name: str) -> Axis | None:
        """Return an axis of one step, if `name` has one value for the whole array."""
        each = self._found[name][1] if name in self._found else self._find(name)
        if each is None or math.prod(each.shape) != 1 or name in self._variable.dims:
            return None
        return Axis(name, 1, is_time(name, each), {name: self._coordinate(name)})

    def moments(self, rows: Axis) -> dict[str, Coordinate]:
        """Return the scalar times of the whole array, other than those that label its only row."""
        found = {}
        for name in dict.fromkeys(["time", *self._found]):
            axis = self.single(name)
            if axis is not None and axis.is_time and name not in rows.coordinates:
                found[name] = axis.coordinates[name]
        return found

    def meaning(self, axes: tuple[Axis, ...]) -> dict[str, str]:
        """Return what parts must agree on: the coordinates that do not run over the rows."""
        places = {axis.name: number for number, axis in enumerate(axes)}
        found = {}
        for name, (key, each) in self._found.items():
            if not each.shape or not all(each.shape) or axes[0].name in (name, *each.dims):
                continue
            if is_time(name, each) and (name in places or each.shape == (1,)):
                continue  # parts may well cover other times
            labels = _labels(self._file, self._root, key, each)
            found[f"coordinate {name!r}"] = _summary(labels)
            if labels.units:
                found[f"units of {name!r}"] = labels.units
            if name in places:  # another part may call it by another name
                found[by_place(len(axes))[places[name] - 1]] = _summary(labels)
        return found
