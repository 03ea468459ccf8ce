"""Kill ranks under `hpcload launch` at random moments: python -m tests.launch.kills KILLS [SEED]

Jobs take turns at the layouts. After its kills each is stopped, and must have the weights and the
log of an unbroken run at that step. Some kills fall within a start, and many within a save.
"""

import contextlib
import itertools
import random
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

import hpcload
from tests.cluster import launch
from tests.launch.trained import TRAIN, losses
from tests.models import digest

A_JOB = 10  # kills
FLAGS = ["--reproducible", "--epochs", "99999"]
LAYOUTS = [
    ("mpich", ("here", "-n", 2)),
    ("openmpi", ("hosts", "-n", 2, "--min-nodes", 2)),
    ("mpich", ("hosts", "-n", 2)),
    ("openmpi", ("here", "-n", 2)),
]


def _ranks(job):
    found = []
    for each in psutil.Process(job.process.pid).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            found += [each] * (each.cmdline()[1:2] == [str(TRAIN)])
    return found


def _kill_one(job, draw, folder, entries):
    """Return in what phase the kill fell. The earlier starts have entered the run so often."""
    restarts = job.output(1).count("Restart ")
    if draw.random() < 0.75:
        job.until(lambda: job.output().count("from step") > entries)
        time.sleep(draw.uniform(0, 0.2))
    else:
        job.until(lambda: _ranks(job))
        time.sleep(draw.uniform(0, 1))
    saving = any(folder.glob("checkpoints/*.partial"))
    entered = job.output().count("from step") > entries
    draw.choice(_ranks(job)).kill()
    job.until(lambda: job.output(1).count("Restart ") > restarts)
    return "a start" if not entered else "a save" if saving else "a step"


def _result(folder):
    return digest(hpcload.load_checkpoint(folder)["params"].values()), losses(folder)


def _one_job(mpi, layout, kills, draw, base):
    cut, whole, entries, phases = base / "cut", base / "whole", 0, Counter()
    arguments = [TRAIN, cut, *FLAGS, "--save-every", 4]
    with contextlib.closing(launch.Job(arguments, (*layout, "--restarts", kills), mpi)) as job:
        for _ in range(kills):
            phases[_kill_one(job, draw, cut, entries)] += 1
            entries = job.output().count("from step")
        job.until(lambda: job.output().count("from step") > entries)
        draw.choice(_ranks(job)).send_signal(signal.SIGUSR1)
        result = job.wait()
    assert result.status == 75, str(result)
    step = re.search(r"saved step ([\d,]+)", result.err)[1].replace(",", "")
    subprocess.run([sys.executable, TRAIN, whole, *FLAGS, "--stop-at", step], capture_output=True)
    assert _result(cut) == _result(whole), str(result)
    lines = (each.info["cmdline"] or () for each in psutil.process_iter(["cmdline"]))
    assert not [line for line in lines if str(cut) in line]
    return phases


def main(kills, seed):
    draw, phases = random.Random(seed), Counter()
    layouts = itertools.islice(itertools.cycle(LAYOUTS), seed, None)
    while left := kills - phases.total():
        with tempfile.TemporaryDirectory() as base:
            phases += _one_job(*next(layouts), min(left, A_JOB), draw, Path(base))
    print(f"{kills} kills, and every job as an unbroken one. They fell in: {dict(phases)}")


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 0)
