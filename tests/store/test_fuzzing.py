"""A damaged file gives rows or an error with its name, in bounded memory and time."""

import collections
import re
import subprocess
import sys

import pytest

from tests.store import fuzzing

pytestmark = pytest.mark.slow

BY_HDF5 = ("a.h5", "a.nc")  # whose library may end the process


def run_trials(folder):
    """Return each format's outcomes. After a crash the trials go on in a new process."""
    outcomes = collections.defaultdict(list)
    first = 0
    while first < len(fuzzing.SAMPLES) * fuzzing.TRIALS:
        command = [sys.executable, fuzzing.__file__, folder, str(first)]
        job = subprocess.run(command, capture_output=True, text=True, timeout=600, check=False)
        trials = re.findall(r"^trial \d+ (\S+) (.*)", job.stdout, re.M)
        assert trials, job.stderr
        if job.returncode:
            name = trials[-1][0]
            assert job.returncode < 0 and name in BY_HDF5 and name in job.stderr, job.stderr
            trials[-1] = (name, "refused")
        for name, outcome in trials:
            outcomes[name].append(outcome)
        first += len(trials)
    return outcomes


def test_every_format_survives_corruption(tmp_path):
    outcomes = run_trials(tmp_path)
    assert outcomes.keys() == fuzzing.SAMPLES.keys()
    for name, seen in outcomes.items():
        has_checksum = name.endswith((".gz", ".npz"))
        allowed = {"same", "refused"} if has_checksum else {"same", "other", "refused"}
        assert "refused" in seen and set(seen) <= allowed, (name, set(seen))
