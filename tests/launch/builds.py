"""Install from an sdist's wheel and from a git URL, on the cores that other tests leave idle."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.cluster.launch import ROOT

PIP = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target"]
# One instruction set builds fastest, and is what a processor without AVX runs.
PLAIN = {**os.environ, "CFLAGS": "-DHL_NO_CLONES"}
UNOPTIMISED = {**PLAIN, "CC": """sh -c 'exec cc "$@" -O0' cc"""}  # the last -O counts


def call(*line, cwd, env=PLAIN):
    line = "chrt", "--idle", "0", *line
    done = subprocess.run(line, cwd=cwd, env=env, capture_output=True, text=True, timeout=1800)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


def commit_to(folder):
    """Put the files that a commit would hold in a repository of their own."""
    for name in call("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    commit = "-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "test"
    for line in ("init",), ("add", "."), commit:
        call("git", *line, cwd=folder)


def from_wheel(source, folder):
    call(sys.executable, "-m", "build", "--outdir", folder, cwd=source)
    call(*PIP, "site", *folder.glob("*.whl"), cwd=folder)
    return folder / "site"


def from_git(source, folder):
    call(*PIP, "site", f"git+{source.as_uri()}", cwd=folder, env=UNOPTIMISED)
    return folder / "site"


@pytest.fixture(scope="session")
def builds(tmp_path_factory):
    """The future folders of both installations."""
    if not (ROOT / ".git").exists():
        pytest.skip("this is no git checkout")
    commit_to(source := tmp_path_factory.mktemp("source"))
    with ThreadPoolExecutor() as pool:
        yield {
            name: pool.submit(install, source, tmp_path_factory.mktemp(name))
            for name, install in (("wheel", from_wheel), ("git", from_git))
        }


@pytest.fixture(scope="session", autouse=True)
def build_early(request):
    wanted = any("builds" in item.fixturenames for item in request.session.items)
    if wanted and (ROOT / ".git").exists():
        request.getfixturevalue("builds")


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: "builds" in item.fixturenames)
