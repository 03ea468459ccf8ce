"""Whether a store's local files must come from the disk, so that advice to the kernel pays.

The sign is that a thread's own reads have caused I/O. `mincore` would not do, since it calls every
page resident of a file that the user may not write to.
"""

from hpcload.kernels.file_maps import disk_reads, page_runs, total
from hpcload.store.schema import Indices

_AHEAD_BYTES = 1 << 25
# Bytes of advice that cause no I/O, after which the files count as warm.
_FIRST_TRIAL = 1 << 21
_LATER_TRIAL = 4 * _AHEAD_BYTES  # since a read of what was expected causes none either
_NEAR = 1 << 16  # bytes between two reads that count as in order
_OVERTAKEN = 8  # batches in order by which one thread may pass another
_STREAK = 16  # reads in order, after which looking ahead would only cost time
_STREAMS = 16  # reads in order that may take turns, as those of several fields do


class Coldness:
    """Any thread may use it. A lost update only moves the moment at which advice ends."""

    def __init__(self) -> None:
        self.advises = True  # whether a read should ask for its pages first
        self.ahead_bytes = 0  # which it stays until the files prove cold
        self._left = _FIRST_TRIAL
        self._streak = 0  # of calls whose spans were in order
        self._ends: list[tuple[int, int]] = []  # the file and byte of each read in order

    def wanted(self, files: Indices, starts: Indices, lengths: Indices) -> tuple[Indices, int]:
        """Return the `page_runs` to ask for of spans that will be read, and all their pages' bytes.

        Spans that go on from recent ones have none: the kernel's read-ahead serves them better.
        """
        runs = page_runs(files, starts, lengths)
        nbytes = total(runs[2])
        self._left -= nbytes
        if self._left <= 0:
            self.advises = False
            self.ahead_bytes = 0
        if runs.shape[1] == 1 and self._goes_on(*runs[:, 0].tolist()):
            self._streak += 1
            return runs[:, :0], nbytes
        self._streak = 0
        return runs, nbytes

    def _goes_on(self, file: int, start: int, length: int) -> bool:
        ends = self._ends  # a list is never changed, since other threads may be in it
        near = max(_NEAR, _OVERTAKEN * length)
        others = [end for end in ends if end[0] != file or abs(start - end[1]) > near]
        self._ends = [(file, start + length), *others[: _STREAMS - 1]]
        return len(others) < len(ends)

    def note(self, before: int) -> None:
        """Call this after a read or advice, with what `disk_reads` gave before it."""
        if disk_reads() != before:
            self._left = _LATER_TRIAL
            self.advises = True
            self.ahead_bytes = _AHEAD_BYTES if self._streak < _STREAK else 0
