"""What `hpcload verify` tells one launch of the program, through the environment.

`cli.verify.launching` writes the plan before a launch. Each rank reads it as hpcload is imported.
"""

import json
import os
from pathlib import Path
from typing import Literal, NamedTuple

VARIABLE = "HPCLOAD_VERIFY"
# Methods of training that are not meant to equal one process.
ASYNCHRONOUS = "asynchronous training"
FEDERATED = "federated averaging"

DrawMode = Literal["rows", "flat", "free"]


class Step(NamedTuple):
    """Names a step alike in all launches. Within a Run, `number` is its `global_step`."""

    phase: int  # counts entries into a Run and exits from one
    number: int


class LaunchPlan(NamedTuple):
    """The first launch is the *leader*, and the others follow what it has recorded."""

    folder: str  # for this launch's records
    runs: str  # for the folders of its Runs
    ranks: int
    steps: int  # after which the leader ends
    draws: DrawMode
    sizes: dict[str, int]  # the leader's global batch sizes
    redirected: list[str]  # the run folders that a job before this one has used
    gradients: str | None = None  # the leader's folder, if its gradients are to be taken
    last: Step | None = None  # after which a follower ends
    stop: Step | None = None  # at which the job is preempted
    resumes: bool = False
    control: bool = False  # whether to vary all that should not matter, to measure the noise

    def write(self) -> Path:
        """Put the plan in its folder, and return what `VARIABLE` must hold."""
        path = Path(self.folder, "plan.json")
        path.write_text(json.dumps(self._asdict()))
        return path


def read_plan() -> LaunchPlan | None:
    """Return this process's plan, if `hpcload verify` has started it."""
    if VARIABLE not in os.environ:
        return None
    fields = json.loads(Path(os.environ[VARIABLE]).read_text())
    for name in "last", "stop":
        if fields[name] is not None:
            fields[name] = Step(*fields[name])
    return LaunchPlan(**fields)
