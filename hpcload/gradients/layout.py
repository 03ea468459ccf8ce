"""Where each array lies in the flat buffers, and the stretches into which those are cut."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

Forms = Mapping[Any, tuple[int, np.dtype[Any]]]  # name -> (length, dtype)


class Slot(NamedTuple):
    """A span of the flat buffer of a dtype, which is float32 or float64."""

    dtype: np.dtype[Any]
    start: int
    stop: int

    @property
    def nbytes(self) -> int:
        """The size of the span."""
        return (self.stop - self.start) * self.dtype.itemsize


class Slice(NamedTuple):
    """The elements of one array whose mean only `rank` needs."""

    rank: int
    start: int
    stop: int


Slices = Sequence[Sequence[Slice]]  # for each array


class Stretch(NamedTuple):
    """A span of a flat buffer, the rank that needs its sum, and the arrays that it touches."""

    span: Slot
    owner: int
    members: list[int]


class Layout:
    """One flat buffer for each dtype. An array is known by its number `k` in `forms`.

    The arrays follow each other in that order, unless `order` lists their numbers in another.
    `alike` says that all ranks have the same lengths.
    """

    def __init__(
        self, forms: Forms, order: Iterable[int] | None = None, *, alike: bool = True
    ) -> None:
        self.names = list(forms)
        self.signature: Any = self.names
        if alike:
            self.signature = dict(forms)
        self.lengths: dict[np.dtype[Any], int] = {}
        if order is None:
            order = range(len(forms))
        self._order = list(order)
        slots = {}
        for k in self._order:
            length, dtype = forms[self.names[k]]
            start = self.lengths.get(dtype, 0)
            self.lengths[dtype] = start + length
            slots[k] = Slot(dtype, start, start + length)
        self.slots = [slots[k] for k in range(len(forms))]
        self.buffers = [Slot(dtype, 0, length) for dtype, length in self.lengths.items()]
        self.nbytes = sum(buffer.nbytes for buffer in self.buffers)

    def stretches(self, slices: Slices, enough: float = math.inf) -> list[Stretch]:
        """Join adjoining slices of one owner, until they have `enough` bytes."""
        found: list[Stretch] = []
        for k in self._order:
            dtype, origin, _ = self.slots[k]
            for owner, start, stop in slices[k]:
                span = Slot(dtype, origin + start, origin + stop)
                if found and _continues(found[-1], span, owner) and found[-1].span.nbytes < enough:
                    last = found.pop()
                    last.members.append(k)
                    found.append(last._replace(span=last.span._replace(stop=span.stop)))
                else:
                    found.append(Stretch(span, owner, [k]))
        return found


def _continues(last: Stretch, span: Slot, owner: int) -> bool:
    return last.owner == owner and last.span.dtype == span.dtype and last.span.stop == span.start
