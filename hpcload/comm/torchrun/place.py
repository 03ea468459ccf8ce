"""Read this process's rank from RANK, WORLD_SIZE and their like, as torchrun sets them.

Launchers nest, and children inherit their variables, so most of this decides whether those
variables describe this process at all.
"""

import contextlib
import os
import socket
from collections.abc import Mapping
from typing import NamedTuple

import psutil

from hpcload.comm.launch import outer_launcher
from hpcload.comm.supervision import RUN_ID_PREFIX
from hpcload.errors import HpcloadError

OTHER_LAUNCHERS = "Start the program with `hpcload launch` or `torchrun`."

_TAKEN = "HPCLOAD_PLACE_TAKEN"
_RANK_PROCESS = "HPCLOAD_RANK_PROCESS"
_ELASTIC = "TORCHELASTIC_RUN_ID"
_OF_TORCH = "RANK", "WORLD_SIZE", "MASTER_PORT", _ELASTIC
_OF_MPI = (
    "OMPI_COMM_WORLD_RANK",
    "OMPI_COMM_WORLD_SIZE",
    "PMI_RANK",
    "PMI_SIZE",
    "SLURM_PROCID",
    "SLURM_STEP_ID",
    "SLURM_STEP_NUM_TASKS",
)


class Place(NamedTuple):
    """A rank of a job whose TCPStore is at `host` and `port`.

    Rank 0 serves that store, unless torchrun's `agents` do. `elastic` says that torchrun is the
    launcher. The default is a process that runs alone.
    """

    rank: int = 0
    size: int = 1
    host: str = ""
    port: int = 0
    agents: bool = False
    elastic: bool = False

    def origin(self) -> str:
        """Return how messages refer to the launch."""
        if self.elastic:
            return f"torchrun started {self.size} processes"
        return f"WORLD_SIZE says that this is one of {self.size} processes"


def _values(names: tuple[str, ...], environment: Mapping[str, str]) -> str:
    return ",".join(environment.get(name, "") for name in names)


def _number(name: str, least: int, most: int) -> int:
    text = os.environ[name].strip()
    if not text.isdecimal() or not least <= int(text) <= most:
        raise HpcloadError(f"{name} must be an integer from {least} to {most}, not {text!r}.")
    return int(text)


def _is_within_mpi(size: int, mpi_size: int) -> bool:
    """Tell whether PyTorch's variables come from a launcher that MPI's launcher has started."""
    if _ELASTIC not in os.environ and size <= mpi_size:
        return False  # `hpcload launch` or a job script has set them for the same ranks
    own = (_ELASTIC if _ELASTIC in os.environ else "WORLD_SIZE",)
    # A launcher lacks the values that it gives its children.
    with contextlib.suppress(psutil.Error):  # Slurm's daemon is another user's
        for parent in psutil.Process().parents():
            environment = parent.environ()
            if _values(_OF_MPI, environment) != _values(_OF_MPI, os.environ):
                return False
            if _values(own, environment) != _values(own, os.environ):
                return True
    return False


def _process(pid: int) -> str:
    return f"{socket.gethostname()}:{pid}"


def _place_under_mpi() -> Place | None:
    """Return None to leave the place to MPI, unless this is a rank's child, which runs alone.

    A child has the rank's variables, but the launcher would not answer it.
    """
    if os.environ.get(_RANK_PROCESS) == _process(os.getppid()):
        return Place()
    return None


def note_rank_process() -> None:
    """Let this process's children know that MPI's launcher has started it, and not them."""
    if _place_under_mpi() is None and not os.environ.keys().isdisjoint(_OF_MPI):
        os.environ[_RANK_PROCESS] = _process(os.getpid())


def find_place() -> Place | None:
    """Return this process's place, or None if MPI's own launcher decides it."""
    if os.environ.get("WORLD_SIZE", "") in ("", "0", "-1"):  # as scripts say "not distributed"
        return _place_under_mpi()
    size = _number("WORLD_SIZE", 1, 2**31 - 1)
    elastic = _ELASTIC in os.environ
    outer = outer_launcher()
    if outer and not _is_within_mpi(size, outer[1]):
        return _place_under_mpi()
    if size == 1 or os.environ.get(_TAKEN) == _values(_OF_TORCH, os.environ):
        if elastic or outer:
            return Place()
        return _place_under_mpi()
    if not outer and os.environ.get(_ELASTIC, "").startswith(RUN_ID_PREFIX):
        return None  # `hpcload launch` has used a launcher, such as PALS, that MPI alone knows
    missing = [name for name in ("RANK", "MASTER_ADDR", "MASTER_PORT") if not os.environ.get(name)]
    if missing:
        raise HpcloadError(
            f"{Place(size=size).origin()}, but without {' and '.join(missing)} they cannot be "
            f"joined, so each would train alone. {OTHER_LAUNCHERS} If this process is meant to be "
            "alone, unset WORLD_SIZE."
        )
    return Place(
        rank=_number("RANK", 0, size - 1),
        size=size,
        host=os.environ["MASTER_ADDR"],
        port=_number("MASTER_PORT", 1, 65535),
        agents=os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True",
        elastic=elastic,
    )


def take_place() -> None:
    """Mark this rank's variables as used, so that a program that inherits them runs alone."""
    if "WORLD_SIZE" in os.environ:
        os.environ[_TAKEN] = _values(_OF_TORCH, os.environ)
