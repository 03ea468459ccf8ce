"""A rank's side of `hpcload launch`.

The supervisor speaks through the environment, and the ranks through marked lines on standard
error. Every launcher carries both, so neither a port nor a shared folder is needed. A line has the
job's own random mark, a length, and so much JSON, so that no other output passes for one.
"""

import contextlib
import functools
import json
import os
from typing import Any, NotRequired, TypedDict

VARIABLE = "HPCLOAD_LAUNCH"
RUN_ID_PREFIX = "hpcload-"  # of the TORCHELASTIC_RUN_ID that the supervisor sets
_LONGEST = 400  # bytes of a text, as JSON has it: Slurm cuts lines at 1,024


class Restart(TypedDict):
    """A failure that no run's events hold yet. `run` was open, since `began`, or else none was."""

    number: int
    cause: str
    left_out: list[str]
    began: float
    ended: float
    run: NotRequired[str]


class Launch(TypedDict):
    """What the supervisor tells a job. `ranks` is how many were asked for, and `size` it has.

    `counts` are its ranks on each host.
    """

    command: list[str]
    ranks: int
    size: int
    counts: list[int]
    mark: str
    terminal: bool
    restarts: list[Restart]


@functools.cache
def launch() -> Launch | None:
    """Return what the supervisor has told this job, if there is one."""
    # Taken away, since a program that a rank starts is no rank.
    told: Launch | None = json.loads(os.environ.pop(VARIABLE, "null"))
    return told


def launched_ranks(size: int) -> int:
    """Return the ranks that a job of `size` began with. Part of a job counts as it is."""
    return told["ranks"] if (told := launch()) and told["size"] == size else size


def news(kind: str, text: str = "", **facts: Any) -> bytes:
    """Return a line for the supervisor, or nothing if there is none."""
    told = launch()
    if told is None:
        return b""
    text = text[:_LONGEST]
    while len(json.dumps(text)) > _LONGEST:
        text = text[:-1]
    line = json.dumps({"kind": kind, "text": text, **facts})
    return f"{told['mark']}{len(line)}{line}\n".encode()


def tell(kind: str, text: str = "", **facts: Any) -> None:
    """Send `news`."""
    with contextlib.suppress(OSError):
        os.write(2, news(kind, text, **facts))
