"""Identify the launcher and the MPI library, and check at `init` that they fit together."""

import atexit
import contextlib
import functools
import os
import re
import socket
import subprocess
import sys

import psutil

from hpcload.comm.mpi import MPI
from hpcload.comm.supervision import launch, news, tell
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


def library_file() -> str:
    """Return the path of the MPI library in use, or of mpi4py's module if it has another name."""
    MPI.get_vendor()  # loads it
    paths = (each.path for each in psutil.Process().memory_maps())
    return next((path for path in paths if re.search(r"/libmpi[^/]*$", path)), MPI.__file__)


def starting(timeout: float) -> Alarm:
    """Return a time limit for `init`, during which the watchdog cannot reach the other ranks."""
    soon = min(60.0, timeout / 3 + _STARTING)
    late = timeout + _STARTING
    wait = f"process {os.getpid()} on {socket.gethostname()} has waited"
    cause = "s in init. Some rank has not called it: look for its own error above."
    warning = f"hpcload: warning: {wait} {soon:.0f} {cause}\n"
    verdict = f"hpcload: {wait} {late:.0f} {cause} That is past the timeout, which ends the job.\n"
    tell("in MPI")
    atexit.register(tell, "out of MPI")
    for_supervisor = news("stuck", "a rank did not reach init")
    return Alarm(soon, warning.encode(), late, for_supervisor + verdict.encode())


def outer_launcher() -> tuple[str, int] | None:
    """Return the launcher that has started this as one of several processes, and their number."""
    variable = next((name for name in _LAUNCHERS if name in os.environ), None)
    if variable is None:
        return None
    count = int(os.environ[variable])
    if count <= 1:
        return None
    if os.environ.get("SLURM_STEP_NUM_TASKS") == os.environ[variable]:
        return "srun", count
    return _LAUNCHERS[variable], count


def fitting_plugin(version: str, default: str) -> str:
    """Return Slurm's PMI plugin for the MPI of this `version`: the site's `default` if it fits."""
    if "Open MPI" in version:
        plugins = ["pmix"]
    elif "CRAY MPICH" in version:
        plugins = ["cray_shasta", "pmi2", "pmix"]
    elif re.search("--with-pmi(x|=pmix|lib=pmix)", version):
        plugins = ["pmix"]
    else:
        plugins = ["pmi2"]
    if default.startswith(tuple(plugins)):
        return default
    return plugins[0]


def slurm_plugin() -> str:
    """Return what `srun --mpi=` should be for the library in use."""
    config = ""
    with contextlib.suppress(OSError, subprocess.SubprocessError):  # a container has no scontrol
        config = subprocess.check_output(["scontrol", "show", "config"], text=True, timeout=20)
    default = re.search(r"^MpiDefault *= *(\S+)", config, re.M)
    return fitting_plugin(MPI.Get_library_version(), default[1] if default else "")


def check_launch() -> None:
    """Refuse to run as one of several worlds of size 1."""
    if MPI.COMM_WORLD.size > 1:
        return
    outer = outer_launcher()
    if outer is None:
        return
    launcher, count = outer
    fix = "Use `hpcload launch`, or the mpiexec that came with that library."
    if launcher == "srun":
        fix = f"Use `hpcload launch`, or `srun --mpi={slurm_plugin()}`."
    raise HpcloadError(
        f"{launcher} started {count} processes, but {library()} made each a world of size 1, so "
        f"each would train alone. {fix}"
    )


@functools.cache
def on_terminal() -> bool:
    """Tell whether this rank's errors reach a terminal, though a launcher may pipe them there."""
    if sys.stderr.isatty():
        return True
    supervised = launch()
    if supervised:
        return supervised["terminal"]
    with contextlib.suppress(psutil.Error, OSError):
        for parent in psutil.Process().parents()[:3]:
            if parent.name().startswith(("mpiexec", "mpirun", "prterun")):
                piped = os.readlink("/proc/self/fd/2").startswith("pipe:")
                target = os.readlink(f"/proc/{parent.pid}/fd/2")
                return piped and target.startswith(("/dev/pts/", "/dev/tty"))
    return False


def check_threads() -> None:
    """Start MPI if need be, and refuse one without MPI_THREAD_MULTIPLE."""
    if MPI.Is_finalized():
        raise HpcloadError("MPI has been finalised, and cannot be started twice in one process.")
    if not MPI.Is_initialized():
        MPI.Init_thread(MPI.THREAD_MULTIPLE)
    if MPI.Query_thread() != MPI.THREAD_MULTIPLE:
        raise HpcloadError(
            f"{library()} was started without MPI_THREAD_MULTIPLE, which the watchdog needs. "
            "Leave mpi4py.rc.thread_level at its default, or use a build with thread support."
        )
