"""Ragged fields on disk whose offsets are on disk too, so that opening them reads none."""

import math
from typing import Any

import numpy as np

from hpcload.errors import DataError
from hpcload.kernels.offset_pairs import find_pairs, first_damaged
from hpcload.store.discovery.parts import Parts
from hpcload.store.formats.source import Offsets, blame
from hpcload.store.memory.direct import DiskColumn
from hpcload.store.memory.maps import SpanReader
from hpcload.store.memory.watch import Watch
from hpcload.store.ragged import offsets_of
from hpcload.store.schema import Indices, Values, unchecked_ragged
from hpcload.store.storage import Stamp

_WORTH_A_SWEEP = 256  # consecutive rows, from which their offsets are read as one span a file


def offset_stamps(parts: Parts) -> dict[str, Stamp]:
    """Return the files of offsets that lie beside a field's own."""
    if not ByOffsets.fits(parts):
        return {}
    layouts: list[Any] = [part.layout for part in parts.sources]
    return {layout.path: layout.stamp for layout in layouts}


class ByOffsets(DiskColumn):
    """Rows of `Offsets` layouts with one dtype. `numbers` gives each path's number in `watch`."""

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
        self._part_files = np.column_stack([files, self._offset_files])
        self._bounds = np.ascontiguousarray(parts.bounds)
        self._room = np.full(len(watch.paths), np.iinfo(np.int64).max)  # elements, by file
        if self._width:
            self._room = (watch.stamps[:, 0] - self._values_at) // self._width
        self._decoder = parts.sources[0].decoder
        # These parts' decoders only convert and fill.
        self._is_plain = self.form.dtype == self._dtype and self._decoder.missing is None

    @staticmethod
    def fits(parts: Parts) -> bool:
        """Tell whether a field is of this kind."""
        layouts = [part.layout for part in parts.kinds]
        kinds = {(each.dtype, each.offset) for each in layouts if isinstance(each, Offsets)}
        return len(kinds) == 1 and all(isinstance(each, Offsets) for each in layouts)

    def _damaged(self, file: int) -> DataError:
        return DataError(f"{self._watch.paths[file]}: its offsets are damaged.")

    def _find(self, indices: Indices, early: bool = False) -> tuple[Indices, Indices, Indices]:
        """Return each row's file, and its start and stop in elements. `early` prefetches those."""
        found = find_pairs(indices, self._bounds, self._part_files, self._offsets_at)
        # Its rows: the values' file; and the file, first byte and size of the pair of offsets.
        self._watch.check_due(found[:2].ravel())
        files = found[0]
        if early:
            self._maps.expect(found[1], found[2], found[3])
        pairs = self._maps.read(found[1], found[2], found[3]).view("<i8")
        damaged = first_damaged(pairs, files, self._room)
        if damaged is not None:
            raise self._damaged(found[1, damaged])
        return files, pairs[0::2], pairs[1::2]

    def _read(self, files: Indices, starts: Indices, lengths: Indices) -> Values:
        data = self._maps.read(files, self._values_at + starts * self._width, lengths * self._width)
        offsets = offsets_of(lengths)
        values = np.ndarray((offsets[-1], *self.form.shape), self._dtype, data)
        if not self._is_plain:
            with blame(self.parts.pattern, self.parts.name):
                values = self._decoder(values)
        return unchecked_ragged(values, offsets)

    def _expect(self, files: Indices, starts: Indices, lengths: Indices) -> int:
        width = self._width
        return self._maps.expect(files, self._values_at + starts * width, lengths * width)

    def expect(self, indices: Indices) -> int:
        """Only their offsets say where the rows lie, so this waits for those."""
        files, starts, stops = self._find(indices, early=True)
        return self._expect(files, starts, stops - starts)

    def expect_spans(self, indices: Indices, starts: Indices, lengths: Indices) -> int:
        files, firsts, _ = self._find(indices, early=True)
        return self._expect(files, firsts + starts, lengths)

    def take(self, indices: Indices) -> Values:
        files, starts, stops = self._find(indices)
        return self._read(files, starts, stops - starts)

    def spans(self, indices: Indices, starts: Indices, lengths: Indices) -> Values:
        files, firsts, _ = self._find(indices)
        return self._read(files, firsts + starts, lengths)

    def lengths(self, indices: Indices) -> Indices:
        if len(indices) < _WORTH_A_SWEEP or (np.diff(indices) != 1).any():
            _, starts, stops = self._find(indices)
            return stops - starts
        bounds = self._bounds
        first, last = bounds.searchsorted(indices[[0, -1]], "right") - 1
        numbers = np.arange(first, last + 1)
        starts = np.maximum(bounds[numbers], indices[0])
        counts = np.minimum(bounds[numbers + 1], indices[-1] + 1) - starts
        files = self._offset_files[numbers]
        self._watch.check_due(files)
        places = self._offsets_at + 8 * (starts - bounds[numbers])
        steps = np.diff(self._maps.read(files, places, 8 * (counts + 1)).view("<i8"))
        lengths = np.delete(steps, np.cumsum(counts + 1)[:-1] - 1)  # not the steps between files
        if (lengths < 0).any():
            raise self._damaged(files.repeat(counts)[lengths.argmin()])
        return lengths
