"""Parse the command line, and run one of the commands."""

import argparse
import importlib.metadata
import itertools
import sys
from pathlib import Path

from hpcload.cli.doctor import doctor
from hpcload.cli.inspect import inspect
from hpcload.cli.launch.supervisor import supervise
from hpcload.cli.verify.command import verify
from hpcload.errors import ArgumentError, HpcloadError, amount
from hpcload.run import inbox
from hpcload.run.report.page import write_report
from hpcload.run.telemetry import logs


def _add_verify(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-n", type=int, default=3, help="ranks to compare with one; default 3")
    parser.add_argument("--steps", type=int, default=8, help="of each launch; default 8")
    parser.add_argument(
        "--timeout",
        type=float,
        default=600,
        metavar="SECONDS",
        help="that the set-up or a step may take; default 600",
    )
    parser.add_argument(
        "--scratch", metavar="DIR", help="for its files; default: TMPDIR, or under Slurm here"
    )
    parser.add_argument("program", nargs=argparse.REMAINDER, metavar="-- COMMAND")


def _program(words: list[str]) -> list[str]:
    if words[:1] == ["--"]:
        return words[1:]
    return words


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("hpcload", description="Tools for training under MPI.")
    parser.add_argument(
        "--version", action="version", version=importlib.metadata.version("hpcload")
    )
    commands = parser.add_subparsers(dest="command", required=True)
    check = commands.add_parser("doctor", help="check the cluster; run it under your launcher")
    check.add_argument("--json", action="store_true", help="print the findings as JSON")
    start = commands.add_parser("launch", help="start a job, and again when it loses a rank")
    start.add_argument("-n", type=int, help="ranks in all; default: Slurm's, or one a host")
    start.add_argument("--hosts", metavar="A,B", help="default: Slurm's, or this machine")
    start.add_argument(
        "--min-nodes",
        type=int,
        default=1,
        metavar="M",
        help="the fewest hosts to go on with; default 1",
    )
    start.add_argument(
        "--restarts", type=int, default=3, metavar="K", help="how often to start again; default 3"
    )
    start.add_argument(
        "--host-timeout",
        type=float,
        default=20,
        metavar="SECONDS",
        help="within which a host must answer; default 20",
    )
    start.add_argument("program", nargs=argparse.REMAINDER, metavar="-- COMMAND")
    _add_verify(commands.add_parser("verify", help="check that a program trains as one process"))
    look = commands.add_parser("inspect", help="list the fields of data, and how to open it")
    look.add_argument("path", metavar="PATH", help="a file, a folder, or a glob in quotes")
    look.add_argument("more", nargs="*", help=argparse.SUPPRESS)
    look.add_argument("--raw", metavar="DTYPE", help="of files that have no header")
    report = commands.add_parser("report", help="write a page on where a run's time goes")
    report.add_argument("directory", type=Path, metavar="RUN_DIR")
    report.add_argument("-o", "--output", type=Path, help="default: RUN_DIR/report.html")
    change = commands.add_parser("set", help="change hyperparameters of a live run")
    change.add_argument("directory", type=Path, metavar="RUN_DIR")
    change.add_argument("changes", nargs="+", metavar="NAME=VALUE")
    change.add_argument(
        "--wait", type=float, default=60, metavar="SECONDS", help="for the job's answer; default 60"
    )
    return parser


def _continues(change: str, before: str, word: str) -> bool:
    """Tell whether `word`, which follows `before`, belongs to the `change` so far."""
    name, equals, value = change.partition("=")
    if not name or value:
        return False
    if not equals:
        return word.startswith("=")
    return before == "=" or "=" not in word


def _joined(words: list[str]) -> list[str]:
    """Undo the shell's splitting of `lr = 0.01`. After a lone `=`, any word is the value."""
    changes: list[str] = []
    for before, word in itertools.pairwise(["", *words]):
        if changes and _continues(changes[-1], before, word):
            changes[-1] += word
        else:
            changes.append(word)
    return changes


def _set(directory: Path, words: list[str], wait: float) -> None:
    values = {}
    changes = _joined(words)
    for change in changes:
        name, equals, text = change.partition("=")
        if not equals or name.strip() in values:
            raise ArgumentError(f"Give each name once, as NAME=VALUE, not {change!r}.")
        if name.endswith(" "):  # as in "lr = 0.01", within quotes
            text = text.lstrip()
        values[name.strip()] = text
    kinds = [record["event"] for record in logs.read(directory / logs.EVENTS)]
    if kinds[-1:] == ["end"]:
        raise ArgumentError(f"The job in {directory} has ended, so nothing was changed.")
    step = inbox.send(directory, values, amount("--wait", wait))
    print(f"{' '.join(changes)} from step {step:,} on")


def main() -> int:
    """Return the exit status."""
    args = _parser().parse_args()
    if args.command == "doctor":
        return doctor(args.json)
    if args.command == "verify":
        return verify(_program(args.program), args.n, args.steps, args.timeout, args.scratch)
    try:
        if args.command == "launch":
            limits = args.min_nodes, args.restarts, args.host_timeout
            return supervise(_program(args.program), args.n, args.hosts, *limits)
        if args.command == "inspect":
            if args.more:
                raise ArgumentError(
                    f"Give one path, not {len(args.more) + 1:,}: put a glob in quotes."
                )
            print(*inspect(args.path, args.raw), sep="\n")
            return 0
        if not (args.directory / logs.EVENTS).is_file():
            raise ArgumentError(f"{args.directory} is no run's directory: it has no {logs.EVENTS}.")
        if args.command == "set":
            _set(args.directory, args.changes, args.wait)
        else:
            output = args.output or args.directory / "report.html"
            print(*write_report(args.directory, output), f"Wrote {output}", sep="\n")
    except (HpcloadError, OSError) as error:
        print(f"hpcload {args.command}: {error}", file=sys.stderr)
        return 1
    return 0
