"""Start MPI in a rank. Under torchrun, give it a PMI server so that the ranks form one world."""

import contextlib
import ctypes
import importlib.util
import json
import multiprocessing
import os
import signal
import socket
import sys
from collections.abc import Iterator

import mpi4py

from hpcload.comm.abort import abort_on_uncaught_exception
from hpcload.comm.launch import check_launch, check_threads, fitting_plugin, library
from hpcload.comm.mpi import MPI
from hpcload.comm.torchrun.place import (
    OTHER_LAUNCHERS,
    Place,
    find_place,
    note_rank_process,
    take_place,
)
from hpcload.errors import HpcloadError
from hpcload.extras import require

# The prefixes of the variables by which MPI would find an outer launcher, such as srun.
_OUTER = "PMI_", "PMIX_", "MPI_LOCAL", "OMPI_COMM_WORLD_", "SLURM_"


@contextlib.contextmanager
def _environment(**variables: str) -> Iterator[None]:
    """Set these variables and hide an outer launcher's, for a block. Children inherit none."""
    hidden = [name for name in os.environ if name.startswith(_OUTER) or name in variables]
    before = {name: os.environ.pop(name) for name in hidden}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)


def _refusal(place: Place, cause: str, fix: str) -> HpcloadError:
    return HpcloadError(f"{place.origin()}, but {cause}, so each would train alone. {fix}")


def _wrong_library(place: Place) -> HpcloadError:
    cause = f"{library()} cannot join processes that another launcher has started"
    fix = "Use `hpcload launch`, which sets the same variables, or MPICH (the 'mpich' extra)."
    return _refusal(place, cause, fix)


def _check_process(place: Place) -> None:
    if multiprocessing.parent_process() and multiprocessing.get_start_method() != "spawn":
        cause = "forked processes cannot be joined, since they exit without ending MPI"
        raise _refusal(place, cause, f'{OTHER_LAUNCHERS} Or use the start method "spawn".')
    if importlib.util.find_spec("torch") is None:
        raise _refusal(place, "only PyTorch can join them", "Install hpcload's 'torch' extra.")


def _serve_store(place: Place) -> None:
    """Open the store as PyTorch's own rank 0 would, and share it with any process group."""
    store = require("torch.distributed", "torch").TCPStore(
        place.host, place.port, is_master=True, wait_for_workers=False, multi_tenant=True
    )
    # MPI ends after Python has freed its modules, and needs the store until then.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(store))


def _start_server(place: Place, timeout: float) -> int:
    """Return a socket to a new PMI server. It is a process, since MPI starts with the GIL held."""
    ours, theirs = socket.socketpair()
    arguments = json.dumps([place, timeout, os.getpid(), os.getppid()])
    with theirs:
        os.posix_spawn(
            sys.executable,
            [sys.executable, "-P", "-m", "hpcload.comm.torchrun.server", arguments],
            {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            file_actions=[(os.POSIX_SPAWN_DUP2, theirs.fileno(), 0)],
            # Signals go to the rank's whole group, and the rank may yet save and end MPI.
            setsigmask=signal.valid_signals(),
        )
    return ours.detach()


def _join(place: Place, timeout: float) -> None:
    if place.size == 1:
        with _environment():
            check_threads()
        return
    _check_process(place)
    mpi4py.rc.initialize = False
    mpi4py.rc.finalize = True
    if fitting_plugin(MPI.Get_library_version(), "") == "pmix":
        raise _wrong_library(place)
    if place.rank == 0 and not place.agents:
        _serve_store(place)
    with _environment(
        PMI_FD=str(_start_server(place, timeout)),
        PMI_RANK=str(place.rank),
        PMI_SIZE=str(place.size),
        MPIR_CVAR_PMI_VERSION="1",
    ):
        check_threads()
    if MPI.COMM_WORLD.size != place.size:
        raise _wrong_library(place)


def _check_alone(place: Place | None) -> None:
    """Refuse to be a world of size 1 in a job that PyTorch knows to be larger."""
    if place and place.size > 1:
        fix = "Call hpcload.init() before anything imports mpi4py.MPI, or use `hpcload launch`."
        raise _refusal(place, "MPI was started before hpcload.init() could join them", fix)
    dist = sys.modules.get("torch.distributed")
    if dist and dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
        raise HpcloadError(
            f"PyTorch's process group has {dist.get_world_size()} ranks, but MPI knows only this "
            f"one, so each would train alone. {OTHER_LAUNCHERS} Or set RANK, WORLD_SIZE, "
            "MASTER_ADDR and MASTER_PORT in each process before the first hpcload.init()."
        )


def start_mpi(comm: object, timeout: float) -> None:
    """Start MPI if need be, as one world of the innermost launcher's processes. Collective."""
    started = "mpi4py.MPI" in sys.modules and MPI.Is_initialized()
    if not started:
        place = find_place()
        if place:
            _join(place, timeout)
    check_threads()
    abort_on_uncaught_exception()
    note_rank_process()
    if MPI.COMM_WORLD.size > 1:
        take_place()
    elif comm is not MPI.COMM_SELF:  # which asks to be alone
        place = find_place()
        if place is None and comm is None:
            check_launch()
        _check_alone(place)
