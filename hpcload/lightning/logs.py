"""`self.log` for the global batch: every rank logs the value that one process would.

On more than one rank, `Shares` installs a `Log` as the module's `log`. It calls `begin` before each
batch, and the collective `flush` after the batch's step.
"""

import functools
import inspect
from collections import Counter
from typing import Any, NamedTuple

import torch
from lightning.pytorch import LightningModule
from torchmetrics import Metric

from hpcload.comm.channel import Channel
from hpcload.lightning.step_metrics import State, StepMetrics, set_step_value

# The group of a value that is the same on all ranks, which `Strategy.reduce` leaves as it is.
REDUCED = "reduced by hpcload"
_OPTIONS = list(inspect.signature(LightningModule.log).parameters)[3:]  # after name and value


class _Entry(NamedTuple):
    value: float | None  # times the weight, for a mean. None stands for a `Metric`
    weight: float
    options: dict[str, Any]
    states: list[State]  # of a `Metric` that is logged on_step


_Entries = dict[tuple[str, int], _Entry]  # by name, and by how often that was logged before


def _reduction(options: dict[str, Any]) -> str:
    given = options.get("reduce_fx", "mean")
    return str(getattr(given, "__name__", given)).lower().replace("avg", "mean")


def _merged(first: _Entries, second: _Entries) -> _Entries:
    merged = second | first
    for key in first.keys() & second.keys():
        ours = first[key]
        theirs = second[key]
        if ours.value is None or theirs.value is None:
            merged[key] = ours._replace(states=ours.states + theirs.states)
        else:
            combine: Any = {"min": min, "max": max}.get(_reduction(ours.options), sum)
            value = combine([ours.value, theirs.value])
            merged[key] = _Entry(value, ours.weight + theirs.weight, ours.options, [])
    return merged


class Log:
    """Stands in for a module's `log`. Outside a batch of a `Loader` it changes nothing.

    A step's values are held until `flush`, so they cost one exchange and may differ by rank.
    """

    def __init__(self, channel: Channel, module: LightningModule) -> None:
        self._channel = channel
        self._module = module
        self._log = functools.partial(type(module).log, module)
        self._rows: int | None = None
        self._held: list[tuple[str, Any, dict[str, Any]]] = []
        self._holds = False
        self._names: dict[int, str] = {}  # of metrics
        self.metrics = StepMetrics()

    def __reduce__(self) -> tuple[Any, ...]:
        """Give a copy of the module its plain `log`."""
        return functools.partial, (type(self._module).log, self._module)

    def begin(self, rows: int) -> None:
        """Called when a batch begins, of which this rank has `rows`."""
        self._rows = rows
        self._holds = True

    def end(self) -> None:
        """Called when the batch's last hook has run."""
        self._rows = None
        self._held = []
        self.metrics.forget()

    def __call__(self, name: str, value: Any, *arguments: Any, **options: Any) -> None:
        options.update(zip(_OPTIONS, arguments, strict=False))
        if self._rows is None or options.get("rank_zero_only") or not self._takes(value, options):
            self._log(name, value, **options)
            return
        if self._rows:
            # A copy, since the step may go on to change it in place.
            kept = value.detach().clone() if isinstance(value, torch.Tensor) else value
            self._held.append((name, kept, options))
        if not self._holds:  # in a hook at the batch's end
            self.flush()

    def _takes(self, value: Any, options: dict[str, Any]) -> bool:
        """Tell a value from what Lightning is to refuse, and note where a metric is found."""
        if isinstance(value, torch.Tensor):
            return value.numel() == 1
        if not isinstance(value, Metric):
            return not isinstance(value, dict | list | tuple | str | None)
        if id(value) not in self._names:
            self._names = {id(each): name for name, each in self._module.named_modules()}
        options["metric_attribute"] = self._names.get(id(value), options.get("metric_attribute"))
        return id(value) in self._names

    def _is_on_step(self, options: dict[str, Any]) -> bool:
        given = options.get("on_step")
        return self._module.trainer.training if given is None else bool(given)

    def _entries(self) -> _Entries:
        entries: _Entries = {}
        seen = Counter[str]()
        for name, value, options in self._held:
            weight = float(options.pop("batch_size", None) or self._rows or 0)
            options.update(sync_dist=True, sync_dist_group=REDUCED)
            number = None
            states = []
            if not isinstance(value, Metric):
                number = float(value) * (weight if _reduction(options) == "mean" else 1)
            elif self._is_on_step(options):
                states = self.metrics.states(value)
            entries[name, seen[name]] = _Entry(number, weight, options, states)
            seen[name] += 1
        return entries

    def flush(self) -> None:
        """Log all ranks' values. Collective."""
        entries = self._channel.merge("self.log", self._entries(), _merged)
        self._held = []
        self._holds = False
        for key in sorted(entries):  # metrics are computed in this order, and that is collective
            value, weight, options, states = entries[key]
            logged: Any = value
            if value is None:
                logged = self._module.get_submodule(options["metric_attribute"])
                if self._is_on_step(options):
                    set_step_value(key[0], logged, states)
            elif _reduction(options) == "mean":
                logged = value / weight
            self._log(key[0], logged, batch_size=round(weight), **options)
