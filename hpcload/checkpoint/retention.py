"""Which of a run's checkpoints stay."""

import shutil
from pathlib import Path

from hpcload.checkpoint.format import FINAL, newest_first, numbers_of

PARTIAL = ".partial"


def prune(directory: Path, keep: int, best: str | None) -> None:
    """Leave the last `keep` steps to resume from, the `best`, and the newest of all."""
    steps: list[int] = []
    for age, path in enumerate(newest_first(directory)):
        step = numbers_of(path)[1]
        if step not in steps and len(steps) < keep and path.suffix != FINAL:
            steps.append(step)
        elif age and path.name != best:
            # Renamed first, so that a kill leaves no half checkpoint under a good name.
            shutil.rmtree(path.rename(path.with_name(path.name + PARTIAL)))
