"""The events of the restarts that `hpcload launch` has made.

`Run` takes them on entry, for its log. On entry and after an error it also reports its step to the
*supervisor*, the `hpcload launch` process that restarts a failed job.
"""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import xxhash

from hpcload.comm import supervision


def _name(directory: Path) -> str:
    # A path may be too long for a message to the supervisor.
    return xxhash.xxh3_64_hexdigest(bytes(directory))


def tell_step(directory: Path, step: int) -> None:
    """Let the supervisor know where a run has begun or failed."""
    supervision.tell("step", run=_name(directory), step=step)


def take_restarts(directory: Path, saved_at: float) -> Iterator[dict[str, Any]]:
    """Yield the facts of each restart since the run was last entered.

    `saved_at` is when its checkpoint was taken: all the time from then to now has been lost.
    """
    launch = supervision.launch()
    if not launch:
        return
    name = _name(directory)
    ours = [each for each in launch["restarts"] if each.get("run", name) == name]
    launch["restarts"] = [each for each in launch["restarts"] if each not in ours]
    if not ours:
        return
    since = max(saved_at, ours[0]["began"])
    for each in ours:
        if each is ours[-1]:
            until = time.time()
        else:
            until = each["ended"]
        facts = {"number": each["number"], "cause": each["cause"], "left_out": each["left_out"]}
        yield {**facts, "seconds_lost": round(max(until - since, 0), 3)}
        since = until
