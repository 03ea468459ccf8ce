"""Build as users do, and run outside the checkout."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.cluster.launch import ROOT
from tests.launch.trained import TRAIN, weights

PIP = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target"]
# One instruction set builds fastest, and is what a processor without AVX runs.
PLAIN = {**os.environ, "CFLAGS": "-DHL_NO_CLONES"}


def call(*line, cwd):
    done = subprocess.run(line, cwd=cwd, env=PLAIN, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """The files that a commit would hold, in a repository of their own."""
    if not (ROOT / ".git").exists():
        pytest.skip("this is no git checkout")
    folder = tmp_path_factory.mktemp("source")
    for name in call("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    commit = "-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "test"
    for line in ("init",), ("add", "."), commit:
        call("git", *line, cwd=folder)
    return folder


def check(start, site):
    env = {"PYTHONPATH": str(site)}
    assert start("print(hpcload.__file__)", 1, env=env).wait().ok().out.startswith(str(site))
    doctor = start(site / "bin/hpcload", arguments=["doctor", "--json"], env=env).wait().ok()
    assert json.loads(doctor.out)["ranks"] == 2
    return env


def test_a_wheel_from_the_sdist_gives_the_same_bits_without_avx(start, source, tmp_path):
    call(sys.executable, "-m", "build", "--outdir", tmp_path, cwd=source)
    call(*PIP, "site", *tmp_path.glob("*.whl"), cwd=tmp_path)
    env = check(start, tmp_path / "site")
    assert (tmp_path / "site/hpcload/kernels/bins.pyi").exists()
    for flags in [], ["--reproducible"]:
        plain = start(TRAIN, arguments=[f"plain{len(flags)}", *flags], env=env).wait().ok()
        usual = start(TRAIN, arguments=[f"usual{len(flags)}", *flags]).wait().ok()
        assert weights(plain.out) == weights(usual.out)


def test_a_git_url(start, source, tmp_path):
    call(*PIP, "site", f"git+{source.as_uri()}", cwd=tmp_path)
    check(start, tmp_path / "site")
