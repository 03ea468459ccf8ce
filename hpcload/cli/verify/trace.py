"""What the ranks of one launch have recorded.

`Program.launch` polls `Trace.read` while the ranks run, and returns the trace for comparison.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hpcload.probe.plan import LaunchPlan, Step
from hpcload.probe.records import Reader
from hpcload.probe.sketches import Sketch

ByRank = dict[int, Sketch]
Values = dict[str, ByRank]  # by name


@dataclass
class Batch:
    """A global batch."""

    samples: dict[int, list[int]] = field(default_factory=dict)  # by rank
    fields: Values = field(default_factory=dict)


@dataclass
class StepRecord:
    """`aligned` is false if it began before the probe could align the draws."""

    batches: dict[str, Batch] = field(default_factory=lambda: defaultdict(Batch))
    gradients: Values = field(default_factory=dict)
    state: Values = field(default_factory=dict)
    draws: dict[int, int] = field(default_factory=dict)  # a digest of the real ones, by rank
    aligned: bool = True


def _add(values: Values, rank: int, sketches: dict[str, list[Any]]) -> None:
    for name, fields in sketches.items():
        values.setdefault(name, {})[rank] = Sketch(*fields)


class Trace:
    """A later record of a step replaces an earlier one, which a rerun has taken back."""

    def __init__(self, plan: LaunchPlan) -> None:
        self.plan = plan
        self.steps: dict[Step, StepRecord] = {}
        self.entry: Values = {}  # the state that the Run began with
        self.sizes: dict[str, int] = {}
        self.runs: list[str] = []
        self.forms: set[str] = set()  # of the draws
        self.is_coarse = False
        self.method = ""  # of training, if that is not meant to equal one process's
        self.leftovers: set[str] = set()
        self.ends: dict[str, str] = {}  # why, by process
        self.ranks: dict[str, int] = {}  # by process
        self.failure = ""  # why the launch is of no use
        self.output = ""  # its last lines
        self._reader = Reader(Path(plan.folder))

    def read(self) -> bool:
        """Take in what has been added, and return whether there was anything."""
        found = False
        for process, record in self._reader.new_records():
            found = True
            self._take(process, record)
        return found

    def _take(self, process: str, record: dict[str, Any]) -> None:
        rank = self.ranks.get(process)
        match record["kind"]:
            case "rank":
                self.ranks[process] = record["rank"]
            case "end":
                self.ends[process] = record["why"]
            case "leftover":
                self.leftovers.add(record["path"])
            case "draw":
                self.forms.add(record["form"])
            case "coarse":
                self.is_coarse = True
            case "method":
                self.method = record["method"]
            case "size" if rank == 0:
                self.sizes[record["key"]] = record["size"]
            case "run" if rank == 0:
                self.runs.append(record["folder"])
            case "entry" if rank is not None:
                _add(self.entry, rank, record["state"])
            case "step" if rank is not None:
                self._take_step(rank, record)

    def _take_step(self, rank: int, record: dict[str, Any]) -> None:
        step = self.steps.setdefault(Step(*record["step"]), StepRecord())
        step.aligned &= record["aligned"]
        for number, (samples, fields) in record["batches"].items():
            step.batches[number].samples[rank] = samples
            _add(step.batches[number].fields, rank, fields)
        _add(step.gradients, rank, record.get("gradients", {}))
        _add(step.state, rank, record.get("state", {}))
        if "draws" in record:
            step.draws[rank] = record["draws"]

    @property
    def end(self) -> str:
        """Why the probe has ended the program, or "" if it has not."""
        return next(iter(self.ends.values()), "")

    def saveable(self) -> list[Step]:
        """Return the steps of a Run after which its state was whole."""
        return sorted(k for k, each in self.steps.items() if each.draws and each.state)

    def has_only_zeros(self) -> bool:
        """Tell whether there are gradients, and all of them are 0."""
        named = [ranks for each in self.steps.values() for ranks in each.gradients.values()]
        return bool(named) and not any(any(x.values) for ranks in named for x in ranks.values())
