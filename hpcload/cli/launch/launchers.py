"""The command line of each launcher, with the flags that the MPI at hand needs."""

import os
import re
import shutil
import signal
import subprocess
from collections.abc import Iterable
from pathlib import Path

import mpi4py

from hpcload.cli.launch.rank import slurm_counts
from hpcload.comm.launch import library, library_file, outer_launcher, slurm_plugin
from hpcload.comm.mpi import MPI
from hpcload.errors import ArgumentError, HpcloadError

Ranks = dict[str, int]  # on each host
HERE = ""  # the host of a job that names none

# Each host has its own, and the launcher sets those of MPI.
_NOT_PASSED_ON = re.compile(r"HOSTNAME|DISPLAY|_|(SSH|XDG|OMPI|PRTE|PMIX)_.*|.*\W.*")
# These would have srun place the ranks otherwise, or send their news elsewhere.
_OVERRULING = "SLURM_NTASKS_PER_NODE", "SLURM_STDERRMODE", "SRUN_ERROR"


class Launcher:
    """MPICH's mpiexec, which Intel MPI and MVAPICH have too."""

    save_signal = signal.SIGTERM  # what a SIGTERM is passed on as
    rank_variable = "PMI_RANK"

    def __init__(self, program: str) -> None:
        self.program, self.environment = program, dict(os.environ)

    def line(self, ranks: Ranks, variables: Iterable[str]) -> list[str]:
        """Return what precedes a command whose ranks are to have those `variables`."""
        hosts = [] if HERE in ranks else ["-hosts", _with_counts(ranks)]
        return [self.program, *hosts, "-n", str(sum(ranks.values()))]

    def variables(self, ranks: Ranks) -> dict[str, str]:
        """Return the environment of the launcher."""
        return self.environment

    def default_ranks(self) -> Ranks:
        """Return the hosts and ranks of a job that names neither."""
        return {HERE: 1}

    def first_host(self, ranks: Ranks) -> str:
        """Return the host that will have rank 0."""
        return next(iter(ranks))


def _with_counts(ranks: Ranks) -> str:
    return ",".join(f"{host}:{count}" for host, count in ranks.items())


def _open_mpi_defaults() -> dict[str, str]:
    name, version = MPI.get_vendor()
    if name != "Open MPI":
        return {}
    # A rank that spins in MPI would take the core from its own threads.
    defaults = {"OMPI_MCA_mpi_yield_when_idle": "1"}
    # By default it gives the ranks of a failed job a second or two, in which they do nothing.
    defaults[f"{'PRTE' if version[0] > 4 else 'OMPI'}_MCA_odls_base_sigkill_timeout"] = "0"
    if version[0] < 5:  # pt2pt refuses threads, and Debian rules out ucx, which takes them
        defaults["OMPI_MCA_osc"] = "^pt2pt"
    return defaults


class OpenMpi(Launcher):
    """Open MPI's mpiexec."""

    save_signal = signal.SIGUSR1  # on SIGTERM it kills the ranks before they have saved
    rank_variable = "OMPI_COMM_WORLD_RANK"

    def line(self, ranks: Ranks, variables: Iterable[str]) -> list[str]:
        line = [self.program, "--oversubscribe", "--bind-to", "none"]
        line += ["--allow-run-as-root"] * (os.geteuid() == 0)
        if HERE not in ranks:
            line += ["--host", _with_counts(ranks), "--map-by", "slot"]
        for name in variables:  # as the other launchers do unasked
            line += [] if _NOT_PASSED_ON.fullmatch(name) else ["-x", name]
        return [*line, "-n", str(sum(ranks.values()))]


class Srun(Launcher):
    """Slurm's srun, within an allocation."""

    save_signal = signal.SIGUSR1  # on SIGTERM it kills the ranks
    rank_variable = "SLURM_PROCID"

    def __init__(self, program: str) -> None:
        super().__init__(program)
        env = self.environment
        line = ["scontrol", "show", "hostnames", env["SLURM_JOB_NODELIST"]]
        hosts = subprocess.run(line, capture_output=True, text=True, check=True).stdout.split()
        self._tasks, self._cpus = (
            dict(zip(hosts, slurm_counts(env[name]), strict=True))
            for name in ("SLURM_TASKS_PER_NODE", "SLURM_JOB_CPUS_PER_NODE")
        )
        self._plugin = env.get("SLURM_MPI_TYPE") or slurm_plugin()
        for name in _OVERRULING:
            env.pop(name, None)

    def _cpus_a_rank(self, ranks: Ranks) -> int:
        if unknown := ranks.keys() - self._cpus.keys():
            raise ArgumentError(
                f"--hosts names {unknown.pop()}, but the allocation has {', '.join(self._cpus)}."
            )
        most = min(self._cpus[host] // count for host, count in ranks.items())
        return min(most, int(self.environment.get("SLURM_CPUS_PER_TASK", most)))

    def line(self, ranks: Ranks, variables: Iterable[str]) -> list[str]:
        # A step that has lost a node keeps its share of the others, hence --overlap.
        line = [self.program, f"--mpi={self._plugin}", "--overlap", "--kill-on-bad-exit"]
        line += ["--disable-status", f"--nodes={len(ranks)}", f"--ntasks={sum(ranks.values())}"]
        cpus, counts = self._cpus_a_rank(ranks), set(ranks.values())
        line += [f"--cpus-per-task={cpus}"] if cpus else ["--overcommit"]
        # Uneven counts are left to Slurm: under --distribution=arbitrary, MPICH takes each rank
        # for a node of its own.
        line += [f"--ntasks-per-node={counts.pop()}"] if len(counts) == 1 else []
        return [*line, f"--nodelist={','.join(ranks)}"]

    def variables(self, ranks: Ranks) -> dict[str, str]:
        return {"OMP_NUM_THREADS": str(self._cpus_a_rank(ranks) or 1), **self.environment}

    def default_ranks(self) -> Ranks:
        return self._tasks

    def first_host(self, ranks: Ranks) -> str:
        return next(host for host in self._tasks if host in ranks)  # whatever --nodelist's order


def _mpiexec(names: tuple[str, ...]) -> str:
    """Return the one beside the library, since the first on PATH may be another MPI's."""
    folders = [str(folder / "bin") for folder in Path(library_file()).parents[1:3]]
    for folder in [*folders, *os.get_exec_path()]:
        for name in names:
            if found := shutil.which(name, path=folder):
                return found
    raise HpcloadError(f"{library()} has no mpiexec beside it, and there is none on PATH.")


def find_launcher(command: str = "launch") -> Launcher:
    """Return the launcher of the MPI that mpi4py loads here, without starting that."""
    if outer := outer_launcher():
        raise ArgumentError(
            f"{outer[0]} has started {outer[1]} of this command, and each would start a job. "
            f"Run `hpcload {command}` by itself."
        )
    mpi4py.rc.initialize = mpi4py.rc.finalize = False
    try:
        defaults = _open_mpi_defaults()
    except RuntimeError as error:
        raise HpcloadError(str(error)) from error
    if "SLURM_JOB_NODELIST" in os.environ:
        launcher: Launcher = Srun("srun")
    elif defaults:
        launcher = OpenMpi(_mpiexec(("mpiexec.openmpi", "mpiexec")))
    else:
        launcher = Launcher(_mpiexec(("mpiexec.hydra", "mpiexec")))
    launcher.environment = defaults | launcher.environment
    return launcher
