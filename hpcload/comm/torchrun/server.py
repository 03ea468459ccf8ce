"""The process that stands in for mpiexec beside one rank, whose socket is its standard input.

Like mpiexec it kills the rank if another has died or the launcher has. It never outlives the rank.
"""

import contextlib
import json
import os
import signal
import socket
import sys
import threading
import time

import psutil

from hpcload.comm.abort import say
from hpcload.comm.torchrun.place import Place

_GRACE = 1.0  # seconds for the rank to print its own error, and for the server to notify the others


def _outlives(pid: int, seconds: float) -> bool:
    """Tell whether the rank, which is this process's parent, is still alive after `seconds`."""
    deadline = time.monotonic() + seconds
    while os.getppid() == pid and time.monotonic() < deadline:
        time.sleep(min(0.2, seconds / 50))
    return os.getppid() == pid


def _exit_after(pid: int) -> None:
    """End this process even while it imports PyTorch, or waits for a store that is silent."""
    _outlives(pid, float("inf"))
    time.sleep(_GRACE)
    os._exit(1)


def _serve(connection: socket.socket, place: Place, timeout: float, pid: int, parent: int) -> None:
    from hpcload.comm.torchrun import pmi
    from hpcload.comm.torchrun.meeting import EndedError, Meeting

    def check() -> None:
        if os.getppid() != pid:  # its forks may keep the socket open
            raise EndedError(f"rank {place.rank} has died")
        if place.elastic and psutil.Process(pid).ppid() != parent:
            raise EndedError(f"the launcher of rank {place.rank} has died")

    try:
        meeting = Meeting(place, timeout, check)
        try:
            meeting.gather()
            pmi.serve(connection, place, meeting)
        except (EndedError, OSError, psutil.Error) as error:
            meeting.end(str(error))
            raise
    except RuntimeError as error:  # as all of the store's are
        cause = str(error).partition("\n")[0]
        raise EndedError(f"the store at {place.host}:{place.port} is lost: {cause}") from error


def main() -> None:
    """Serve the rank that has started this process."""
    fields, timeout, pid, parent = json.loads(sys.argv[1])
    place = Place(*fields)
    threading.Thread(target=_exit_after, args=[pid], daemon=True).start()
    connection = socket.socket(fileno=0)
    try:
        # The rank's own limit on the start comes first, and says more.
        _serve(connection, place, timeout + 60, pid, parent)
    except Exception as error:
        if _outlives(pid, _GRACE):
            with contextlib.suppress(OSError):  # the launcher may have had the pipe's other end
                say(f"rank {place.rank} on {socket.gethostname()} is ended, since {error}.")
            os.kill(pid, signal.SIGKILL)
    os._exit(0)


if __name__ == "__main__":
    main()
