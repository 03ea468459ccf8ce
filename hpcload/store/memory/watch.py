"""Notice that a file has changed under a store that has left it on disk."""

import time
import weakref
from collections.abc import Sequence

import numpy as np

from hpcload.errors import DataError
from hpcload.store import storage
from hpcload.store.formats import stamps
from hpcload.store.schema import Indices
from hpcload.store.storage import Stamp

INTERVAL = 60  # seconds: more looks would load a parallel file system's metadata servers
COLUMNS = 5
_NEVER = -(2**62)


def fill_table(table: Indices, found: Sequence[Stamp] | Indices) -> None:
    """Begin a watch's table, or some of its rows, with stamps that were just taken."""
    table[:, :3] = np.array(found, np.int64).reshape(-1, 3)
    table[:, 3] = time.monotonic()
    table[:, 4] = _NEVER


class Watch:
    """Compares files with their stamps. Any thread may use it.

    A node's ranks share `table`. It has each file's stamp, the second in which a look was last
    begun, and the nanosecond up to which the file is known to have been unchanged. `share` is where
    this rank begins among the files, from 0 to 1.
    """

    def __init__(self, paths: Sequence[str], table: Indices, share: float = 0) -> None:
        self.paths = paths
        self.has_raised = False
        self._share = share
        self._read = np.full(len(paths), _NEVER)  # when this process last read from each
        self.stamps = table[:, :3]
        self._looked = table[:, 3]
        self._sound = table[:, 4]

    def changed(self, file: int, how: str = "has changed") -> DataError:
        """Return the error for a file, and have the other ranks look at it too."""
        self._looked[file] = _NEVER
        self.has_raised = True
        return stamps.changed(self.paths[file], how)

    def check(self, file: int, fd: int | None = None) -> None:
        """Look at a file now: by its name, or as it has been opened."""
        then = Stamp(*self.stamps[file].tolist())
        if not any(then):  # a folder, whose files are checked as they are read
            return
        began = time.monotonic_ns()
        try:
            now = storage.fresh_stamp(self.paths[file]) if fd is None else Stamp.of(fd)
        except FileNotFoundError:
            raise self.changed(file, "has been deleted") from None
        except OSError as error:
            self._looked[file] = _NEVER
            raise DataError(f"{self.paths[file]}: it cannot be read: {error.strerror}.") from error
        if now.size < then.size and now.inode == then.inode:
            raise self.changed(file, "has been truncated")
        if now != then:
            raise self.changed(file)
        if fd is None:
            self._looked[file] = time.monotonic()
            self._sound[file] = began

    def check_if_due(self, file: int) -> None:
        """Look at a file, unless this node has done so a short while ago."""
        now = int(time.monotonic())
        if self._looked[file] <= now - INTERVAL:
            self._looked[file] = now
            self.check(file)

    def check_due(self, files: Indices) -> None:
        """Do the same for many files."""
        due = files[self._looked[files] <= int(time.monotonic()) - INTERVAL]
        if len(due):
            for file in np.unique(due).tolist():
                self.check_if_due(file)

    def note_read(self, files: Indices | int) -> None:
        """Call this after reading from files, and before handing on the rows."""
        self._read[files] = time.monotonic_ns()

    def check_reads(self, since: int = 0) -> None:
        """Look at each file that this process has read `since`, and since its node last looked."""
        read = self._read.copy()  # threads may go on reading
        files = np.flatnonzero((read > self._sound) & (read >= since))
        # The ranks begin at different places, and so spare each other most looks.
        for file in np.roll(files, -int(self._share * len(files))).tolist():
            if read[file] > self._sound[file]:
                self.check(file)


class Watches:
    """Those of a world's stores."""

    def __init__(self) -> None:
        self._watches: list[Watch] = []
        self._untold: list[tuple[int, str]] = []  # what was found as a store ended, and when

    def add(self, watch: Watch, owner: object) -> None:
        """Check the reads of one more store, for the last time when `owner` ends."""
        self._watches.append(watch)
        weakref.finalize(owner, self._retire, watch).atexit = False

    def _retire(self, watch: Watch) -> None:
        self._watches.remove(watch)
        if watch.has_raised:
            return
        try:
            watch.check_reads()
        except DataError as error:
            self._untold.append((time.monotonic_ns(), str(error)))

    def check_reads(self, since: int) -> None:
        """Raise if a row that this rank has read `since` may have come from a changed file."""
        if self._untold and self._untold[-1][0] >= since:
            raise DataError(self._untold.pop()[1])
        for watch in list(self._watches):
            watch.check_reads(since)
