"""End the whole job when one rank cannot go on."""

import contextlib
import functools
import os
import signal
import socket
import sys
import time
import traceback
from types import TracebackType
from typing import NoReturn

from hpcload.comm.mpi import MPI
from hpcload.comm.supervision import tell


def say(text: str) -> None:
    """Write to standard error in one piece, so that the ranks' lines do not interleave."""
    sys.stderr.write(f"hpcload: {text}\n")
    sys.stderr.flush()


def abort(text: str, code: int = 1) -> NoReturn:
    """Print `text`, and end every rank with MPI_Abort. Any thread may call it."""
    try:
        signal.alarm(15)  # in case MPI itself is stuck
        with contextlib.suppress(OSError, ValueError):
            sys.stdout.flush()
        sys.stderr = sys.__stderr__  # PyTorch's own hook swaps in a buffer that it prints later
        say(text)
        time.sleep(0.3)  # launchers drop the output that they have not yet forwarded
        if MPI.COMM_WORLD.size > 1:
            MPI.COMM_WORLD.Abort(code)
    finally:
        os._exit(code)


def _tell_supervisor(error: BaseException) -> None:
    text = f"{type(error).__name__}: {error}"
    if isinstance(error, KeyboardInterrupt):
        tell("stop", status=130)
    elif isinstance(error, MPI.Exception):  # how a rank may learn that another has died
        tell("lost", text)
    else:  # a repeat is recognised by its line numbers, since its text may hold a time or a host
        lines = [line for _, line in traceback.walk_tb(error.__traceback__)]
        tell("error", text, key=f"{type(error).__name__} {lines[-8:]}")


@functools.cache
def abort_on_uncaught_exception() -> None:
    """Make an uncaught exception end the job, instead of leaving the other ranks waiting."""
    previous = sys.excepthook
    pid = os.getpid()
    rank = MPI.COMM_WORLD.rank
    size = MPI.COMM_WORLD.size

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if os.getpid() == pid:
            _tell_supervisor(error)
        if size == 1 or os.getpid() != pid or MPI.Is_finalized():
            previous(kind, error, trace)
            return
        if rank and getattr(error, "on_every_rank", False):
            time.sleep(2)  # so that only rank 0 prints it, unless that has caught the error
        text = "".join(traceback.format_exception(kind, error, trace))
        code = 130 if kind is KeyboardInterrupt else 1
        abort(f"rank {rank} on {socket.gethostname()} failed, which ends the job:\n{text}", code)

    sys.excepthook = hook
