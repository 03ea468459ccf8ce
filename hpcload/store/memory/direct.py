"""Fields on disk whose rows can be read one by one. The kernel's page cache serves them."""

import abc
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpcload.errors import DataError
from hpcload.store.discovery.parts import Parts
from hpcload.store.formats.source import Batches, Spans, Strided, blame
from hpcload.store.memory.columns import Cut
from hpcload.store.memory.maps import SpanReader
from hpcload.store.memory.watch import Watch
from hpcload.store.ragged import Ragged, offsets_of, spread
from hpcload.store.schema import Indices, Values, runs_of


class DiskColumn(abc.ABC):
    """A field left in its files. `files` gives each source's file number in `watch`.

    `StoredRows` calls it, on the training loop's thread and on the loader's prefetch threads at
    once, so every method must be thread-safe. None is collective. Indices are rows of the store.
    """

    def __init__(self, parts: Parts, files: Indices, watch: Watch) -> None:
        self.parts = parts
        self.form = parts.form
        self._files = files
        self._watch = watch

    def _locate(self, indices: Indices) -> tuple[Indices, Indices]:
        """Return each row's source and its number there, and check the files that are due."""
        numbers = self.parts.bounds.searchsorted(indices, "right") - 1
        self._watch.check_due(self._files[numbers])
        return numbers, indices - self.parts.bounds[numbers]

    @abc.abstractmethod
    def take(self, indices: Indices) -> Values:
        """Return a copy of the rows. Raises DataError if a file is damaged or has changed."""

    def expect(self, indices: Indices) -> int:
        """Prefetch as `Rows.expect` does. `StoredRows` ignores errors of any `expect` method."""
        return 0

    def expect_spans(self, indices: Indices, starts: Indices, lengths: Indices) -> int:
        """Prefetch what `spans` would read, or the whole rows where that gives None."""
        return self.expect(indices)

    def expect_runs(self, firsts: Indices, counts: Indices) -> int:
        """Prefetch runs of consecutive rows."""
        return self.expect(spread(firsts, counts))

    def spans(self, indices: Indices, starts: Indices, lengths: Indices) -> Values | None:
        """Return a slice of each ragged row, or None if only whole rows can be read."""
        return None

    def lengths(self, indices: Indices) -> Indices | None:
        """Return the lengths of ragged rows, or None if the files' indexes do not hold them."""
        numbers, rows = self._locate(indices)
        lengths = np.empty(len(indices), np.int64)
        for k, chosen in runs_of(numbers):
            found = self.parts.sources[k].lengths(rows[chosen])
            if found is None:
                return None
            lengths[chosen] = found
        return lengths


class Direct(DiskColumn):
    """Rows stored uncompressed at known byte offsets: a `Strided` or a `Spans` layout.

    Sources with the same dtype, decoder and order make a group, which is read in one call. A group
    is numbered by its first source: the `like` of the methods below.
    """

    def __init__(self, parts: Parts, files: Indices, watch: Watch, maps: SpanReader) -> None:
        super().__init__(parts, files, watch)
        self._maps = maps
        kinds: dict[str, int] = {}
        reprs: dict[tuple[int, int], str] = {}  # by id: repr is slow, and many sources share these
        groups, self._offsets, self._gaps = np.empty((3, len(parts.sources)), np.int64)
        for k, part in enumerate(parts.sources):
            layout: Any = part.layout
            strided = layout if isinstance(layout, Strided) else Strided(layout.dtype, 0)
            objects = id(strided.dtype), id(part.decoder)
            if objects not in reprs:
                reprs[objects] = repr((strided.dtype, part.decoder))
            kind = f"{reprs[objects]} {strided.runs} {strided.fortran} {layout is strided}"
            groups[k] = kinds.setdefault(kind, k)
            self._offsets[k] = strided.offset
            self._gaps[k] = strided.gap
        self._groups = groups if len(kinds) > 1 else None

    def spans(self, indices: Indices, starts: Indices, lengths: Indices) -> Values | None:
        layout = self.parts.sources[0].layout
        if self._groups is not None or not isinstance(layout, Spans):
            return None
        size = layout.dtype.itemsize
        return self._read(0, *self._locate(indices), (starts * size, lengths * size))

    def take(self, indices: Indices) -> Values:
        numbers, rows = self._locate(indices)
        if self._groups is None:
            return self._read(0, numbers, rows)
        runs = runs_of(self._groups[numbers])
        found = [(chosen, self._read(k, numbers[chosen], rows[chosen])) for k, chosen in runs]
        return self.form.merge(found, len(indices))

    def _decode(self, like: int, values: NDArray[Any]) -> NDArray[Any]:
        with blame(self.parts.pattern, self.parts.name):
            return self.parts.sources[like].decoder(values)

    def expect(self, indices: Indices) -> int:
        numbers, rows = self._locate(indices)
        if self._groups is None:
            return self._maps.expect(*self._spans(0, numbers, rows))
        runs = runs_of(self._groups[numbers])
        return sum(self._maps.expect(*self._spans(k, numbers[at], rows[at])) for k, at in runs)

    def expect_spans(self, indices: Indices, starts: Indices, lengths: Indices) -> int:
        layout = self.parts.sources[0].layout
        if self._groups is not None or not isinstance(layout, Spans):
            return self.expect(indices)
        cut = starts * layout.dtype.itemsize, lengths * layout.dtype.itemsize
        return self._maps.expect(*self._spans(0, *self._locate(indices), cut))

    def expect_runs(self, firsts: Indices, counts: Indices) -> int:
        layout = self.parts.sources[0].layout
        if self._groups is not None or not isinstance(layout, Strided) or layout.runs > 1:
            return super().expect_runs(firsts, counts)
        bounds = self.parts.bounds
        first_parts = self._locate(firsts)[0]
        pieces = bounds.searchsorted(firsts + counts) - first_parts  # sources that a run touches
        numbers = spread(first_parts, pieces)
        begins = np.maximum(firsts.repeat(pieces), bounds[numbers])
        ends = np.minimum((firsts + counts).repeat(pieces), bounds[numbers + 1])
        files, starts, sizes = self._spans(0, numbers, begins - bounds[numbers])
        return self._maps.expect(files, starts, sizes * (ends - begins))

    def _spans(
        self, like: int, numbers: Indices, rows: Indices, cut: Cut | None = None
    ) -> tuple[Indices, Indices, Indices]:
        """Return the file, the first byte and the size of each span of some rows."""
        layout = self.parts.sources[like].layout
        files = self._files[numbers]
        if isinstance(layout, Spans):
            starts, stops = np.empty((2, len(rows)), np.int64)
            for k, chosen in runs_of(numbers):
                spans: Any = self.parts.sources[k].layout
                starts[chosen] = spans.starts[rows[chosen]]
                stops[chosen] = spans.stops[rows[chosen]]
            if cut:
                return files, starts + cut[0], cut[1]
            return files, starts, stops - starts
        assert isinstance(layout, Strided)
        runs = max(layout.runs, 1)
        size = self.form.width // max(self.form.dtype.itemsize, 1) * layout.dtype.itemsize // runs
        starts = self._offsets[numbers] + rows * size
        if runs > 1:
            starts = (starts[:, None] + self._gaps[numbers, None] * np.arange(runs)).reshape(-1)
            files = files.repeat(runs)
        return files, starts, np.full(len(starts), size)

    def _read(self, like: int, numbers: Indices, rows: Indices, cut: Cut | None = None) -> Values:
        layout = self.parts.sources[like].layout
        files, starts, sizes = self._spans(like, numbers, rows, cut)
        data = self._maps.read(files, starts, sizes)
        if isinstance(layout, Spans):
            offsets = offsets_of(sizes) // layout.dtype.itemsize
            return Ragged(self._decode(like, data.view(layout.dtype)), offsets)
        assert isinstance(layout, Strided)
        shape = self.form.shape
        if layout.fortran:
            reversed_axes = np.ndarray((len(rows), *shape[::-1]), layout.dtype, data)
            values = np.ascontiguousarray(reversed_axes.transpose(0, *range(len(shape), 0, -1)))
        else:
            values = np.ndarray((len(rows), *shape), layout.dtype, data)
        return self._decode(like, values)


