"""Drive MPI's progress while the main thread computes.

Over TCP, a one-sided read waits until its target next enters MPI.
"""

from __future__ import annotations

import ctypes
import math
import threading

from hpcload.comm.channel import Tag
from hpcload.comm.mpi import MPI
from hpcload.kernels.probe import Probe


def probe(comm: MPI.Comm, tag: int) -> Probe:
    """Return a `Probe`, which waits for a message with `tag` without the GIL or a busy core."""
    # Looked up through mpi4py's own module, so it is the library that mpi4py chose.
    iprobe = ctypes.cast(ctypes.CDLL(MPI.__file__).MPI_Iprobe, ctypes.c_void_p)
    return Probe(iprobe.value or 0, comm.handle, MPI.ANY_SOURCE, tag)


class Progress:
    """A thread that serves other ranks' one-sided reads."""

    def __init__(self, comm: MPI.Intracomm) -> None:
        self._probe = probe(comm, Tag.NEVER_SENT)
        self._thread = threading.Thread(
            target=self._probe.wait, args=(math.inf,), name="hpcload-progress", daemon=True
        )
        self._thread.start()

    def close(self) -> None:
        """Stop the thread."""
        self._probe.stop()
        self._thread.join()
