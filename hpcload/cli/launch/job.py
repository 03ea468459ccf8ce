"""One launch of the ranks: forward their standard error, read their reports, and end them all."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from typing import Any, NamedTuple

from hpcload.cli.launch import rank
from hpcload.cli.launch.hosts import Hosts
from hpcload.cli.launch.launchers import Launcher
from hpcload.cli.launch.news import NewsFilter
from hpcload.cli.launch.processes import Started
from hpcload.comm.supervision import VARIABLE, Launch
from hpcload.comm.world import PREEMPTED

_STOPS = PREEMPTED, 128 + signal.SIGINT, 128 + signal.SIGUSR1
_KILLS = {128 + number: number.name for number in signal.Signals}
_CRASHES = _KILLS.keys() - {128 + signal.SIGTERM}  # which is how launchers end the other ranks
# A process aborts itself. NCCL's watchdog does so on the ranks that wait for a stalled one.
_ABORTED = 128 + signal.SIGABRT
_ORDINARY_EXITS = set(range(1, 128)) - {PREEMPTED}
# Seconds after the first news of a failure in which a launcher should end. A rank that has raised
# may have more to say, or take some seconds to learn that it is alone.
_GRACE = {"exit": 1.0, "stuck": 2.0, "lost": 2.0, "stop": 2.0, "error": 10.0}


class Outcome(NamedTuple):
    """How a job ended. It has a `cause` if it is worth starting again.

    `faults` identify the program's own errors, each with its step, so that a repeat is recognised.
    `blamed` are the hosts that may be at fault.
    """

    status: int
    cause: str = ""
    faults: frozenset[tuple[str, int | None]] = frozenset()
    blamed: tuple[str, ...] = ()


def _show(text: bytes) -> None:
    with contextlib.suppress(OSError):  # a job outlives its terminal
        sys.stderr.buffer.write(text)
        sys.stderr.buffer.flush()


class Job:
    """A launched MPI job. A thread of its own reads the ranks' reports, and calls `_on_news`.

    `entered` has the time at which the ranks entered each Run. `lost` has the hosts that have
    stopped answering.
    """

    def __init__(
        self, launcher: Launcher, hosts: Hosts, launch: Launch, variables: dict[str, str]
    ) -> None:
        self._hosts = hosts
        self._last_alive = dict.fromkeys(hosts.ranks, time.monotonic())
        self._failures: list[dict[str, Any]] = []
        self._counts = Counter[str]()  # of each kind of news
        self._deadline = float("inf")
        self._steps = dict[str, int]()
        self.entered: dict[str, float] = {}
        self.lost: list[str] = []
        self._signal = 0
        self._news = NewsFilter(launch["mark"], self._on_news)
        parent = [*rank.SCRIPT, VARIABLE, launcher.rank_variable]
        options = {"stderr": subprocess.PIPE, "preexec_fn": rank.die_with_parent}
        variables = {**variables, VARIABLE: json.dumps(launch)}
        self.process = Started(launcher, hosts.ranks, parent, variables, **options)
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self) -> None:
        assert self.process.stderr is not None
        with self.process.stderr as pipe:
            while True:
                chunk = os.read(pipe.fileno(), 1 << 16)
                if not chunk:
                    break
                _show(self._news.feed(chunk))
        _show(self._news.held)

    def _on_news(self, news: dict[str, Any]) -> None:
        kind = news["kind"]
        self._counts[kind] += 1
        if kind == "alive":
            self._last_alive.update(
                dict.fromkeys(self._hosts.named(news["host"]), time.monotonic())
            )
        elif kind == "step":
            self._steps[news["run"]] = max(news["step"], self._steps.get(news["run"], 0))
            if self._signal and news["run"] not in self.entered:
                self.process.send_signal(self._signal)
            self.entered.setdefault(news["run"], time.time())
        elif kind in _GRACE:
            if not self._failures and news.get("status") not in _STOPS:
                self._deadline = time.monotonic() + _GRACE[kind]
            self._failures.append(news)

    @property
    def step(self) -> int | None:
        """The step at which the latest run has failed, or else began."""
        return next(reversed(list(self._steps.values())), None)

    def pass_on(self, number: int) -> None:
        """Signal the ranks now, and when they enter a Run: before that MPICH's ignore SIGUSR1."""
        self._signal = 0 if number == signal.SIGINT else number
        self.process.send_signal(number)

    def give_up(self) -> None:
        """Have `wait` end the job."""
        self._deadline = 0

    def _find_lost_hosts(self) -> list[str]:
        """Probe the hosts that have sent no heartbeat lately, and return those that fail."""
        since = time.monotonic() - self._hosts.timeout / 2
        quiet = [host for host in self._hosts.ranks if self._last_alive[host] < since]
        if not quiet:
            return []
        silent = self._hosts.silent(quiet)
        lost = [host for host in silent if self._last_alive[host] < since]
        self._last_alive.update(dict.fromkeys(quiet, time.monotonic()))
        return lost

    def wait(self) -> Outcome:
        """Wait for the job to end. If it has failed, no process of it is left on this host."""
        try:
            while self.process.poll() is None and time.monotonic() < self._deadline:
                time.sleep(0.01)
                self.lost = self._find_lost_hosts()
                if self.lost:
                    break
            status = self.process.poll()
            if status == 0:
                self._reader.join(1)
            # Open MPI's status is 0 after it has lost a host, and MPICH's after an os._exit(0).
            if status == 0 and self._counts["done"] >= sum(self._hosts.ranks.values()):
                return Outcome(0)
        except BaseException:
            self.process.end()
            raise
        self.process.end()
        self._reader.join(1)
        if status is None:
            status = 1
        return self._failure(rank.shell_status(status))

    def _failure(self, status: int) -> Outcome:
        """Find why the job has failed, from the ranks' reports and the launcher's `status`."""
        if not self._failures:
            if status in _STOPS:
                return Outcome(status)
            cause = f"the launcher ended with status {status} before all ranks had"
            return Outcome(status or 1, cause)
        first = self._failures[0]  # the rest may be the launcher's doing
        # MPI itself ends a rank that loses its peer, perhaps before the peer's news is out.
        by_mpi = self._counts["in MPI"] > 0 and self._counts["out of MPI"] == 0
        if first["kind"] == "lost" or (by_mpi and first.get("status", 0) in _ORDINARY_EXITS):
            first = next((e for e in self._failures if e.get("status") in _CRASHES), first)
        kind = first["kind"]
        status = first.get("status", 1)
        if kind == "stop" or status in _STOPS:
            return Outcome(status)
        if kind == "error":
            keys = [each["key"] for each in self._failures if each["kind"] == "error"]
            return Outcome(1, first["text"], frozenset((key, self.step) for key in keys))
        if kind != "exit":
            blamed = [host for name in first.get("hosts", ()) for host in self._hosts.named(name)]
            return Outcome(1, first["text"], blamed=tuple(blamed))
        if status in _KILLS:
            cause = f"a rank on {first['host']} was killed by {_KILLS[status]}"
            if status == _ABORTED:
                return Outcome(status, cause)
            return Outcome(status, cause, blamed=tuple(self._hosts.named(first["host"])))
        cause = f"a rank on {first['host']} exited with status {status}"
        if by_mpi:
            return Outcome(status, cause)
        return Outcome(status, cause, frozenset([(str(status), self.step)]))
