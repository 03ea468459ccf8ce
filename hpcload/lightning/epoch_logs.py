"""What training has logged `on_epoch` so far, which Lightning's checkpoint does not hold.

`Progress` calls it from its hooks, so that an epoch which is resumed midway logs the same values as
an unbroken one. Only `EpochLogs.state`, at a save, is collective.
"""

from typing import Any

import torch
from lightning.pytorch import Trainer
from torchmetrics import Metric

from hpcload.comm.channel import Channel
from hpcload.lightning import epoch_metrics

Totals = dict[str, dict[str, Any]]  # by Lightning's key; a mean's value is its weighted sum


def _results(trainer: Trainer) -> Any:
    return trainer.fit_loop.epoch_loop._results  # noqa: SLF001 - no public hook has them


def _metrics(trainer: Trainer) -> dict[str, Metric]:
    parts = trainer.lightning_module.named_modules()
    return {name: part for name, part in parts if isinstance(part, Metric)}


def _joined(reduction: str, first: Any, second: Any) -> Any:
    combine: Any = {"min": min, "max": max}.get(reduction, sum)
    return combine([first, second])


class EpochLogs:
    """Adds the totals from before a resume to those after it, as the epoch ends."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._metrics: dict[str, Metric] = {}
        self._held_metrics: epoch_metrics.States | None = None
        self._earlier: Totals = {}
        self._held: Totals | None = None
        self._made: list[str] = []

    def begin_epoch(self, trainer: Trainer, saved: dict[str, Any] | None) -> None:
        """Begin an epoch. `saved` is what it had logged before a resume."""
        for key in self._made:  # the program may log these with other options
            _results(trainer).pop(key, None)
        self._made = []
        self._earlier = {}
        self._metrics = _metrics(trainer)
        self.release()
        if saved is not None:
            self._earlier = saved["totals"]
            epoch_metrics.restore(self._channel, self._metrics, saved["metrics"])

    def hold(self, trainer: Trainer) -> None:
        """Leave out what is logged from now until `release`, since a resume would repeat it."""
        if self._held is None:
            self._held = self._totals(trainer)
            self._held_metrics = epoch_metrics.snapshot(self._metrics)

    def release(self) -> None:
        """End a `hold`. Called after an optimizer step."""
        self._held = None
        self._held_metrics = None

    def _totals(self, trainer: Trainer) -> Totals:
        totals = dict(self._earlier)
        for key, result in _results(trainer).items():
            meta = result.meta
            if result.has_reset or not meta.on_epoch:
                continue
            total = {
                "hook": meta.fx,
                "name": meta.name,
                "options": {"on_step": meta.on_step, "logger": meta.logger},
                "reduction": meta.reduce_fx.__name__,
                "metric": meta.metric_attribute,
                "value": result.value if result.is_tensor else 0,
                "weight": getattr(result, "cumulated_batch_size", 0),
            }
            if key in totals:
                total["value"] = _joined(total["reduction"], total["value"], totals[key]["value"])
                total["weight"] = total["weight"] + totals[key]["weight"]
            totals[key] = total
        return totals

    def state(self, trainer: Trainer) -> dict[str, Any]:
        """Return what had been logged at the last optimizer step. Collective."""
        totals = self._totals(trainer) if self._held is None else self._held
        own = self._held_metrics
        if own is None:
            own = epoch_metrics.snapshot(self._metrics)
        numbers = {
            key: total | {"value": float(total["value"]), "weight": int(total["weight"])}
            for key, total in totals.items()
        }
        states = epoch_metrics.gather(self._channel, own) if self._metrics else {}
        return {"totals": numbers, "metrics": states}

    def forget_metrics(self) -> None:
        """Have `state` ask no other rank, after an error that they may not share."""
        self._metrics = {}

    def end_epoch(self, trainer: Trainer, is_whole: bool) -> None:
        """Call this before anything reads the epoch's values."""
        self.hold(trainer)  # for a save after a stop, when Lightning has reset them
        if is_whole:
            self._held_metrics = {}  # which may be large
        results = _results(trainer)
        totals = self._totals(trainer)
        for key in self._earlier:
            total = totals[key]
            metric = self._metrics.get(total["metric"])
            if key not in results:
                self._made.append(key)
                results.log(
                    total["hook"],
                    total["name"],
                    torch.tensor(0.0) if metric is None else metric,
                    metric_attribute=total["metric"],
                    reduce_fx=total["reduction"],
                    sync_dist=True,  # which without a function only keeps Lightning from warning
                    batch_size=1,
                    **total["options"],
                )
            result = results[key]
            if not result.is_tensor:
                continue
            result.value = torch.as_tensor(total["value"]).to(result.value)
            if result.meta.is_mean_reduction:
                weight = torch.as_tensor(total["weight"])
                result.cumulated_batch_size = weight.to(result.cumulated_batch_size)
        self._earlier = {}
