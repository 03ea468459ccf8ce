"""Which hosts a job may use: those that answer the launcher, and have not failed twice."""

import contextlib
import os
import re
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

from hpcload.cli.launch import rank
from hpcload.cli.launch.launchers import HERE, Launcher, Ranks
from hpcload.cli.launch.processes import Started
from hpcload.comm.abort import say
from hpcload.errors import ArgumentError, integer
from hpcload.kernels.shards import Shards

_AT_ONCE = 64
_FAILURES = 2
_ANSWER = re.compile(r"hpcload host (\S+) port (\d+)\n")
_IP_ADDRESS = re.compile(r"(?!127\.)\d+(\.\d+){3}")


def assign(launcher: Launcher, n: int | None, hosts: str | None) -> Ranks:
    """Return the ranks of each host, from the command's options."""
    ranks = launcher.default_ranks()
    if hosts is not None:
        names = [name.strip() for name in hosts.split(",")]
        if len(set(names)) < len(names) or not all(re.fullmatch(r"\w[\w.@-]*", k) for k in names):
            raise ArgumentError(
                f"--hosts names each host once, as in a,b, not {hosts!r}. -n gives the ranks."
            )
        ranks = {name: ranks.get(name, 1) for name in names}
    if n in (None, sum(ranks.values())):
        return ranks
    shares = Shards(integer("-n", n, 1), len(ranks))
    return {host: shares.count(k) for k, host in enumerate(ranks) if shares.count(k)}


class Hosts:
    """The hosts of a supervised job. `ranks` has those in use, of which there must be `least`.

    A host keeps its rank count, so losing a host loses ranks. `stop` tells whether a signal has
    come, and is called from the threads that probe the hosts.
    """

    def __init__(
        self, launcher: Launcher, ranks: Ranks, least: int, timeout: float, stop: Callable[[], bool]
    ) -> None:
        self._launcher = launcher
        self._all = ranks
        self._stop = stop
        self.ranks = ranks
        self.least = least
        self.timeout = timeout
        self._hostnames: dict[str, str] = {}  # each host's own name for itself
        self._ports: dict[str, int] = {}  # one that was free when each last answered
        self._failures = Counter[str]()
        self._gone: set[str] = set()

    @property
    def left_out(self) -> list[str]:
        """The hosts that are not in use."""
        return [host for host in self._all if host not in self.ranks]

    def named(self, name: str) -> list[str]:
        """Return the hosts whose own hostname is `name`."""
        return [host for host in self._hostnames if self._hostnames[host] == name]

    def rendezvous(self) -> tuple[str, int]:
        """Return the address of the next job's rank 0, and a free port there."""
        host = self._launcher.first_host(self.ranks)
        if host == HERE:
            return "127.0.0.1", rank.free_port()
        if len(self.ranks) == 1:
            return "127.0.0.1", self._ports[host]
        # Any other name that the launcher took may be known only to ssh or the scheduler.
        if _IP_ADDRESS.fullmatch(host):
            return host, self._ports[host]
        return self._hostnames[host], self._ports[host]

    def _answers(self, host: str, timeout: float) -> bool:
        """Start a probe on `host`, and tell whether it reports in time. Runs on a pool thread."""
        began = time.monotonic()
        probes: list[Started] = []
        launcher = self._launcher.for_probe()
        with tempfile.TemporaryFile("ab+") as out:
            streams = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": out}
            while True:
                elapsed = time.monotonic() - began
                # Open MPI's launcher sometimes hangs by itself, so start a second one halfway.
                wanted = 1 if elapsed < timeout / 2 else 2
                if len(probes) < wanted and elapsed < timeout:
                    command = [*rank.SCRIPT, rank.PROBE]
                    probes.append(Started(launcher, {host: 1}, command, {}, **streams))
                all_exited = all(each.poll() is not None for each in probes)
                output = os.pread(out.fileno(), 1 << 16, 0).decode(errors="replace")
                answer = _ANSWER.search(output)
                if answer or all_exited or elapsed >= timeout or self._stop():
                    break
                time.sleep(0.005)
        for each in probes:
            with contextlib.suppress(subprocess.TimeoutExpired):
                each.wait(1 if answer else 0)
            if each.returncode != 0:
                each.end()
        if answer:
            self._hostnames[host] = answer[1]
            self._ports[host] = int(answer[2])
            return True
        if self._stop():
            return False
        if all_exited:
            reason = " ".join(output.replace("--", "").split())[:300]
            say(f"{host} does not answer: {reason}")
        else:
            say(f"{host} does not answer within {timeout:g} s.")
        return False

    def silent(self, hosts: Iterable[str], patience: int = 1) -> list[str]:
        """Return those of `hosts` on which the launcher cannot start a process."""
        asked = [host for host in hosts if host != HERE]
        with ThreadPoolExecutor(_AT_ONCE) as pool:
            answers = pool.map(lambda host: self._answers(host, patience * self.timeout), asked)
        return [host for host, answered in zip(asked, answers, strict=True) if not answered]

    def choose(self, blamed: Iterable[str], lost: list[str], patience: int = 1) -> list[str]:
        """Choose the next job's hosts. Return those of the last job that do not answer.

        `blamed` hosts get a failure counted, and `lost` ones are known not to answer.
        """
        candidates = [host for host in self._all if host not in self._gone]
        silent = lost + self.silent((host for host in candidates if host not in lost), patience)
        self._failures.update({*blamed, *silent})
        self._gone.update(host for host in silent if self._failures[host] >= _FAILURES)
        chosen = [host for host in candidates if host not in silent]
        for host in sorted(chosen, key=self._failures.__getitem__, reverse=True):
            if self._failures[host] >= _FAILURES and len(chosen) > self.least:
                chosen.remove(host)
        before = self.ranks
        self.ranks = {host: self._all[host] for host in chosen}
        return [host for host in silent if host in before]
