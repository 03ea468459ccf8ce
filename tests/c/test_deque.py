import os
import subprocess

import pytest

from tests.cluster.launch import ROOT

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("sanitizer", ["thread", "address,undefined"])
def test_stress(sanitizer, tmp_path):
    flags = ["-std=gnu11", "-O2", "-g", "-Wall", "-Wextra", "-Werror", "-pthread", "-Icsrc"]
    flags += [f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all"]
    build = [os.environ.get("CC", "cc"), *flags, "csrc/deque.c", "tests/c/stress.c"]
    subprocess.run([*build, "-o", tmp_path / "stress"], cwd=ROOT, check=True)
    # Older sanitizers cannot cope with the address randomisation of newer kernels.
    run = ["setarch", "-R", tmp_path / "stress"]
    done = subprocess.run(run, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout, done.stderr) == (0, "ok\n", "")
