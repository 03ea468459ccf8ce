"""Notice that a file has changed under a store that has left it on disk.

A file's stamp is checked when it is opened, at most every `INTERVAL` while it is read, and before
progress that depends on its rows is recorded: see `Gate.check_reads`.
"""

import time
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from hpcload.errors import DataError
from hpcload.gate import Participant
from hpcload.store import storage
from hpcload.store.formats import stamps
from hpcload.store.memory.witnesses import Witnesses
from hpcload.store.schema import Indices
from hpcload.store.storage import Stamp

INTERVAL = 60  # seconds: more checks would load a parallel file system's metadata servers
COLUMNS = 6  # of a watch's table
_NEVER = -(2**62)


def fill_table(table: Indices, found: Sequence[Stamp] | Indices) -> None:
    """Initialise a watch's table, or some of its rows, with stamps that were just taken."""
    table[:, :3] = np.array(found, np.int64).reshape(-1, 3)
    table[:, 3] = time.monotonic()
    table[:, 4:] = _NEVER


class Watch:
    """Compares files with their stamps. Any thread may use it.

    A node's ranks share `table`, which has a row for each file:

    - columns 0 to 2: its stamp;
    - column 3: the second in which the last check of it began;
    - column 4: the nanosecond up to which it is known to have been unchanged;
    - column 5: the nanosecond of the node's last read from it.

    `share`, from 0 to 1, is where among the files this rank begins its checks.
    """

    def __init__(self, paths: Sequence[str], table: Indices, share: float = 0) -> None:
        self.paths = paths
        self.has_raised = False
        self._share = share
        self._read = np.full(len(paths), _NEVER)  # when this process last read from each
        self.stamps = table[:, :3]
        self._looked = table[:, 3]
        self._sound = table[:, 4]
        self._node_read = table[:, 5]
        self._witnesses = Witnesses(len(paths))

    def changed(self, file: int, how: str = "has changed") -> DataError:
        """Return the error for a changed file, and make the node's other ranks check it too."""
        self._looked[file] = _NEVER
        self.has_raised = True
        return stamps.changed(self.paths[file], how)

    def _stamp(self, file: int, fd: int | None) -> Stamp:
        if self.stamps[file, 0] == storage.FOLDER_SIZE:  # its files are checked as they are read
            return storage.folder_stamp(self.paths[file])
        if fd is None:
            return storage.fresh_stamp(self.paths[file])
        return storage.stamp_of(fd)

    def check(self, file: int, fd: int | None = None) -> None:
        """Raise DataError if a file has changed. Check it by its name, or by the open `fd`."""
        if not self._check_if_there(file, fd):
            raise self.changed(file, "has been deleted")

    def _check_if_there(self, file: int, fd: int | None = None) -> bool:
        """Do as `check` does, but return False if the file has been deleted."""
        then = Stamp(*self.stamps[file].tolist())
        began = time.monotonic_ns()
        if not storage.kind_of(self.paths[file], then).is_local:  # objects are checked at each read
            self._sound[file] = began
            return True
        try:
            now = self._stamp(file, fd)
        except FileNotFoundError:
            return False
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
        else:
            self._witnesses.keep(file, fd)
        return True

    def check_if_due(self, file: int) -> None:
        """Check a file, unless this node has done so within `INTERVAL`."""
        now = int(time.monotonic())
        if self._looked[file] <= now - INTERVAL:
            self._looked[file] = now
            self.check(file)

    def check_due(self, files: Indices) -> None:
        """Do as `check_if_due` does, for many files."""
        due = files[self._looked[files] <= int(time.monotonic()) - INTERVAL]
        if len(due):
            for file in np.unique(due).tolist():
                self.check_if_due(file)

    def note_read(self, files: Indices | int) -> None:
        """Call this after reading from files, and before handing on the rows."""
        now = time.monotonic_ns()
        self._node_read[files] = now
        self._read[files] = now

    def check_reads(self, since: int = 0) -> None:
        """Check each file that this node has read after `since` and after its last check.

        Other ranks' reads count, since a program may ask rank 0 alone for a loader's state.
        """
        self._check_read(np.maximum(self._read, self._node_read), since)

    def check_own_reads(self) -> None:
        """Check each file that this process has read after its last check."""
        self._check_read(self._read.copy(), 0)  # threads may go on reading

    def _check_read(self, read: Indices, since: int) -> None:
        files = np.flatnonzero((read > self._sound) & (read >= since))
        # The ranks begin at different places, and so spare each other most checks.
        for file in np.roll(files, -int(self._share * len(files))).tolist():
            if read[file] > self._sound[file] and not self._check_if_there(file):
                self._check_deleted(file)

    def _check_deleted(self, file: int) -> None:
        """Accept a file that was deleted unchanged after it was read, as temporary files are."""
        then = Stamp(*self.stamps[file].tolist())
        if self._read[file] <= self._sound[file] or then.size == storage.FOLDER_SIZE:
            return
        if self._witnesses.stamp(file) != then:
            raise self.changed(file, "has been deleted")


class _Finding(NamedTuple):
    """A change that was found as a store was closed, to be raised at the next check."""

    when: int
    text: str
    was_raised: bool  # though maybe only in a thread whose batch nobody asked for


class Watches(Participant):
    """The watches of all stores of a world. `Gate` calls `check_reads` before a commit."""

    def __init__(self) -> None:
        self._watches: list[Watch] = []
        self._findings: list[_Finding] = []

    def add(self, watch: Watch, owner: object) -> Callable[[], object]:
        """Check the reads of one more store, until `owner` ends or the result is called."""
        self._watches.append(watch)
        retire = weakref.finalize(owner, self._retire, watch)
        retire.atexit = False
        return retire

    def _retire(self, watch: Watch) -> None:
        self._watches.remove(watch)
        was_raised = watch.has_raised
        try:
            watch.check_own_reads()
        except DataError as error:
            self._findings.append(_Finding(time.monotonic_ns(), str(error), was_raised))

    def before_run(self) -> None:
        """Forget the errors that a program has already met, so that it can begin a new run."""
        self._findings = [each for each in self._findings if not each.was_raised]

    def check_reads(self, since: int) -> None:
        """Raise if a row that this node has read `since` may have come from a changed file."""
        if self._findings and self._findings[-1].when >= since:
            raise DataError(self._findings.pop().text)
        for watch in list(self._watches):
            watch.check_reads(since)
