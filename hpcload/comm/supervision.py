"""A rank's side of `hpcload launch`.

The supervisor speaks through the environment, and the ranks through marked lines on standard
error. Every launcher carries both, so neither a port nor a shared folder is needed.
"""

import contextlib
import functools
import json
import os
from typing import Any, NotRequired, TypedDict

VARIABLE, MARK = "HPCLOAD_LAUNCH", "\x1ehpcload"
_LONGEST = 300  # characters of a text: Slurm cuts lines at 1,024 bytes


class Restart(TypedDict):
    """A failure that no run's events hold yet. `run` was open, since `began`, or else none was."""

    number: int
    cause: str
    left_out: list[str]
    began: float
    ended: float
    run: NotRequired[str]


class Launch(TypedDict):
    """What the supervisor tells a job. `ranks` is how many were asked for."""

    command: list[str]
    ranks: int
    terminal: bool
    restarts: list[Restart]


@functools.cache
def launch() -> Launch | None:
    """Return what the supervisor has told this job, if there is one."""
    told: Launch | None = json.loads(os.environ.get(VARIABLE, "null"))
    return told


def news(kind: str, text: str = "", **facts: Any) -> bytes:
    """Return a line for the supervisor, or nothing if there is none."""
    line = json.dumps({"kind": kind, "text": text[:_LONGEST], **facts})
    return f"{MARK}{line}\n".encode() if launch() else b""


def tell(kind: str, text: str = "", **facts: Any) -> None:
    """Send `news`."""
    with contextlib.suppress(OSError):
        os.write(2, news(kind, text, **facts))
