"""Notice that a file has changed under a store that has left it on disk."""

import time
from collections.abc import Sequence

import numpy as np

from hpcload.errors import DataError
from hpcload.store.schema import Indices
from hpcload.store.storage import Stamp

INTERVAL = 60  # seconds: more looks would load a parallel file system's metadata servers
_ADVICE = "A mapped store reads its files for as long as it lives, so leave them as they are."


class Watch:
    """`table` has each file's stamp, and the second of the last look. A node's ranks share it."""

    def __init__(self, paths: Sequence[str], table: Indices) -> None:
        self.paths, self.stamps, self._looked = paths, table[:, :3], table[:, 3]

    def changed(self, file: int, how: str = "has changed") -> DataError:
        """Return the error for a file, and have the other ranks look at it too."""
        self._looked[file] = -INTERVAL
        return DataError(f"{self.paths[file]} {how} since the store was opened. {_ADVICE}")

    def check(self, file: int, fd: int | None = None) -> None:
        """Look at a file now: by its name, or as it has been opened."""
        if not self.stamps[file].any():  # a folder, whose files are checked as they are read
            return
        try:
            now = Stamp.of(self.paths[file] if fd is None else fd)
        except FileNotFoundError:
            raise self.changed(file, "has been deleted") from None
        if now != (then := Stamp(*self.stamps[file].tolist())):
            cut = now.size < then.size and now.inode == then.inode
            raise self.changed(file, "has been truncated" if cut else "has changed")
        if fd is None:
            self._looked[file] = time.monotonic()

    def check_if_due(self, file: int) -> None:
        """Look at a file, unless this node has done so a short while ago."""
        if self._looked[file] <= (now := int(time.monotonic())) - INTERVAL:
            self._looked[file] = now
            self.check(file)

    def check_due(self, files: Indices) -> None:
        """Do the same for many files."""
        if len(due := files[self._looked[files] <= int(time.monotonic()) - INTERVAL]):
            for file in np.unique(due).tolist():
                self.check_if_due(file)
