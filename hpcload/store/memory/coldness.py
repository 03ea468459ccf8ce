"""Whether a store's local files must come from the disk, so that advice to the kernel pays.

The sign is that a thread's own reads have caused I/O. `mincore` would not do, since it calls every
page resident of a file that the user may not write to.
"""

from collections import deque

from hpcload.kernels.file_maps import disk_reads, page_runs, total
from hpcload.store.schema import Indices

_AHEAD_BYTES = 1 << 25
# Bytes of advice that cause no I/O, after which the files count as warm.
_FIRST_TRIAL = 1 << 21
_LATER_TRIAL = 4 * _AHEAD_BYTES  # since a read of what was expected causes none either
_NEAR = 1 << 16  # bytes between two reads that count as in order
_STREAMS = 16  # reads in order that may take turns, as those of several fields do


class Coldness:
    """Any thread may use it. A lost update only moves the moment at which advice ends."""

    def __init__(self) -> None:
        self.advises = True  # whether a read should ask for its pages first
        self.ahead_bytes = 0  # which it stays until the files prove cold
        self._left = _FIRST_TRIAL
        self._ends: deque[tuple[int, int]] = deque(maxlen=_STREAMS)

    def wanted(self, files: Indices, starts: Indices, lengths: Indices) -> Indices:
        """Return the `page_runs` that a read should ask for.

        A read that goes on from a recent one has none: the kernel's read-ahead serves it better.
        """
        runs = page_runs(files, starts, lengths)
        self.count(runs)
        if runs.shape[1] != 1:
            return runs
        file, start, length = runs[:, 0].tolist()
        ends = self._ends.copy()
        self._ends.append((file, start + length))
        if any(file == other and abs(start - end) <= _NEAR for other, end in ends):
            return runs[:, :0]
        return runs

    def count(self, runs: Indices) -> int:
        """Note that `page_runs` are about to be read, and return their bytes."""
        nbytes = total(runs[2])
        self._left -= nbytes
        if self._left <= 0:
            self.advises = False
            self.ahead_bytes = 0
        return nbytes

    def note(self, before: int) -> None:
        """Call this after a read or advice, with what `disk_reads` gave before it."""
        if disk_reads() != before:
            self._left = _LATER_TRIAL
            self.advises = True
            self.ahead_bytes = _AHEAD_BYTES
