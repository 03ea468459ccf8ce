"""What every reader provides."""

import abc
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from numpy.typing import NDArray

from hpcload.errors import DataError
from hpcload.store.schema import FieldInfo, Values

# Gives the array into which to read the next so many rows: part of the store itself, if possible.
Into = Callable[[int], NDArray[Any]]


class Source(abc.ABC):
    """An array in a file. It holds no open file, so one rank can describe it to all."""

    path: str
    rows: int
    form: FieldInfo
    sure = True  # of the form, which lists that are all empty do not tell

    @abc.abstractmethod
    def pieces(self, start: int, stop: int, into: Into) -> Iterator[Values]:
        """Yield rows `start` to `stop` in order, a few megabytes at a time if the file allows."""


def pick_key(keys: Sequence[str], key: str | None, field: object) -> str:
    """Return the array meant: `key`, or else the one named as the field, or the only one."""
    if key is None and (field in keys or len(keys) == 1):
        return str(field) if field in keys else keys[0]
    if key is not None and key in keys:
        return key
    problem = "give (path, key) to choose an array" if key is None else f"there is no key {key!r}"
    listed = ", ".join(map(repr, keys[:50])) + (" and more" if len(keys) > 50 else "")
    raise DataError(f"{problem}. The keys are {listed or 'none'}.")


def row_count(shape: tuple[int, ...] | None) -> int:
    """Return the length of the first axis."""
    if not shape:
        raise DataError("it is a single value, and a field needs one row a sample.")
    return int(shape[0])
