"""Fields on disk that have a file a row, or whose rows an index holds."""

import numpy as np

from hpcload.store import storage
from hpcload.store.discovery.parts import Parts
from hpcload.store.formats.source import blame
from hpcload.store.memory.direct import DiskColumn
from hpcload.store.memory.watch import Watch
from hpcload.store.schema import Indices, Values, runs_of
from hpcload.store.storage import Extent, Mount
from hpcload.store.storage.supply import cost_of


class ByRow(DiskColumn):
    """Reads each row by itself, with `Source.take`. `mount` is None for plain local files."""

    def __init__(self, parts: Parts, files: Indices, watch: Watch, mount: Mount | None) -> None:
        super().__init__(parts, files, watch)
        self._in_folder = watch.stamps[files, 0] == storage.FOLDER_SIZE
        self._mount = mount if self._in_folder.any() else None

    def _extents(self, indices: Indices) -> list[Extent]:
        """Return the rows' files, in the order of `indices`."""
        numbers = self.parts.bounds.searchsorted(indices, "right") - 1
        rows = indices - self.parts.bounds[numbers]
        found: list[tuple[int, Extent]] = []
        for k, chosen in runs_of(numbers):
            extents = self.parts.sources[k].row_extents(rows[chosen])
            found += zip(np.arange(len(rows))[chosen].tolist(), extents, strict=False)
        return [extent for _, extent in sorted(found)]

    def expect(self, indices: Indices) -> int:
        if self._mount is None:
            return 0
        extents = self._extents(indices)
        self._mount.supply.expect(extents)
        return cost_of(extents)

    def take(self, indices: Indices) -> Values:
        numbers, rows = self._locate(indices)
        if self._mount is not None:
            self._mount.check_process()
            # Request all files now. Else each folder of the batch would wait for the one before.
            self._mount.supply.expect_lacking(self._extents(indices))
        found = []
        with storage.mounted(self._mount):
            for k, chosen in runs_of(numbers):
                part = self.parts.sources[k]
                with blame(part.path, self.parts.name):
                    found.append((chosen, part.take(rows[chosen])))
        self._watch.note_read(self._files[numbers[self._in_folder[numbers]]])
        return self.form.merge(found, len(indices))
