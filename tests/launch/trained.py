"""What a job of train.py leaves behind."""

import json
import re
from pathlib import Path

TRAIN = Path(__file__).with_name("train.py")


def weights(text):
    return re.search(r"weights (\w+)", text)[1]


def losses(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def pids(job):
    """Wait until the job trains, and return its ranks' processes."""
    job.until(lambda: re.search(r"pids .*\.", job.output()))
    return [int(pid) for pid in re.search(r"pids (.*)\.", job.output())[1].split()]
