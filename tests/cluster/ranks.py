"""Run the tests marked `mpi` on real ranks, and report each by its name and layout.

The pytest that you start launches one job a layout, in which the ranks run the selected tests
through pytest-mpi and write each outcome to a file. A failure ends that job, and the tests that
are left get a new one.
"""

import collections
import inspect
import json
import os
import sys
import tempfile
import time
from pathlib import Path

import pytest

from hpcload.comm.abort import abort
from tests.cluster import launch

SUMS = "comm", "gradients", "exchange"  # quick, and where a layout matters most
ORDERS = "loader/orders", "loader/assignment", "loader/position", "loader/test_loader"
SHARDED = "torch/test_sharding", "torch/test_fsdp", "checkpoint/test_pieces"
LAYOUTS = {  # the paths that each runs, or None for all
    "mpich-1": (*SUMS, "store", "loader", "torch/test_device"),  # the rest have a reference
    "mpich-2": None,
    "mpich-2+1": None,
    "openmpi-2+2": (*SUMS, "store/memory", "store/test_", *ORDERS, *SHARDED),
    "openmpi-3": SUMS,
    "openmpi-4": SUMS,
    "openmpi-1+1": SUMS,
}
FULL = [name for name, paths in LAYOUTS.items() if paths is None]
LIMIT = 240  # seconds a test
PLAN = "HPCLOAD_TEST_PLAN"  # on the ranks: the folder with what to run, and the outcomes
JOB = pytest.StashKey()


def pytest_addoption(parser):
    parser.addoption(
        "--layout", action="append", choices=LAYOUTS, help="run MPI tests in this layout only"
    )


def pytest_generate_tests(metafunc):
    config = metafunc.config
    by_hand = config.getoption("with_mpi") and PLAN not in os.environ
    if metafunc.definition.get_closest_marker("mpi") and not by_hand:
        path = metafunc.definition.nodeid.removeprefix("tests/")
        chosen = config.getoption("layout") or LAYOUTS
        names = [k for k in chosen if LAYOUTS[k] is None or path.startswith(LAYOUTS[k])]
        metafunc.fixturenames.append("layout")
        metafunc.parametrize("layout", names)


@pytest.fixture
def layout():
    """Such as "mpich-2+1"; None where the ranks were started by hand."""


def layout_of(item):
    params = getattr(getattr(item, "callspec", None), "params", {})
    name = params.get("layout") if item.get_closest_marker("mpi") else None
    return name if isinstance(name, str) else None


def _repeats(items):
    """Yield the cases that one of the two full layouts may leave to the other.

    Each test runs in both, and each of its cases in one. A test that picks its layouts keeps all.
    """
    cases = collections.defaultdict(list)
    for item in items:
        if layout_of(item) in FULL and not item.nodeid.removeprefix("tests/").startswith(SUMS):
            cases[item.function, layout_of(item)].append(item)
    for (function, name), some in cases.items():
        picks = "nodes" in some[0].fixturenames or "pytest.skip" in inspect.getsource(function)
        if len(some) >= 4 and not picks:
            # By parity of bits, since to take turns would tie a layout to the last parameter.
            yield from (each for k, each in enumerate(some) if FULL[k.bit_count() % 2] != name)


def pytest_collection_modifyitems(config, items):
    if PLAN in os.environ:
        by_name = {item.nodeid: item for item in items}
        items[:] = map(by_name.get, json.loads(Path(os.environ[PLAN], "tests").read_text()))
    else:
        if not config.getoption("layout"):
            repeats = set(_repeats(items))
            items[:] = [item for item in items if item not in repeats]
        items.sort(key=lambda item: [*LAYOUTS, None].index(layout_of(item)))


def pytest_runtest_logreport(report):
    if PLAN in os.environ:
        reason = report.longrepr[2] if report.skipped else None
        line = json.dumps([report.nodeid, report.when, report.outcome, reason])
        with Path(os.environ[PLAN], "outcomes").open("a") as file:
            file.write(line + "\n")
    # The other ranks would wait for this one for ever.
    mpi = sys.modules.get("mpi4py.MPI")
    ranks = mpi.COMM_WORLD if mpi else None
    if report.failed and (PLAN in os.environ or (ranks and ranks.size > 1)):
        where = f"rank {ranks.rank}" if ranks else "a rank"
        abort(f"{report.nodeid} failed on {where}:\n{report.longreprtext}")


class Ranks:
    """A job that runs `items`, in order."""

    def __init__(self, config, name, items):
        mpi, layout = name.split("-")
        self.size, self.left = sum(map(int, layout.split("+"))), [item.nodeid for item in items]
        self.folder = tempfile.TemporaryDirectory(prefix="hpcload-tests-")
        Path(self.folder.name, "tests").write_text(json.dumps(self.left))
        self.outcomes = Path(self.folder.name, "outcomes").open("w+")  # noqa: SIM115
        self.reports, self.unfinished = collections.defaultdict(list), ""
        line = ["-m", "pytest", "--with-mpi", "-qs", "-p", "no:cacheprovider", f"--layout={name}"]
        line += [f"--rootdir={config.rootpath}", *(f"-p{p}" for p in config.getoption("plugins"))]
        line += dict.fromkeys(item.path for item in items)
        self.job = launch.Job(line, layout, mpi, {PLAN: self.folder.name})

    def _reports(self, nodeid):
        *lines, self.unfinished = (self.unfinished + self.outcomes.read()).split("\n")
        for report in map(json.loads, lines):
            self.reports[report[0]].append(report)
        return self.reports[nodeid]

    def wait(self, nodeid):
        """Return once every rank has passed a test; else skip or fail as they did."""
        self.left.remove(nodeid)

        def over():
            ends = [each[1:3] for each in self._reports(nodeid)].count(["teardown", "passed"])
            return ends == self.size

        deadline = time.monotonic() + LIMIT
        while not over() and self.job.process.poll() is None and time.monotonic() < deadline:
            time.sleep(0.05)
        reports = self._reports(nodeid)
        if not over() or any(outcome == "failed" for _, _, outcome, _ in reports):
            self.left.clear()
            pytest.fail(str(self.job.wait(1)), pytrace=False)
        if not self.left:
            self.job.wait().ok()
        if all(reasons := [r for _, when, _, r in reports if r or when == "call"]):
            pytest.skip(reasons[0].removeprefix("Skipped: "))

    def close(self):
        self.job.close()
        self.outcomes.close()
        self.folder.cleanup()


def _run_on_ranks(item, name):
    if reason := launch.unavailable(*name.split("-")):
        pytest.skip(reason)
    stash, items = item.config.stash, item.session.items
    if JOB not in stash or item.nodeid not in stash[JOB].left:
        pytest_sessionfinish(item.session)
        rest = [each for each in items[items.index(item) :] if layout_of(each) == name]
        stash[JOB] = Ranks(item.config, name, rest)
    stash[JOB].wait(item.nodeid)


def pytest_runtest_protocol(item):
    if PLAN in os.environ or not (name := layout_of(item)):
        return None
    item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
    call = pytest.CallInfo.from_call(lambda: _run_on_ranks(item, name), "call", KeyboardInterrupt)
    item.ihook.pytest_runtest_logreport(report=pytest.TestReport.from_item_and_call(item, call))
    item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
    return True


def pytest_sessionfinish(session):
    if JOB in session.config.stash:
        session.config.stash[JOB].close()
