"""The main loop of `hpcload launch`: start a job, forward signals, and decide on restarts."""

import json
import signal
import sys
import time
import uuid

from hpcload.cli.launch.choice import find_launcher
from hpcload.cli.launch.hosts import Hosts, assign
from hpcload.cli.launch.job import Job
from hpcload.cli.launch.launchers import Launcher
from hpcload.cli.launch.news import new_mark
from hpcload.comm.abort import say
from hpcload.comm.supervision import RUN_ID_PREFIX, Launch, Restart
from hpcload.comm.world import PREEMPTED
from hpcload.errors import ArgumentError, amount, integer

_FIRST_PATIENCE = 3  # Slurm may run a node's prolog before its first step
_LONGEST_COMMAND = 100_000  # it travels in one variable, of which Linux takes 128 KiB
_UNRECORDED = 50  # the most restarts that are passed to a job, since that is in the environment


class _Signals:
    """Forwards signals to `job`. After one, `status` is the supervisor's own exit status."""

    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher
        self.status = 0
        self.job: Job | None = None
        for number in signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                signal.signal(number, self._catch)

    def _catch(self, number: int, _: object) -> None:
        is_repeat = self.status != 0
        if number == signal.SIGINT:
            self.status = 128 + number
        elif not is_repeat:
            self.status = PREEMPTED
        if self.job is None:
            return
        if number == signal.SIGINT and is_repeat:
            self.job.give_up()
        elif number in (signal.SIGINT, signal.SIGUSR1):
            self.job.pass_on(number)
        else:
            self.job.pass_on(self._launcher.save_signal)

    def exit_status(self, job_status: int) -> int:
        """Return the status to exit with after the last job."""
        if self.status == 128 + signal.SIGINT and job_status > 0:
            return self.status
        # Outside a Run a signal kills the ranks, and a rerun still goes on from the last save.
        if self.status and job_status > 128:
            return self.status
        return job_status

    def watch(self, job: Job) -> None:
        """Forward signals to `job` from now on. End it if one came while it was starting."""
        self.job = job
        if self.status:
            job.give_up()


def _unrecorded(restarts: list[Restart], job: Job, new: Restart) -> list[Restart]:
    """Return the restarts that are still to be put in a run's events."""
    if job.entered:
        new["run"], new["began"] = list(job.entered.items())[-1]
        restarts = [each for each in restarts if each.get("run", new["run"]) not in job.entered]
    elif restarts and "run" in restarts[-1]:
        new["run"] = restarts[-1]["run"]
    return [*restarts, new][-_UNRECORDED:]


def _torchrun_variables(hosts: Hosts, name: str, restart: int, most: int) -> dict[str, str]:
    """Return torchrun's variables that all ranks share. Each rank's parent adds the rest."""
    address, port = hosts.rendezvous()
    return {
        "MASTER_ADDR": address,
        "MASTER_PORT": str(port),
        "TORCHELASTIC_RUN_ID": name,  # by which Lightning reads these, and not Slurm's or MPI's
        "TORCHELASTIC_RESTART_COUNT": str(restart),
        "TORCHELASTIC_MAX_RESTARTS": str(most),
        "TORCHELASTIC_USE_AGENT_STORE": "False",  # rank 0 serves the store
    }


def _restart_loop(
    launcher: Launcher, hosts: Hosts, launch: Launch, most: int, signals: _Signals
) -> int:
    number = 0
    faults = set[tuple[str, int | None]]()
    name = RUN_ID_PREFIX + uuid.uuid4().hex
    while True:
        began = time.time()
        launch["size"] = sum(hosts.ranks.values())
        launch["counts"] = list(hosts.ranks.values())
        job = Job(launcher, hosts, launch, _torchrun_variables(hosts, name, number, most))
        signals.watch(job)
        outcome = job.wait()
        ended = time.time()
        if signals.status or not outcome.cause:
            return signals.exit_status(outcome.status)
        cause = outcome.cause.rstrip(".")
        lost = []
        if number < most:
            lost = hosts.choose(outcome.blamed, job.lost)
        if lost:
            cause = f"{', '.join(lost)} stopped answering"
        elif outcome.faults & faults:
            step = "" if job.step is None else f" at step {job.step:,}"
            say(f"not starting again, since the job failed twice in this way{step}: {cause}.")
            return outcome.status
        else:
            faults |= outcome.faults
        if signals.status:
            return signals.status
        if number == most:
            say(f"not starting again, as --restarts is {most}: {cause}.")
            return outcome.status
        if len(hosts.ranks) < hosts.least:
            say(f"not starting again, as --min-nodes is {hosts.least}: {cause}.")
            return outcome.status
        number += 1
        new = Restart(number=number, cause=cause, left_out=hosts.left_out, began=began, ended=ended)
        launch["restarts"] = _unrecorded(launch["restarts"], job, new)
        say(f"{cause}. Restart {number} of {most}, {_size(hosts)}.")


def _size(hosts: Hosts) -> str:
    count = sum(hosts.ranks.values())
    text = f"on {count:,} rank{'s' * (count != 1)}"
    if hosts.left_out:
        text += f", without {', '.join(hosts.left_out)}"
    return text


def supervise(
    command: list[str], n: int | None, names: str | None, least: int, most: int, timeout: float
) -> int:
    """Run `command` on `n` ranks, and return the exit status.

    `names`, `least`, `most` and `timeout` are --hosts, --min-nodes, --restarts and --host-timeout.
    """
    if not command:
        raise ArgumentError("Give a command, as in `hpcload launch -n 4 -- python train.py`.")
    length = len(json.dumps(command))
    if length > _LONGEST_COMMAND:
        raise ArgumentError(
            f"The command may have {_LONGEST_COMMAND:,} characters, not {length:,}. Pass a glob in "
            "quotes, or a file that lists the names."
        )
    most = integer("--restarts", most)
    timeout = amount("--host-timeout", timeout)
    launcher = find_launcher()
    ranks = assign(launcher, n, names)
    least = integer("--min-nodes", least, 1, len(ranks))
    signals = _Signals(launcher)
    hosts = Hosts(launcher, ranks, least, timeout, lambda: bool(signals.status))
    hosts.choose([], [], _FIRST_PATIENCE)
    if signals.status:
        return signals.status
    if len(hosts.ranks) < least:
        say(f"not starting, as {len(hosts.ranks)} hosts answer and --min-nodes is {least}.")
        return 1
    if hosts.left_out:
        say(f"starting {_size(hosts)}.")
    launch = Launch(
        command=command,
        ranks=sum(ranks.values()),
        size=0,
        counts=[],
        mark=new_mark(),
        terminal=sys.stderr.isatty(),
        restarts=[],
    )
    return _restart_loop(launcher, hosts, launch, most, signals)
