"""A rank's side of `hpcload launch`.

The supervisor passes its state in an environment variable, and the ranks report in marked lines on
standard error. Every launcher carries both, so neither a port nor a shared folder is needed. A line
has the job's random mark, a length, and that much JSON, so that no other output passes for one.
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
    """A restart that no Run has logged yet. `run` is the Run that was open when the job failed."""

    number: int
    cause: str
    left_out: list[str]
    began: float
    ended: float
    run: NotRequired[str]


class Launch(TypedDict):
    """The supervisor's state, as a job gets it.

    `ranks` is how many were asked for, `size` how many it has, and `counts` how many on each host.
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
    """Return the supervisor's state, or None outside `hpcload launch`."""
    # Removed from the environment, since a program that a rank starts is no rank.
    launched: Launch | None = json.loads(os.environ.pop(VARIABLE, "null"))
    return launched


def launched_ranks(size: int) -> int:
    """Return the rank count first asked for, if a world of `size` is the whole job, or `size`."""
    launched = launch()
    if launched and launched["size"] == size:
        return launched["ranks"]
    return size


def news(kind: str, text: str = "", **facts: Any) -> bytes:
    """Return a line for the supervisor, or nothing if there is none."""
    launched = launch()
    if launched is None:
        return b""
    text = text[:_LONGEST]
    while len(json.dumps(text)) > _LONGEST:
        text = text[:-1]
    line = json.dumps({"kind": kind, "text": text, **facts})
    return f"{launched['mark']}{len(line)}{line}\n".encode()


def tell(kind: str, text: str = "", **facts: Any) -> None:
    """Send a line to the supervisor, if there is one. Any thread may call it."""
    with contextlib.suppress(OSError):
        os.write(2, news(kind, text, **facts))
