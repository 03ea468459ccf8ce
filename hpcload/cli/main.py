"""Parse the command line, and run one of the commands."""

import argparse
import importlib.metadata
import sys
from pathlib import Path

from hpcload.cli.doctor import doctor
from hpcload.cli.inspect import inspect
from hpcload.errors import ArgumentError, HpcloadError, amount
from hpcload.run import inbox
from hpcload.run.report.page import write_report
from hpcload.run.telemetry import logs


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("hpcload", description="Tools for training under MPI.")
    parser.add_argument(
        "--version", action="version", version=importlib.metadata.version("hpcload")
    )
    commands = parser.add_subparsers(dest="command", required=True)
    check = commands.add_parser("doctor", help="check the cluster; run it under your launcher")
    check.add_argument("--json", action="store_true", help="print the findings as JSON")
    look = commands.add_parser("inspect", help="list the fields of data, and how to open it")
    look.add_argument("path", metavar="PATH", help="a file, a folder, or a glob in quotes")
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


def _set(directory: Path, changes: list[str], wait: float) -> None:
    values = {}
    for change in changes:
        name, equals, text = change.partition("=")
        if not equals or name.strip() in values:
            raise ArgumentError(f"Give each name once, as NAME=VALUE, not {change!r}.")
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
    try:
        if args.command == "inspect":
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
