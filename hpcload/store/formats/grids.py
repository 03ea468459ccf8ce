"""What a file says of an array's axes: their names, and the coordinates that label them.

Readers of formats such as netCDF make these. `discovery.coordinates` compares them when a store is
opened, to refuse arrays that do not line up.
"""

import abc
import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from numpy.typing import NDArray

from hpcload.extras import require


class Labels(NamedTuple):
    """The decoded values of a coordinate. With a `calendar`, they are seconds since 1970.

    `error` is how far the file's precision may have moved a value.
    """

    values: NDArray[Any]
    units: str = ""
    calendar: str = ""
    error: float = 0

    def spell(self, index: int) -> str:
        """Return one value as text, for a message."""
        value = self.values[index].item()
        if not self.calendar or not abs(value) < 1e12:  # `not <` catches NaN too
            return repr(value)
        dates = require("cftime", "hdf5").num2date
        return str(dates(value, "seconds since 1970-01-01", self.calendar))


@dataclasses.dataclass(frozen=True)
class Coordinate(abc.ABC):
    """An array that labels an axis. Only a comparison reads it, since it may be long.

    `discovery.coordinates` calls `read` through a `source.Spread`, so on any rank and thread.
    """

    path: str
    key: str

    @abc.abstractmethod
    def read(self) -> Labels:
        """Open the file and return the values."""


class Axis(NamedTuple):
    """One dimension. Of its `coordinates`, the one with its own name is the main one."""

    name: str | None
    length: int
    is_time: bool
    coordinates: Mapping[str, Coordinate]

    @property
    def main(self) -> Coordinate | None:
        """The coordinate that is named as the dimension."""
        return self.coordinates.get(self.name or "")


class Grid(NamedTuple):
    """An array's axes, in the order in which they are read: the sample axis comes first.

    `moments` are its scalar time coordinates, which hold for the whole array. `codes` has each
    category's number, from an HDF5 enum or from CF's `flag_meanings` and `flag_values`.
    """

    path: str
    key: str
    axes: tuple[Axis, ...]
    moments: Mapping[str, Coordinate]
    codes: Mapping[str, int]

    @property
    def names(self) -> tuple[str | None, ...]:
        """The names of the dimensions."""
        return tuple(axis.name for axis in self.axes)

    def __str__(self) -> str:
        dims = ", ".join(repr(name) if name else "unnamed" for name in self.names)
        return f"{self.key!r} of {self.path}, over ({dims})"


def is_transposed(one: Grid, other: Grid) -> bool:
    """Tell whether two arrays have the dimensions that they share in different orders."""
    shared = (set(one.names) & set(other.names)) - {None}
    ours = [name for name in dict.fromkeys(one.names) if name in shared]
    return ours != [name for name in dict.fromkeys(other.names) if name in shared]
