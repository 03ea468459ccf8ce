"""Requests from `hpcload set` to a live job, as files in the run's directory.

Whoever first removes a request's file has it: the job to apply it, or the sender to withdraw it.
Both sides list the folder and never ask for a name, since NFS remembers for up to a minute that a
name was missing, and checks a listing afresh.

The command calls `send` in its own process. The job's rank 0 calls `take_requests` and `reply`
within `run.step`, at most about once a second.
"""

import json
import os
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hpcload.errors import ArgumentError, DeadlineError

_FOLDER = "inbox"


def _put(path: Path, content: Any) -> None:
    draft = path.with_suffix(".draft")
    draft.write_text(json.dumps(content))
    draft.rename(path)


def make(directory: Path) -> None:
    """Make the folder, so that it is never found missing."""
    (directory / _FOLDER).mkdir(exist_ok=True)


def take_requests(directory: Path) -> Iterator[tuple[Path, dict[str, str]]]:
    """Yield each waiting request, with the path for its reply."""
    for path in sorted((directory / _FOLDER).glob("*.request")):
        try:
            request = json.loads(path.read_bytes())
            path.unlink()
        except FileNotFoundError:
            continue
        if request["expires"] > time.time():  # its sender may have been killed
            yield path.with_suffix(".reply"), request["values"]


def reply(path: Path, *, step: int, error: str | None = None) -> None:
    """Tell the sender from which step the values hold, or why they were refused."""
    _put(path, {"step": step, "error": error})


def send(directory: Path, values: dict[str, str], wait: float) -> int:
    """Ask the job for new values, and return the step from which they hold."""
    make(directory)
    request = directory / _FOLDER / f"{time.time_ns()}-{uuid.uuid4().hex}.request"
    answer = request.with_suffix(".reply")
    deadline = time.monotonic() + wait
    _put(request, {"values": values, "expires": time.time() + wait + 300})
    try:
        while True:
            names = os.listdir(answer.parent)
            if answer.name in names:
                break
            limit = deadline
            outcome = "Nothing changed."
            if request.name not in names:  # the job has taken it, so allow as long again
                limit += wait
                outcome = "It may have ended."
            if time.monotonic() > limit:
                raise DeadlineError(f"No job in {directory} answered within {wait:g} s. {outcome}")
            time.sleep(0.05)
    finally:
        request.unlink(missing_ok=True)
    content = json.loads(answer.read_bytes())
    answer.unlink()
    if content["error"]:
        raise ArgumentError(content["error"])
    return int(content["step"])
