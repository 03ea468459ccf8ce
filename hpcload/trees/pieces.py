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
        """Return the index that views this box in an array which begins at `origin`."""
        if not origin:
            origin = (0,) * len(self.offset)
        index = []
        for at, base, length in zip(self.offset, origin, self.shape, strict=True):
            index.append(slice(at - base, at - base + length))
        return *index, ...  # with the ellipsis, an array of no axes gives a view too

    def overlap(self, other: "Box") -> "Box | None":
        """Return the intersection, or None if it is empty."""
        offset = []
        shape = []
        for at, length, other_at, other_length in zip(*self, *other, strict=True):
            start = max(at, other_at)
            stop = min(at + length, other_at + other_length)
            if stop <= start:
                return None
            offset.append(start)
            shape.append(stop - start)
        return Box(tuple(offset), tuple(shape))

    def span(self, within: "Box") -> range:
        """Return the C-order positions in `within` from this box's first element to its last."""
        first = last = 0
        for at, n, base, length in zip(*self, *within, strict=True):
            first = first * length + at - base
            last = last * length + at - base + n - 1
        return range(first, last + 1)

    def cut(self, within: "Box", most: int) -> Iterator["Box"]:
        """Halve the box until each part's `span` has at most `most` elements, and yield those."""
        if 0 in self.shape:
            return
        if len(self.span(within)) <= most:
            yield self
            return
        axis = next(axis for axis, n in enumerate(self.shape) if n > 1)
        at = self.offset[axis]
        half = self.shape[axis] // 2
        for start, length in (at, half), (at + half, self.shape[axis] - half):
            offset = (*self.offset[:axis], start, *self.offset[axis + 1 :])
            shape = (*self.shape[:axis], length, *self.shape[axis + 1 :])
            yield from Box(offset, shape).cut(within, most)


def boxes_of(shape: Shape, start: int, stop: int) -> Iterator[Box]:
    """Yield the few boxes that make up a stretch of an array's elements in C order."""
    if not shape:
        yield from [Box((), ())] * (stop - start)
        return
    row = math.prod(shape[1:])
    while start < stop:
        at, within = divmod(start, row)
        rows = (stop - start) // row
        if within == 0 and rows:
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
        self.kind = kind
        self.dtype = dtype
        self.shape = shape


class Sharded(Partial):
    """This rank's `pieces`. Those of all ranks together hold each element once."""

    note: Any = None  # as `ArrayKind.to_host` gives
    identity: Hashable = None  # equal for tied weights
    group: int | None = None  # equal on the ranks that share one array, if its library says

    def __init__(self, kind: str, dtype: str, shape: Shape, pieces: list[Piece]) -> None:
        super().__init__(kind, dtype, shape)
        self.pieces = [piece for piece in pieces if 0 not in piece.values.shape]


class Lazy(Partial, abc.ABC):
    """A stored array that is read on demand. The thread that restores a state calls it."""

    @abc.abstractmethod
    def read(self, offset: Shape, out: Any) -> None:
        """Fill `out` with the values from `offset` on."""

    @abc.abstractmethod
    def whole(self) -> Any:
        """Return a new array of all the values."""