class InBatches(DiskColumn):
    """Rows in the record batches of uncompressed Arrow files that all have one dtype."""

    def __init__(self, parts: Parts, files: Indices, watch: Watch, maps: SpanReader) -> None:
        super().__init__(parts, files, watch)
        layouts: list[Any] = [part.layout for part in parts.sources]
        self._maps = maps
        self._dtype = layouts[0].dtype
        self._offset_bytes = layouts[0].offset_bytes
        firsts = [each.firsts + at for each, at in zip(layouts, parts.bounds, strict=False)]
        self._firsts = np.concatenate(firsts)
        self._values = np.concatenate([each.values for each in layouts])
        self._offsets = np.concatenate([each.offsets for each in layouts])
        self._width = math.prod(self.form.shape) * self._dtype.itemsize

    @staticmethod
    def fits(parts: Parts) -> bool:
        """Tell whether a field is of this kind."""
        kinds = set()
        for part in parts.sources:
            if not isinstance(part.layout, Batches):
                return False
            kinds.add((part.layout.dtype, part.layout.offset_bytes))
        return len(kinds) == 1

    def _spans(self, indices: Indices, early: bool = False) -> tuple[Indices, Indices, Indices]:
        """Return each row's file, first byte and element count. `early` prefetches the offsets."""
        files = self._files[self._locate(indices)[0]]
        batches = self._firsts.searchsorted(indices, "right") - 1
        rows = indices - self._firsts[batches]
        if not self.form.ragged:
            return files, self._values[batches] + rows * self._width, np.ones_like(rows)
        size = self._offset_bytes
        places = files, self._offsets[batches] + rows * size, np.full_like(rows, 2 * size)
        if early:
            self._maps.expect(*places)
        pairs = self._maps.read(*places)
        low, high = pairs.view(f"i{size}").reshape(-1, 2).T.astype(np.int64)
        starts = self._values[batches] + low * self._width
        ends = self._values[batches] + high * self._width
        bad = (low < 0) | (high < low) | (ends > self._watch.stamps[files, 0])
        if bad.any():
            raise DataError(f"{self._watch.paths[files[bad][0]]}: its offsets are damaged.")
        return files, starts, high - low

    def lengths(self, indices: Indices) -> Indices:
        return self._spans(indices)[2]

    def expect(self, indices: Indices) -> int:
        """Only their offsets say where ragged rows lie, so this waits for those."""
        files, starts, counts = self._spans(indices, early=True)
        return self._maps.expect(files, starts, counts * self._width)

    def take(self, indices: Indices) -> Values:
        files, starts, counts = self._spans(indices)
        data = self._maps.read(files, starts, counts * self._width)
        values = np.ndarray((counts.sum(), *self.form.shape), self._dtype, data)
        with blame(self.parts.pattern, self.parts.name):
            values = self.parts.sources[0].decoder(values)
        if self.form.ragged:
            return Ragged(values, offsets_of(counts))
        return values
