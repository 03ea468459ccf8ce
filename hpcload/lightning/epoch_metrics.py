"""Save and restore the states that the module's torchmetrics have accumulated in this epoch.

`EpochLogs` calls `snapshot` and `gather` for a checkpoint, and `restore` as the resumed epoch
begins.
"""

from typing import Any

import torch
from torchmetrics import Metric
from torchmetrics.utilities.data import dim_zero_cat, dim_zero_max, dim_zero_min, dim_zero_sum

from hpcload.comm.channel import Channel

States = dict[str, list[dict[str, Any]]]  # by the metric's name, each rank's that has one
_JOINABLE = dim_zero_cat, dim_zero_max, dim_zero_min, dim_zero_sum


def _reductions(metric: Metric) -> dict[str, Any]:
    return metric._reductions  # noqa: SLF001


def _can_join(metric: Metric) -> bool:
    """Tell whether one rank can hold several ranks' states without changing the result."""
    return all(
        isinstance(state, list) or _reductions(metric)[key] in _JOINABLE
        for key, state in metric.metric_state.items()
    )


def _joined(metric: Metric, key: str, parts: list[Any]) -> Any:
    """Return one state of a metric from the ranks' `parts` of it."""
    if isinstance(parts[0], list):
        return [each for part in parts for each in part]
    return _reductions(metric)[key](torch.stack(parts))


def _moved(state: Any, device: torch.device | str) -> Any:
    if isinstance(state, list):
        return [_moved(each, device) for each in state]
    return state.to(device) if isinstance(state, torch.Tensor) else state


def _copy(state: Any) -> Any:
    return list(state) if isinstance(state, list) else state.detach().clone()


def snapshot(metrics: dict[str, Metric]) -> States:
    """Return this rank's states."""
    return {
        name: [{key: _copy(state) for key, state in metric.metric_state.items()}]
        for name, metric in metrics.items()
        if metric.update_called and _can_join(metric)
    }


def _merged(first: States, second: States) -> States:
    return {name: first.get(name, []) + second.get(name, []) for name in first | second}


def gather(channel: Channel, own: States) -> States:
    """Return all ranks' states. Collective."""
    on_host = {
        name: [{key: _moved(state, "cpu") for key, state in states.items()}]
        for name, [states] in own.items()
    }
    if channel.size == 1:  # whose world may have been closed
        return on_host
    return channel.merge("save_checkpoint", on_host, _merged)


def restore(channel: Channel, metrics: dict[str, Metric], saved: States) -> None:
    """Deal the states out to the ranks, which may be more or fewer than they were."""
    for name in saved.keys() & metrics.keys():
        metric = metrics[name]
        metric.reset()  # a persistent one has been given the first rank's state
        metric._update_count = 1  # noqa: SLF001 - or `compute` would warn
        mine = saved[name][channel.rank :: channel.size]
        if not mine:
            continue
        for key in metric.metric_state:
            state = _joined(metric, key, [states[key] for states in mine])
            setattr(metric, key, _moved(state, metric.device))
