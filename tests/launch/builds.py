"""Build as users do, on the cores that other tests leave idle."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.cluster.launch import ROOT

PIP = sys.executable, "-m", "pip", "--quiet"
# One instruction set builds fastest, and is what a processor without AVX runs.
PLAIN = {**os.environ, "CFLAGS": "-DHL_NO_CLONES"}


def call(*line, cwd):
    line = "chrt", "--idle", "0", *line
    done = subprocess.run(line, cwd=cwd, env=PLAIN, capture_output=True, text=True, timeout=1800)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


def install(folder):
    """Go from a commit's files through an sdist, a git URL and a wheel, which compiles once."""
    for name in call("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).is_file():
            (folder / "source" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / "source" / name)
    call(sys.executable, "-m", "build", "--sdist", "--outdir", ".", "source", cwd=folder)
    (repository := folder / "repository").mkdir()
    call("tar", "--strip-components=1", "-xf", *folder.glob("*.tar.gz"), cwd=repository)
    commit = "-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "test"
    for line in ("init",), ("add", "."), commit:
        call("git", *line, cwd=repository)
    call(*PIP, "wheel", "--no-deps", f"git+{repository.as_uri()}", cwd=folder)
    call(*PIP, "install", "--no-deps", "--target", "site", *folder.glob("*.whl"), cwd=folder)
    return folder / "site"


@pytest.fixture(scope="session", autouse=True)
def _installation(request, tmp_path_factory):
    wanted = any("site" in item.fixturenames for item in request.session.items)
    with ThreadPoolExecutor() as pool:
        possible = wanted and (ROOT / ".git").exists()
        yield pool.submit(install, tmp_path_factory.mktemp("build")) if possible else None


@pytest.fixture
def site(_installation):
    """The folder of an installation outside the checkout."""
    if _installation is None:
        pytest.skip("this is no git checkout")
    return _installation.result()


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: "site" in item.fixturenames)
