"""Arrays that a rank does not hold whole, and the boxes that they are cut into."""

import abc
import math
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

Shape = tuple[int, ...]


class Box(NamedTuple):
    """A block of an array."""

    offset: Shape
    shape: Shape

    def slices(self, origin: Shape | None = None) -> tuple[Any, ...]:
        """Return what views it in an array that begins at `origin`, even with no axes."""
        starts = zip(self.offset, origin or (0,) * len(self.offset), self.shape, strict=True)
        return *(slice(at - base, at - base + n) for at, base, n in starts), ...

    def overlap(self, other: "Box") -> "Box | None":
        """Return the elements that are in both."""
        offset = tuple(map(max, self.offset, other.offset))
        ends = (map(sum, zip(*box, strict=True)) for box in (self, other))
        shape = tuple(end - at for at, end in zip(offset, map(min, *ends), strict=True))
        return Box(offset, shape) if all(n > 0 for n in shape) else None

    def span(self, within: "Box") -> range:
        """Return the places, in C order, from its first element to its last."""
        first = last = 0
        for at, n, base, length in zip(*self, *within, strict=True):
            first, last = first * length + at - base, last * length + at - base + n - 1
        return range(first, last + 1)

    def cut(self, within: "Box", most: int) -> Iterator["Box"]:
        """Yield its parts, whose `span` is `most` elements at most."""
        if 0 in self.shape:
            return
        if len(self.span(within)) <= most:
            yield self
            return
        axis = next(axis for axis, n in enumerate(self.shape) if n > 1)
        at, half = self.offset[axis], self.shape[axis] // 2
        for part in (at, half), (at + half, self.shape[axis] - half):
            sides = ((*x[:axis], n, *x[axis + 1 :]) for x, n in zip(self, part, strict=True))
            yield from Box(*sides).cut(within, most)


def boxes_of(shape: Shape, start: int, stop: int) -> Iterator[Box]:
    """Yield the few boxes that make up a stretch of an array's elements in C order."""
    if not shape:
        yield from [Box((), ())] * (stop - start)
        return
    row = math.prod(shape[1:])
    while start < stop:
        at, within = divmod(start, row)
        if not within and (rows := (stop - start) // row):
            yield Box((at, *[0] * len(shape[1:])), (rows, *shape[1:]))
            start += rows * row
        else:
            start = min(stop, (at + 1) * row)
            for offset, size in boxes_of(shape[1:], within, start - at * row):
                yield Box((at, *offset), (1, *size))


class Piece(NamedTuple):
    """Values, and where they begin in the whole array."""

    offset: Shape
    values: Any


class Partial:
    """What is known of an array whose values are not all here. `kind` names its library."""

    def __init__(self, kind: str, dtype: str, shape: Shape) -> None:
        self.kind, self.dtype, self.shape = kind, dtype, shape


class Sharded(Partial):
    """This rank's `pieces`. Those of all ranks together hold each element once."""

    note: Any = None  # as `ArrayKind.to_host` gives
    identity: Hashable = None  # equal for arrays that are tied
    group: int | None = None  # equal on the ranks that make up one array, if its library tells

    def __init__(self, kind: str, dtype: str, shape: Shape, pieces: list[Piece]) -> None:
        super().__init__(kind, dtype, shape)
        self.pieces = [piece for piece in pieces if 0 not in piece.values.shape]


class Lazy(Partial, abc.ABC):
    """An array that is read only as far as it is needed."""

    @abc.abstractmethod
    def read(self, offset: Shape, out: Any) -> None:
        """Fill `out` with the values from `offset` on."""

    @abc.abstractmethod
    def whole(self) -> Any:
        """Return a new array of all the values."""
