"""A torchmetrics `Metric` that is logged `on_step`: its value for the global batch.

`Log` owns a `StepMetrics`, which captures each metric's state for the batch. `Log.flush` exchanges
those states, and then calls `set_step_value`. Nothing here communicates.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torchmetrics import Metric

from hpcload.errors import ArgumentError
from hpcload.lightning import fillers

State = dict[str, Any]  # arrays and lists of arrays, which are quicker to send than tensors


class StepMetrics:
    """Calling a metric computes it on a state that holds only that batch. This keeps that state."""

    def __init__(self) -> None:
        self._states: dict[int, dict[str, Any]] = {}
        self._watched: set[int] = set()
        self._hooks = contextlib.ExitStack()

    def watch(self, module: torch.nn.Module) -> None:
        """Follow the module's metrics until `close`."""
        for name, metric in module.named_modules():
            if not isinstance(metric, Metric) or id(metric) in self._watched:
                continue
            if metric.dist_sync_on_step:
                raise ArgumentError(
                    f"{name!r} has dist_sync_on_step=True, which would count the filler of a rank "
                    "with no rows. Leave it out: self.log gives the global batch's value."
                )
            self._watched.add(id(metric))
            compute = functools.partial(self._compute, metric, metric.compute)
            self._hooks.enter_context(fillers.replaced(metric, "compute", compute))

    def close(self) -> None:
        """Leave the metrics as they were."""
        self._hooks.close()
        self._watched.clear()
        self._states.clear()

    def _compute(self, metric: Metric, compute: Callable[[], Any]) -> Any:
        if metric._enable_grad:  # noqa: SLF001 - true only while the metric is being called
            self._states[id(metric)] = metric.metric_state
        return compute()

    def forget(self) -> None:
        """Called when a batch has ended."""
        self._states.clear()

    def states(self, metric: Metric) -> list[State]:
        """Return this rank's state of the batch, or none if the metric was not called on it."""
        if id(metric) not in self._states:
            return []
        return [{name: _to_arrays(value) for name, value in self._states[id(metric)].items()}]


def _to_arrays(value: Any) -> Any:
    if isinstance(value, list):
        return [_to_arrays(each) for each in value]
    if not isinstance(value, torch.Tensor):
        return value
    if value.dtype == torch.bfloat16:
        value = value.float()
    return value.numpy(force=True)


def _to_tensors(value: Any, device: torch.device) -> Any:
    if isinstance(value, list):
        return [_to_tensors(each, device) for each in value]
    if not hasattr(value, "dtype"):
        return value
    return torch.as_tensor(value, device=device)


def set_step_value(name: str, metric: Metric, states: list[State]) -> None:
    """Give Lightning the value of all ranks' states, joined as torchmetrics joins an epoch's."""
    if any(isinstance(each, Metric) for each in metric.children()):
        raise ArgumentError(
            f"{name!r} is made of other metrics, so its value for one step would be one rank's. "
            "Log it with on_step=False, on_epoch=True."
        )
    value: Any = None
    if states:
        own = metric.metric_state
        for key, reduce in metric._reductions.items():  # noqa: SLF001
            parts = [_to_tensors(state[key], metric.device) for state in states]
            joined: Any
            if isinstance(parts[0], list):
                joined = [each for part in parts for each in part]
            else:
                joined = torch.stack(parts)
            setattr(metric, key, reduce(joined) if callable(reduce) else joined)
        value = type(metric).compute(metric)  # the instance's own would ask the other ranks
        for key, state in own.items():
            setattr(metric, key, state)
    if isinstance(value, torch.Tensor):
        value = value.squeeze()
    metric._forward_cache = value  # noqa: SLF001 - where Lightning reads it
