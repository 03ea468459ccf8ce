"""A heartbeat thread on each rank that shares a map's progress, so that no rank waits for it.

Both kinds of map do their work within `Pulse.working`, on every rank. The thread also spreads a
request to stop, and on rank 0 shows the progress.
"""

import contextlib
import threading
import time
from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np
from tqdm import tqdm

from hpcload.comm.abort import abort, say
from hpcload.comm.channel import Channel
from hpcload.comm.launch import on_terminal
from hpcload.comm.mpi import MPI
from hpcload.comm.requests import held
from hpcload.comm.stacks import stacks
from hpcload.comm.supervision import tell
from hpcload.errors import size_text
from hpcload.store import progress
from hpcload.store.mapping.batches import WHAT

_ROUND = 0.25  # seconds
_LONGEST_POLL = 0.02
_SUSPENDED = 5.0  # seconds between two checks, beyond which the job must have been suspended
_FIRST_LINE = 2.0  # seconds until a log's first line. The gaps double, up to the last figure
_LONGEST_GAP = 60.0


class Totals(NamedTuple):
    """What this job has done. `size` is in the unit of the stretches' sizes."""

    size: int
    rows: int
    nbytes: int


class _Display:
    """A bar on a terminal, and else a line now and then. `before` is what earlier jobs did."""

    def __init__(self, title: str, before: int, size: int) -> None:
        self._title = title
        self._before = before
        self._size = max(size, 1)
        self._began = time.monotonic()
        self._due = _FIRST_LINE
        self._bar = None
        if on_terminal():
            shape = "{l_bar}{bar}| {elapsed}<{remaining}{postfix}"
            self._bar = tqdm(
                desc=title, total=size, initial=before, delay=0.5, leave=False, bar_format=shape
            )

    def show(self, totals: Totals) -> None:
        done = self._before + totals.size
        made = f"{totals.rows:,} rows and {size_text(totals.nbytes)} made"
        if self._bar is not None:
            self._bar.set_postfix_str(made, refresh=False)
            self._bar.update(done - self._bar.n)
            return
        seconds = time.monotonic() - self._began
        if seconds < self._due:
            return
        self._due = seconds + min(seconds, _LONGEST_GAP)
        text = f"{self._title}: {done / self._size:.1%}, {made} in {tqdm.format_interval(seconds)}"
        if totals.size:
            left = seconds * (self._size - done) / totals.size
            text += f", about {tqdm.format_interval(left)} left"
        say(f"{text}.")

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


class Pulse:
    """A heartbeat thread that sums the ranks' progress by nonblocking allreduce.

    Collective to make, and good for one block of `working`. The main thread calls `add` and
    `totals`. The thread keeps the watchdog quiet, and itself ends the job once one batch has taken
    `timeout` seconds.
    """

    def __init__(
        self, channel: Channel, timeout: float, title: str, before: int, size: int
    ) -> None:
        channel.agree(WHAT)
        self._channel = channel
        self._comm = channel.comm.Dup()
        self._timeout = timeout
        self._display = _Display(title, before, size) if channel.rank == 0 else None
        self._mine = np.zeros(len(Totals._fields), np.int64)
        self._others = self._mine.copy()
        self.stopping = False  # whether any rank has asked all to stop. Any may set it
        self.beats = 0  # of reads, and of batches
        self.place = ""  # the label of the stretch that the rank is working on, for messages
        self._seen_beats = 0
        self._idle = 0.0
        self._looked = time.monotonic()
        self._main = threading.get_ident()
        self._finished = threading.Event()
        self._abandoned = False
        self._thread = threading.Thread(target=self._run, name="hpcload-map", daemon=True)

    @contextlib.contextmanager
    def working(self) -> Iterator[Self]:
        """Run this rank's work, and wait for all. An error stops all ranks, and raises on each."""
        self._thread.start()
        try:
            with self._channel.together(WHAT), progress.reported_to(self):
                try:
                    yield self
                except BaseException:
                    self.stopping = True
                    raise
                finally:
                    self._finished.set()
        except BaseException as error:
            self._abandoned = bool(self._channel.broken) or not hasattr(error, "on_every_rank")
            raise
        finally:
            self._thread.join()
            if self._display is not None:
                self._display.close()
            if not self._abandoned:
                self._comm.Free()

    def add(self, size: int, rows: int = 0, nbytes: int = 0) -> None:
        """Count work of this rank."""
        self._mine += size, rows, nbytes
        self.beats += 1

    def totals(self) -> Totals:
        """Return this rank's work, and that of the others as of a moment ago."""
        return Totals(*(self._mine + self._others).tolist())

    def _run(self) -> None:
        while True:
            self._finished.wait(_ROUND)
            working = not self._finished.is_set()
            mine = np.array([*self._mine, self.stopping, working], np.int64)
            sums = mine.copy()
            request = held(self._comm.Iallreduce(MPI.IN_PLACE, sums))
            pause = _LONGEST_POLL / 64
            while not request.Test():
                if self._abandoned:
                    return
                time.sleep(pause)
                pause = min(2 * pause, _LONGEST_POLL)
                self._watch()
            self._others = (sums - mine)[:-2]
            if sums[-2]:
                self.stopping = True
            if not sums[-1] or self._abandoned:
                return
            self._watch()
            if self._display is not None:
                self._display.show(self.totals())

    def _watch(self) -> None:
        """Abort the job if this rank has made no progress for `timeout` seconds."""
        now = time.monotonic()
        self._idle += min(now - self._looked, _SUSPENDED)
        self._looked = now
        if self._finished.is_set():
            return
        self._channel.beats += 1
        if self.beats != self._seen_beats:
            self._seen_beats = self.beats
            self._idle = 0.0
        if self._idle > self._timeout:
            topology = self._channel.topology
            head = f"{topology.name(topology.rank)} has spent {self._idle:.0f} s on a batch of map"
            tell("stop" if self.stopping else "stuck", head, hosts=[topology.host(topology.rank)])
            abort(
                f"{head}, in {self.place}, now at\n{stacks(self._main).rstrip()}\nThat is past "
                f"init(timeout={self._timeout:g}), which ends the job. If a batch needs so long, "
                "raise that or lower batch_size."
            )
