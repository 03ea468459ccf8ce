"""The hosts that PBS, LSF or Grid Engine has given this job."""

import os
from collections import Counter
from pathlib import Path

from hpcload.errors import HpcloadError


def _lines(variable: str) -> list[list[str]]:
    lines = Path(os.environ[variable]).read_text().splitlines()
    return [line.split() for line in lines if line.strip()]


def _pbs(variable: str) -> list[tuple[str, str]]:
    """Read a file with a line for each slot."""
    return [(words[0], "1") for words in _lines(variable)]


def _lsf(variable: str) -> list[tuple[str, str]]:
    """Read "a 4 b 2"."""
    words = os.environ[variable].split()
    return list(zip(words[::2], words[1::2], strict=True))


def _grid_engine(variable: str) -> list[tuple[str, str]]:
    """Read a file whose lines begin with a host and its slots."""
    return [(host, slots) for host, slots, *_ in _lines(variable)]


_READERS = {"PBS_NODEFILE": _pbs, "LSB_MCPU_HOSTS": _lsf, "PE_HOSTFILE": _grid_engine}


def allocated_ranks() -> dict[str, int]:
    """Return the slots of each host, or nothing outside such a job."""
    variable = next((name for name in _READERS if os.environ.get(name)), None)
    if variable is None:
        return {}
    ranks = Counter[str]()
    try:
        for host, slots in _READERS[variable](variable):
            ranks[host] += int(slots)
        ranks = +ranks  # drops the hosts with no slots
        if not ranks:
            raise ValueError("it names none")
    except (OSError, ValueError) as error:
        raise HpcloadError(
            f"The job's hosts cannot be read from ${variable}: {error}. Run this on the job's "
            "first host, or unset that variable."
        ) from error
    return dict(ranks)
