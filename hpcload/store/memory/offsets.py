"""Ragged fields on disk whose offsets are on disk too, so that opening them reads none."""

import math
from typing import Any

import numpy as np

from hpcload.errors import DataError
from hpcload.store.discovery.parts import Parts
from hpcload.store.formats.source import Offsets, blame
from hpcload.store.memory.direct import DiskColumn, SpanReader
from hpcload.store.memory.watch import Watch
from hpcload.store.ragged import Ragged, offsets_of
from hpcload.store.schema import Indices, Values
from hpcload.store.storage import Stamp

_WORTH_A_SWEEP = 256  # consecutive rows


def offset_stamps(parts: Parts) -> dict[str, Stamp]:
    """Return the files of offsets that lie beside a field's own."""
    if not ByOffsets.fits(parts):
        return {}
    layouts: list[Any] = [part.layout for part in parts.sources]
    return {layout.path: layout.stamp for layout in layouts}


class ByOffsets(DiskColumn):
    """Rows of parts that all have one dtype. `numbers` gives each path's number in `watch`."""

    def __init__(
        self, parts: Parts, files: Indices, watch: Watch, maps: SpanReader, numbers: dict[str, int]
    ) -> None:
        super().__init__(parts, files, watch)
        layouts: list[Any] = [part.layout for part in parts.sources]
        self._maps = maps
        self._dtype = layouts[0].dtype
        self._width = math.prod(self.form.shape) * self._dtype.itemsize
        self._values_at = layouts[0].offset
        self._offsets_at = layouts[0].offsets_at
        self._offset_files = np.array([numbers[layout.path] for layout in layouts])

    @staticmethod
    def fits(parts: Parts) -> bool:
        """Tell whether a field is of this kind."""
        layouts = [part.layout for part in parts.kinds]
        kinds = {(each.dtype, each.offset) for each in layouts if isinstance(each, Offsets)}
        return len(kinds) == 1 and all(isinstance(each, Offsets) for each in layouts)

    def _offsets(self, numbers: Indices, rows: Indices, counts: Indices) -> Indices:
        files = self._offset_files[numbers]
        self._watch.check_due(files)
        return self._maps.read(files, self._offsets_at + 8 * rows, 8 * counts).view("<i8")

    def _refuse_damage(self, numbers: Indices, damaged: Any) -> None:
        if damaged.any():
            path = self._watch.paths[self._offset_files[numbers[damaged][0]]]
            raise DataError(f"{path}: its offsets are damaged.")

    def _bounds(self, indices: Indices) -> tuple[Indices, Indices, Indices]:
        """Return each row's file, its first element there, and its length."""
        numbers, rows = self._locate(indices)
        pairs = self._offsets(numbers, rows, np.full_like(rows, 2))
        starts = pairs[0::2]
        stops = pairs[1::2]
        files = self._files[numbers]
        room = (self._watch.stamps[files, 0] - self._values_at) // max(self._width, 1)
        beyond = (stops > room) & (self._width > 0)
        self._refuse_damage(numbers, (starts < 0) | (stops < starts) | beyond)
        return files, starts, stops - starts

    def _read(self, files: Indices, starts: Indices, lengths: Indices) -> Ragged:
        data = self._maps.read(files, self._values_at + starts * self._width, lengths * self._width)
        offsets = offsets_of(lengths)
        values = np.ndarray((offsets[-1], *self.form.shape), self._dtype, data)
        with blame(self.parts.pattern, self.parts.name):
            return Ragged(self.parts.sources[0].decoder(values), offsets)

    def take(self, indices: Indices) -> Values:
        return self._read(*self._bounds(indices))

    def spans(self, indices: Indices, starts: Indices, lengths: Indices) -> Values:
        files, firsts, _ = self._bounds(indices)
        return self._read(files, firsts + starts, lengths)

    def lengths(self, indices: Indices) -> Indices:
        if len(indices) < _WORTH_A_SWEEP or (np.diff(indices) != 1).any():
            return self._bounds(indices)[2]
        bounds = self.parts.bounds
        first, last = bounds.searchsorted(indices[[0, -1]], "right") - 1
        numbers = np.arange(first, last + 1)
        starts = np.maximum(bounds[numbers], indices[0])
        counts = np.minimum(bounds[numbers + 1], indices[-1] + 1) - starts
        steps = np.diff(self._offsets(numbers, starts - bounds[numbers], counts + 1))
        lengths = np.delete(steps, np.cumsum(counts + 1)[:-1] - 1)  # those from part to part
        self._refuse_damage(numbers.repeat(counts), lengths < 0)
        return lengths
