"""What the launcher and the MPI library made of the processes."""

import contextlib
import functools
import os
import socket
import sys

import psutil

from hpcload.comm.mpi import MPI
from hpcload.errors import HpcloadError
from hpcload.kernels.alarm import Alarm

_STARTING = 10.0  # seconds that MPI itself may need, however short the timeout

# The innermost launcher comes first. SLURM_NTASKS is also set for a plain `python` in a job.
_LAUNCHERS = {
    "OMPI_COMM_WORLD_SIZE": "Open MPI's mpiexec",
    "PMI_SIZE": "MPICH's mpiexec",
    "SLURM_STEP_NUM_TASKS": "srun",
}


def library() -> str:
    """Return the name and version of the MPI library in use."""
    name, version = MPI.get_vendor()
    return f"{name} {'.'.join(map(str, version))}"


def starting(timeout: float) -> Alarm:
    """Return a time limit for the start, when the watchdog cannot yet reach the other ranks."""
    soon, late = min(60.0, timeout / 3 + _STARTING), timeout + _STARTING
    wait = f"process {os.getpid()} on {socket.gethostname()} has waited"
    cause = "s in init. Some rank has not called it: look for its own error above."
    warning = f"hpcload: warning: {wait} {soon:.0f} {cause}\n"
    verdict = f"hpcload: {wait} {late:.0f} {cause} That is past the timeout, which ends the job.\n"
    return Alarm(soon, warning.encode(), late, verdict.encode())


def check_launch() -> None:
    """Refuse to run as one of several worlds of size 1."""
    variable = next((name for name in _LAUNCHERS if name in os.environ), None)
    if variable is None or MPI.COMM_WORLD.size > 1 or int(os.environ[variable]) <= 1:
        return
    launcher, fix = _LAUNCHERS[variable], "Use the mpiexec that came with that library."
    if os.environ.get("SLURM_STEP_NUM_TASKS") == os.environ[variable]:
        plugin = "pmix" if MPI.get_vendor()[0] == "Open MPI" else "pmi2"
        launcher, fix = "srun", f"Launch with `srun --mpi={plugin}`."
    raise HpcloadError(
        f"{launcher} started {os.environ[variable]} processes, but {library()} made each a world "
        f"of size 1, so each would train alone. {fix}"
    )


@functools.cache
def on_terminal() -> bool:
    """Tell whether this rank's errors reach a terminal, though a launcher may pipe them there."""
    if sys.stderr.isatty():
        return True
    with contextlib.suppress(psutil.Error, OSError):
        for parent in psutil.Process().parents()[:3]:
            if parent.name().startswith(("mpiexec", "mpirun", "prterun")):
                piped = os.readlink("/proc/self/fd/2").startswith("pipe:")
                target = os.readlink(f"/proc/{parent.pid}/fd/2")
                return piped and target.startswith(("/dev/pts/", "/dev/tty"))
    return False


def check_threads() -> None:
    """Refuse an MPI that our threads may not call."""
    if MPI.Is_finalized():
        raise HpcloadError("MPI has been finalised, and cannot be started twice in one process.")
    if not MPI.Is_initialized():
        MPI.Init_thread(MPI.THREAD_MULTIPLE)
    if MPI.Query_thread() != MPI.THREAD_MULTIPLE:
        raise HpcloadError(
            f"{library()} was started without MPI_THREAD_MULTIPLE, which the watchdog needs. "
            "Leave mpi4py.rc.thread_level at its default, or use a build with thread support."
        )
