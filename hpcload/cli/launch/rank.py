"""The parent of each rank: it sets the thread count, shows that its host lives, and tells the end.

Launchers differ in what they say of a dead rank, and say nothing of a host that is cut off. This
runs as a script that imports nothing of hpcload, so that it adds only milliseconds to a start.
"""

import ctypes
import json
import os
import signal
import sys

_LOCAL_RANK = "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID"
_LOCAL_SIZE = "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"
_PR_SET_PDEATHSIG = 1
# Launchers send these to the whole process group, so the rank has them already.
_FOR_THE_RANK = {signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}


def die_with_parent() -> None:
    """Have the kernel kill this process when its parent ends."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))


def _number(variables: tuple[str, ...], default: int) -> int:
    return next((int(os.environ[name]) for name in variables if name in os.environ), default)


def _become(command: list[str]) -> None:
    die_with_parent()
    for number in signal.SIGPIPE, signal.SIGXFSZ:  # which Python ignores
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        advice = " Put `python` before it." * command[0].endswith(".py")
        os.write(2, f"hpcload: {command[0]} cannot be run: {error.strerror}.{advice}\n".encode())
    os._exit(127)


def main(variable: str, mark: str) -> int:
    """Run the command that the supervisor has put in `variable`, and return its status."""

    def tell(kind: str, **facts: int) -> None:
        news = json.dumps({"kind": kind, "host": os.uname().nodename, **facts})
        os.write(2, f"{bytes.fromhex(mark).decode()}{news}\n".encode())

    threads = max(len(os.sched_getaffinity(0)) // _number(_LOCAL_SIZE, 1), 1)
    os.environ.setdefault("OMP_NUM_THREADS", str(threads))
    die_with_parent()
    if not (child := os.fork()):
        _become(json.loads(os.environ[variable])["command"])
    signal.pthread_sigmask(signal.SIG_BLOCK, {*_FOR_THE_RANK, signal.SIGCHLD})
    while not (ended := os.waitpid(child, os.WNOHANG))[0]:
        if _number(_LOCAL_RANK, 0) == 0:
            tell("alive")
        signal.sigtimedwait([signal.SIGCHLD], 1)
    status = os.waitstatus_to_exitcode(ended[1])
    status = status if status >= 0 else 128 - status  # as a shell has it
    tell("exit" if status else "done", status=status)
    return status


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
