"""Files that a process would have removed at its exit, had it not been killed.

`hpcload verify` ends each launch by killing it. So the probe records these paths in each rank, and
`cli.verify.launching` removes them afterwards.
"""

import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

_OF_MPI = re.compile(r" (/dev/shm/(?:mpich_|sm_segment|vader_segment)\S*)$", re.M)


def segments(pid: int) -> set[str]:
    """Return the shared memory that the MPI library has made for a process's job."""
    return set(_OF_MPI.findall(Path(f"/proc/{pid}/maps").read_text(errors="replace")))


def watch_temporary_files(listener: Callable[[str], None]) -> None:
    """Give `listener` each file or folder that `tempfile` is about to make."""

    def hear(event: str, args: tuple[Any, ...]) -> None:
        if event in ("tempfile.mkdtemp", "tempfile.mkstemp") and not os.path.lexists(args[0]):
            listener(os.path.abspath(os.fsdecode(args[0])))

    sys.addaudithook(hear)
