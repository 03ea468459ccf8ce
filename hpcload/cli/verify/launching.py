"""Launch the program once, follow its records, and leave nothing of it behind.

`Verification` calls `Program.launch` for one launch at a time. It blocks until all ranks have ended
or been killed.
"""

import contextlib
import os
import shutil
import subprocess
import time
from pathlib import Path

import psutil

from hpcload.cli.launch.launchers import Launcher
from hpcload.cli.launch.processes import Started
from hpcload.cli.launch.rank import die_with_parent
from hpcload.cli.verify.trace import Trace
from hpcload.probe.leftovers import segments
from hpcload.probe.plan import VARIABLE, LaunchPlan

_LAST_LINES = 25
_LAST_BYTES = 1 << 14


def _kill_ranks(launcher: Started, plan_file: Path, leftovers: set[str]) -> None:
    """Give no handler of SIGTERM, and no script around the program, the time to write anything."""
    ranks = []
    for process in launcher.family():
        with contextlib.suppress(psutil.Error, OSError):
            if process.environ().get(VARIABLE) == str(plan_file):
                process.suspend()
                ranks.append(process)
                leftovers |= segments(process.pid)  # it may not yet have told of them
    for each in ranks:
        with contextlib.suppress(psutil.Error):
            each.kill()


def _remove(path: str) -> None:
    if os.path.isdir(path) and not os.path.islink(path):
        shutil.rmtree(path, ignore_errors=True)
    else:
        with contextlib.suppress(OSError):
            os.unlink(path)


def _last_lines(path: Path) -> str:
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - _LAST_BYTES, 0))
        lines = file.read().decode(errors="replace").strip().splitlines()
    return "\n".join(lines[-_LAST_LINES:])


class Program:
    """The user's command. All its ranks are on one host."""

    def __init__(
        self, launcher: Launcher, command: list[str], threads: int, timeout: float
    ) -> None:
        self._launcher = launcher
        self._command = command
        self._timeout = timeout
        self._host = next(iter(launcher.default_ranks()))
        # The same threads in every launch, and no compiler between the probe and PyTorch.
        self._variables = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(threads))}
        self._variables.update(TORCH_COMPILE_DISABLE="1", PYTHONUNBUFFERED="1")

    def launch(self, plan: LaunchPlan) -> Trace:
        """Return what the ranks have recorded, once none of them is left."""
        Path(plan.folder).mkdir()
        plan_file = plan.write()
        log = Path(plan.folder, "output")
        trace = Trace(plan)
        # Through `env`, so that the variable tells the program's processes from the launcher's.
        command = ["env", f"{VARIABLE}={plan_file}", *self._command]
        with log.open("wb") as output:
            process = Started(
                self._launcher,
                {self._host: plan.ranks},
                command,
                self._variables,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                preexec_fn=die_with_parent,
            )
        try:
            trace.failure = self._follow(process, trace)
            trace.output = _last_lines(log)
        finally:
            _kill_ranks(process, plan_file, trace.leftovers)
            process.end()
            trace.read()
            for path in trace.leftovers:
                _remove(path)
        return trace

    def _follow(self, process: Started, trace: Trace) -> str:
        """Wait until every rank has come to its end. Return what has gone wrong, if anything."""
        heard = time.monotonic()
        while True:
            status = process.poll()
            if trace.read():
                heard = time.monotonic()
            if "ranks" in trace.ends.values() or len(trace.ranks) > trace.plan.ranks:
                return "starts ranks of its own, or does not join the launcher's"
            if len(trace.ends) == trace.plan.ranks or status == 0:
                return ""
            if status is not None:
                return f"failed with status {status}"
            if time.monotonic() - heard > self._timeout:
                return f"made no step for {self._timeout:g} s"
            time.sleep(0.01)
