"""Rows that are the points of grids, and the order in which neighbours lie together."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from hpcload.store.ragged import offsets_of
from hpcload.store.schema import Indices, runs_of

_PRIME = 2_654_435_761  # above MOST_SCATTERED, so that to multiply by it permutes any tile
MOST_SCATTERED = 2**31


class Tiling:
    """One grid, cut at `edges` along each axis, from 0 to its length.

    Its rows are in C order. Their *places* go tile after tile, and within a tile in C order, or
    else `scattered`, so that a few places in turn are spread over the tile.
    """

    def __init__(self, edges: Sequence[Indices], scattered: bool = False) -> None:
        self.edges = edges
        self.shape = tuple(int(each[-1]) for each in edges)
        self.rows = math.prod(self.shape)
        self.tile_rows = math.prod(int(np.diff(each).max(initial=1)) for each in edges)
        self._scattered = scattered and self.tile_rows <= MOST_SCATTERED
        self._tails = [math.prod(self.shape[k + 1 :]) for k in range(len(edges))]

    @property
    def keeps_order(self) -> bool:
        """Whether each row's place is its number."""
        outer = zip(self.edges[:-1], self.shape, strict=False)
        return not self._scattered and all(len(each) > length for each, length in outer)

    def bounds(self) -> Indices:
        """Return the first place of each tile, and the row count."""
        sizes = functools.reduce(np.multiply.outer, map(np.diff, self.edges))
        return offsets_of(np.ravel(sizes))

    def _span(self, axis: int, coordinates: Indices) -> tuple[Indices, Indices]:
        """Return the start and the length of the tile at each coordinate."""
        edges = self.edges[axis]
        number = edges.searchsorted(coordinates, "right") - 1
        return edges[number], edges[number + 1] - edges[number]

    def places(self, rows: Indices) -> Indices:
        """Return the places of rows."""
        first = np.zeros_like(rows)
        within = np.zeros_like(rows)
        count = np.ones_like(rows)
        for axis, tail in enumerate(self._tails):
            coordinates = rows // tail % self.shape[axis]
            start, length = self._span(axis, coordinates)
            first += count * start * tail
            within = within * length + coordinates - start
            count *= length
        if self._scattered:
            counts, kinds = np.unique(count, return_inverse=True)
            inverses = np.array([pow(_PRIME, -1, each) for each in counts.tolist()], np.int64)
            within = within * inverses[kinds] % count
        return first + within

    def rows_at(self, places: Indices) -> Indices:
        """Undo `places`."""
        within = places.copy()
        count = np.ones_like(places)
        spans = []
        for axis, tail in enumerate(self._tails):
            start, length = self._span(axis, within // (count * tail))
            within -= count * start * tail
            count *= length
            spans.append((start, length))
        if self._scattered:
            within = within * _PRIME % count
        rows = np.zeros_like(places)
        for (start, length), tail in zip(spans[::-1], self._tails[::-1], strict=True):
            within, offset = np.divmod(within, length)
            rows += (start + offset) * tail
        return rows

    def box(self, start: int, stop: int) -> tuple[slice, ...]:
        """Return the tile that has the places from `start` to `stop`."""
        corners = np.unravel_index(self.rows_at(np.array([start, stop - 1])), self.shape)
        return tuple(slice(int(first), int(last) + 1) for first, last in corners)


class Tilings:
    """Several grids end to end."""

    def __init__(self, grids: Sequence[Tiling]) -> None:
        self.grids = grids
        self.firsts = offsets_of([each.rows for each in grids])

    def _each(self, convert: Callable[[Tiling, Indices], Indices], numbers: Indices) -> Indices:
        found = np.empty_like(numbers)
        for k, chosen in runs_of(self.firsts.searchsorted(numbers, "right") - 1):
            first = self.firsts[k]
            found[chosen] = first + convert(self.grids[k], numbers[chosen] - first)
        return found

    def places(self, rows: Indices) -> Indices:
        """Return the places of rows."""
        return self._each(Tiling.places, rows)

    def rows_at(self, places: Indices) -> Indices:
        """Undo `places`."""
        return self._each(Tiling.rows_at, places)


def edges_of(length: int, step: int) -> Indices:
    """Return the edges of equal tiles along an axis."""
    return np.append(np.arange(0, length, step), length)
