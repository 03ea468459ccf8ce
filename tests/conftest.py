"""Tests marked `mpi` run on real ranks: tests/cluster/ranks.py starts them in each layout."""

import gc
import itertools
import os
import shutil
import signal
import tempfile
import textwrap
from pathlib import Path

import hypothesis
import pytest

import hpcload
from hpcload.comm.world import context_of
from hpcload.loader.position.feed import feed_of
from tests.cluster import launch

pytest_plugins = ["tests.cluster.ranks", "tests.launch.builds", "tests.stores"]

# PyTorch's TCPStore asks DNS for the name of any address. With this, glibc sends no query.
os.environ["RES_OPTIONS"] = "attempts:0"

STARTUP = Path(__file__).parent / "cluster" / "startup"  # for its sitecustomize.py
_paths = [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys([*_paths, str(STARTUP)]))

# A shell starts background jobs with SIGINT ignored, and the jobs of our tests would inherit that.
if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)

hypothesis.settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60)
hypothesis.settings.load_profile("quick")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Collecting imports PyTorch and more, which takes far longer with the garbage collector on."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_itemcollected(item):
    """Add the markers that follow from where a test lies and from what it uses."""
    if item.path.parent.name in ("cloud", "slurm"):
        item.add_marker(item.path.parent.name)
    if {"start", "site", "shell", "verify"} & set(item.fixturenames):
        item.add_marker("launches")


@pytest.fixture(scope="module", autouse=True)
def _frozen_imports():
    """Each new optimizer collects garbage, which would walk all of PyTorch and JAX every time."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def _feeds():
    """The feeds of the worlds that tests share."""
    return []


@pytest.fixture(scope="module", autouse=True)
def _no_earlier_batches(_feeds):
    """Else a gradient with no weight might be taken for one of another module's batches."""
    for feed in _feeds:
        for source in list(feed.waiting):
            feed.pass_over(source)
        feed.shares.forget()
        feed.shares.forget_steps()


@pytest.fixture(scope="session")
def world(_feeds):
    with hpcload.init(timeout=120) as world:
        _feeds.append(feed_of(context_of(world)))
        yield world


@pytest.fixture(scope="session")
def alone():
    """A world of this rank only, for the one-process reference."""
    from mpi4py import MPI

    with hpcload.init(MPI.COMM_SELF) as world:
        yield world


@pytest.fixture
def several(world):
    if world.size == 1:
        pytest.skip("needs several ranks")


@pytest.fixture
def nodes(world):
    if world.num_nodes == 1:
        pytest.skip("needs several nodes")


@pytest.fixture
def folder(world):
    """A fresh folder, the same on all ranks."""
    path = Path(world.broadcast(None if world.rank else tempfile.mkdtemp(prefix="hpcload-test-")))
    yield path
    world.barrier()
    if world.rank == 0:
        shutil.rmtree(path)


@pytest.fixture
def start(tmp_path):
    """Starts a program on several ranks, in `tmp_path`, and ends what is left afterwards."""
    jobs, numbers = [], itertools.count()

    def start(source, layout=2, mpi="mpich", arguments=(), env=None):
        if reason := launch.unavailable(mpi, layout):
            pytest.skip(reason)
        if not isinstance(source, Path):
            text, source = textwrap.dedent(source), tmp_path / f"program{next(numbers)}.py"
            source.write_text(f"import os, sys, time\nimport numpy as np\nimport hpcload\n{text}")
        jobs.append(launch.Job([source, *arguments], layout, mpi, env, tmp_path))
        return jobs[-1]

    yield start
    for job in jobs:
        job.close()
