"""Start a launcher, and end all that it has started on this host."""

import contextlib
import subprocess
import time
import uuid
from typing import Any

import psutil

from hpcload.cli.launch.launchers import Launcher, Ranks

_TAG = "HPCLOAD_LAUNCH_ID"
_CLEAN_UP = 1.0  # seconds in which a launcher can reach other hosts, and remove its files


class Started(subprocess.Popen[bytes]):
    """A running launcher. It has its own session, so Ctrl-C reaches it only when forwarded."""

    def __init__(
        self,
        launcher: Launcher,
        ranks: Ranks,
        command: list[str],
        variables: dict[str, str],
        **options: Any,
    ) -> None:
        self._tag = uuid.uuid4().hex
        env = {**launcher.variables(ranks), **variables, _TAG: self._tag}
        line = [*launcher.line(ranks, env), *command]
        super().__init__(line, env=env, start_new_session=True, **options)

    def family(self) -> list[psutil.Process]:
        """Return the launcher, and all that it has started on this host."""
        # Not by descent, since launchers' daemons and the orphans of a dead one have left the tree.
        found = []
        for pid in psutil.pids():
            with contextlib.suppress(psutil.Error):
                process = psutil.Process(pid)
                if process.environ().get(_TAG) == self._tag:
                    found.append(process)
        return found

    def end(self) -> None:
        """Leave no process behind."""
        self.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.wait(_CLEAN_UP)
        deadline = time.monotonic() + 10 * _CLEAN_UP  # one in a hung file system cannot die
        while time.monotonic() < deadline:
            family = self.family()
            if not family:
                break
            for each in family:
                with contextlib.suppress(psutil.Error):
                    each.kill()
            time.sleep(0.005)
        self.poll()
