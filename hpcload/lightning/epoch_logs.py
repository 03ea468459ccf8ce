"""What training has logged `on_epoch` so far, which Lightning's checkpoint does not hold."""

from typing import Any

import torch
from lightning.pytorch import Trainer

Totals = dict[str, dict[str, Any]]  # by Lightning's key; a mean's value is its weighted sum


def _results(trainer: Trainer) -> Any:
    return trainer.fit_loop.epoch_loop._results  # noqa: SLF001 - no public hook has them


def _joined(reduction: str, first: Any, second: Any) -> Any:
    combine: Any = {"min": min, "max": max}.get(reduction, sum)
    return combine([first, second])


class EpochLogs:
    """Adds the totals from before a resume to those after it, as the epoch ends."""

    def __init__(self) -> None:
        self._earlier: Totals = {}
        self._held: Totals | None = None
        self._made: list[str] = []

    def begin_epoch(self, trainer: Trainer, earlier: Totals) -> None:
        """Hear of an epoch, and of what was logged in it before a resume."""
        for key in self._made:  # the program may log these with other options
            _results(trainer).pop(key, None)
        self._made = []
        self._earlier = earlier
        self._held = None

    def hold(self, trainer: Trainer) -> None:
        """Leave out what is logged from now until `release`, since a resume would repeat it."""
        if self._held is None:
            self._held = self._totals(trainer)

    def release(self) -> None:
        """Hear of an optimizer step."""
        self._held = None

    def _totals(self, trainer: Trainer) -> Totals:
        totals = dict(self._earlier)
        for key, result in _results(trainer).items():
            meta = result.meta
            if result.has_reset or not (result.is_tensor and meta.on_epoch):
                continue
            total = {
                "hook": meta.fx,
                "name": meta.name,
                "options": {"on_step": meta.on_step, "logger": meta.logger},
                "reduction": meta.reduce_fx.__name__,
                "value": result.value,
                "weight": getattr(result, "cumulated_batch_size", 0),
            }
            if key in totals:
                total["value"] = _joined(total["reduction"], total["value"], totals[key]["value"])
                total["weight"] = total["weight"] + totals[key]["weight"]
            totals[key] = total
        return totals

    def state(self, trainer: Trainer) -> Totals:
        """Return the totals at the last optimizer step, as plain numbers."""
        totals = self._totals(trainer) if self._held is None else self._held
        return {
            key: total | {"value": float(total["value"]), "weight": int(total["weight"])}
            for key, total in totals.items()
        }

    def end_epoch(self, trainer: Trainer) -> None:
        """Call this before anything reads the epoch's values."""
        self.hold(trainer)  # for a save after a stop, when Lightning has reset them
        results = _results(trainer)
        totals = self._totals(trainer)
        for key in self._earlier:
            total = totals[key]
            if key not in results:
                self._made.append(key)
                results.log(
                    total["hook"],
                    total["name"],
                    torch.tensor(0.0),
                    reduce_fx=total["reduction"],
                    sync_dist=True,  # which without a function only keeps Lightning from warning
                    batch_size=1,
                    **total["options"],
                )
            result = results[key]
            result.value = torch.as_tensor(total["value"]).to(result.value)
            if result.meta.is_mean_reduction:
                weight = torch.as_tensor(total["weight"])
                result.cumulated_batch_size = weight.to(result.cumulated_batch_size)
        self._earlier = {}
