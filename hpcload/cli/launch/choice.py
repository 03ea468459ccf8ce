"""Choose the launcher for the MPI library and the scheduler in use."""

import os
import shutil
from pathlib import Path

import mpi4py

from hpcload.cli.launch.launchers import Launcher, OpenMpi, Pals, open_mpi_defaults
from hpcload.cli.launch.slurm import Srun
from hpcload.comm.launch import library, library_file, outer_launcher
from hpcload.errors import ArgumentError, HpcloadError


def _mpiexec(names: tuple[str, ...]) -> str:
    """Find an mpiexec, beside the library if possible: the first on PATH may be another MPI's."""
    # The library lies in <prefix>/lib, or in a folder just below that.
    folders = [str(folder / "bin") for folder in Path(library_file()).parents[1:3]]
    for folder in [*folders, *os.get_exec_path()]:
        for name in names:
            found = shutil.which(name, path=folder)
            if found:
                return found
    raise HpcloadError(f"{library()} has no mpiexec beside it, and there is none on PATH.")


def mpich_launcher(program: str) -> Launcher:
    """Return the launcher for an MPICH `mpiexec`: Cray's PALS, or else Hydra, the base class.

    Both programs have that name, so PALS is known by its folder, such as /opt/cray/pals.
    """
    if "pals" in Path(program).resolve().parts:
        return Pals(program)
    return Launcher(program)


def find_launcher(command: str = "launch") -> Launcher:
    """Return the launcher of the MPI library that mpi4py loads, without calling MPI_Init.

    Raises ArgumentError if a launcher has itself started several copies of `hpcload <command>`.
    """
    outer = outer_launcher()
    if outer:
        name, count = outer
        raise ArgumentError(
            f"{name} has started {count} of this command, and each would start a job. "
            f"Run `hpcload {command}` by itself."
        )
    mpi4py.rc.initialize = mpi4py.rc.finalize = False
    try:
        defaults = open_mpi_defaults()
    except RuntimeError as error:
        raise HpcloadError(str(error)) from error
    if "SLURM_JOB_NODELIST" in os.environ:
        launcher: Launcher = Srun("srun")
    elif defaults:  # only Open MPI has any
        launcher = OpenMpi(_mpiexec(("mpiexec.openmpi", "mpiexec")))
    else:
        launcher = mpich_launcher(_mpiexec(("mpiexec.hydra", "mpiexec")))
    launcher.environment = defaults | launcher.environment
    return launcher
