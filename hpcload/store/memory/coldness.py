"""Detect whether local files are cold (not in the page cache), so that `WILLNEED` advice pays.

The sign is that a thread's own reads have caused I/O. `mincore` would not do, since it calls every
page resident of a file that the user may not write to.
"""

from hpcload.kernels.file_maps import disk_reads, page_runs, total
from hpcload.store.schema import Indices

_AHEAD_BYTES = 1 << 25
# Bytes of advice that cause no I/O, after which the files count as warm.
_FIRST_TRIAL = 1 << 21
_LATER_TRIAL = 4 * _AHEAD_BYTES  # longer, since reading what was prefetched causes no I/O either
_NEAR = 1 << 16  # bytes between two reads that still count as sequential
_OVERTAKEN = 8  # batches by which one thread may pass another in a sequential read
_STREAK = 16  # sequential reads, after which prefetching would only cost time
_STREAMS = 16  # sequential readers that may be interleaved, as those of several fields are


class Coldness:
    """Any thread may use it, with no lock: a lost update only changes when the advice ends."""

    def __init__(self) -> None:
        self.advises = True  # whether a read should ask for its pages first
        self.ahead_bytes = 0  # how much to prefetch: nothing, until the files prove cold
        self._left = _FIRST_TRIAL
        self._streak = 0  # of sequential reads
        self._ends: list[tuple[int, int]] = []  # the file and byte at which recent reads ended

    def wanted(self, files: Indices, starts: Indices, lengths: Indices) -> tuple[Indices, int]:
        """Return the `page_runs` to prefetch for some spans, and the bytes of all their pages.

        A sequential read gets no runs: the kernel's own read-ahead serves it better.
        """
        runs = page_runs(files, starts, lengths)
        nbytes = total(runs[2])
        self._left -= nbytes
        if self._left <= 0:
            self.advises = False
            self.ahead_bytes = 0
        if runs.shape[1] == 1 and self._is_sequential(*runs[:, 0].tolist()):
            self._streak += 1
            return runs[:, :0], nbytes
        self._streak = 0
        return runs, nbytes

    def _is_sequential(self, file: int, start: int, length: int) -> bool:
        """Record a read, and tell whether it continues a recent one."""
        ends = self._ends  # replaced and never changed, since other threads may be iterating it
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
