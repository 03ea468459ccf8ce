"""The command line of each launcher, with the flags that the MPI at hand needs."""

import os
import re
import signal
from collections.abc import Iterable

from hpcload.cli.launch.allocation import allocated_ranks
from hpcload.comm.mpi import MPI
from hpcload.errors import ArgumentError

Ranks = dict[str, int]  # on each host
HERE = ""  # the host of a job that names none

# Each host has its own, and the launcher sets those of MPI.
_NOT_PASSED_ON = re.compile(r"HOSTNAME|DISPLAY|_|(SSH|XDG|OMPI|PRTE|PMIX)_.*|.*\W.*")


class Launcher:
    """MPICH's mpiexec, which Intel MPI and MVAPICH have too, and the base of the other launchers.

    The threads that probe hosts call its methods at the same time, so those change no state.
    """

    save_signal = signal.SIGTERM  # sent to the launcher when the supervisor gets SIGTERM
    rank_variable = "PMI_RANK"

    def __init__(self, program: str) -> None:
        self.program = program
        self.environment = dict(os.environ)

    def line(self, ranks: Ranks, variables: Iterable[str]) -> list[str]:
        """Return the launcher's part of a command line. The ranks are to inherit `variables`."""
        line = [self.program]
        if HERE not in ranks:
            line += ["-hosts", _with_counts(ranks)]
        return [*line, "-n", str(sum(ranks.values()))]

    def variables(self, ranks: Ranks) -> dict[str, str]:
        """Return the environment of the launcher."""
        return self.environment

    def default_ranks(self) -> Ranks:
        """Return the hosts and ranks of a job that names neither."""
        return allocated_ranks() or {HERE: 1}

    def for_probe(self) -> "Launcher":
        """Return a launcher for a process that needs none of a rank's resources."""
        return self

    def first_host(self, ranks: Ranks) -> str:
        """Return the host that will have rank 0."""
        return next(iter(ranks))


def _with_counts(ranks: Ranks) -> str:
    return ",".join(f"{host}:{count}" for host, count in ranks.items())


def open_mpi_defaults() -> dict[str, str]:
    """Return the variables that Open MPI should have, or none under another library."""
    name, version = MPI.get_vendor()
    if name != "Open MPI":
        return {}
    # A rank that spins in MPI would take the core from its own threads.
    defaults = {"OMPI_MCA_mpi_yield_when_idle": "1"}
    # By default it gives the ranks of a failed job a second or two, in which they do nothing.
    prefix = "PRTE" if version[0] > 4 else "OMPI"
    defaults[f"{prefix}_MCA_odls_base_sigkill_timeout"] = "0"
    if version[0] < 5:  # pt2pt refuses threads, and Debian rules out ucx, which takes them
        defaults["OMPI_MCA_osc"] = "^pt2pt"
    return defaults


class OpenMpi(Launcher):
    """Open MPI's mpiexec."""

    save_signal = signal.SIGUSR1  # on SIGTERM it kills the ranks before they have saved
    rank_variable = "OMPI_COMM_WORLD_RANK"

    def line(self, ranks: Ranks, variables: Iterable[str]) -> list[str]:
        line = [self.program, "--oversubscribe", "--bind-to", "none"]
        if os.geteuid() == 0:
            line.append("--allow-run-as-root")
        if HERE not in ranks:
            line += ["--host", _with_counts(ranks), "--map-by", "slot"]
        for name in variables:  # the other launchers forward them by default
            if not _NOT_PASSED_ON.fullmatch(name):
                line += ["-x", name]
        return [*line, "-n", str(sum(ranks.values()))]


class Pals(Launcher):
    """The mpiexec of HPE Cray systems under PBS."""

    rank_variable = "PALS_RANKID"

    def line(self, ranks: Ranks, variables: Iterable[str]) -> list[str]:
        counts = list(ranks.values())
        *full, last = counts
        if any(count != counts[0] for count in full) or last > counts[0]:
            raise ArgumentError(
                f"PALS gives each host but the last as many ranks, not {_with_counts(ranks)}. "
                f"Make -n a multiple of {len(ranks)}."
            )
        # By default it binds a rank to one core, and runs a copy of Python, away from its library.
        line = [self.program, "--cpu-bind", "none", "--no-transfer"]
        if HERE not in ranks:
            line += ["--hosts", ",".join(ranks)]
        return [*line, "--ppn", str(counts[0]), "-n", str(sum(counts))]
