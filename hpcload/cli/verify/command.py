"""Check the command's arguments, and hold its scratch folder.

`cli.main` calls `verify`, whose result is the exit status.
"""

import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path
from typing import NoReturn

from hpcload.cli.launch.choice import find_launcher
from hpcload.cli.launch.launchers import HERE
from hpcload.cli.verify.launching import Program
from hpcload.cli.verify.verification import AGREE, UNVERIFIED, Verdict, Verification
from hpcload.errors import ArgumentError, HpcloadError, amount, integer

_LAUNCHERS = "mpiexec", "mpirun", "prterun", "srun", "torchrun", "sbatch", "hpcload"
_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP
_EXAMPLE = "`hpcload verify -- python train.py`"


def _check_command(command: list[str]) -> None:
    if not command:
        raise ArgumentError(f"Give a command, as in {_EXAMPLE}.")
    name = Path(command[0]).name.partition(".")[0]
    if name in _LAUNCHERS:
        raise ArgumentError(
            f"verify starts the ranks itself, so leave {name} and its options out, as in "
            f"{_EXAMPLE}. -n gives their number."
        )
    if shutil.which(command[0]) is None:
        advice = " Put `python` before it." if command[0].endswith(".py") else ""
        raise ArgumentError(f"{command[0]} cannot be run.{advice}")


def _leave(number: int, _: object) -> NoReturn:
    for each in _SIGNALS:  # a second Ctrl-C must not cut the cleaning short
        signal.signal(each, signal.SIG_IGN)
    raise SystemExit(128 + number)


def _verify(command: list[str], ranks: int, steps: int, timeout: float, parent: str | None) -> None:
    _check_command(command)
    ranks = integer("-n", ranks, 2)
    steps = integer("--steps", steps, 1)
    launcher = find_launcher("verify")
    threads = max(len(os.sched_getaffinity(0)) // ranks, 1)
    program = Program(launcher, command, threads, amount("--timeout", timeout))
    if parent is None and HERE not in launcher.default_ranks():  # ranks on other hosts
        parent = os.getcwd()
    for number in _SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _leave)
    with tempfile.TemporaryDirectory(prefix="hpcload-verify-", dir=parent) as scratch:
        closing = Verification(program, Path(scratch).resolve(), ranks, steps).run()
    print(f"\n{closing}")


def verify(command: list[str], ranks: int, steps: int, timeout: float, scratch: str | None) -> int:
    """Print whether `command` trains as one unbroken process would, and return the status."""
    try:
        _verify(command, ranks, steps, timeout, scratch)
    except Verdict as verdict:
        print(f"\n{verdict}")
        return verdict.status
    except (HpcloadError, OSError) as error:
        print(f"hpcload verify: {error}", file=sys.stderr)
        return UNVERIFIED
    return AGREE
