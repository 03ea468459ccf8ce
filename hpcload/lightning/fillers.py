"""Keep a filler, the sample that a rank with no rows is given, out of every result.

These context managers patch the module for one batch. `Shares` enters them as the batch begins, and
`Strategy` enters `no_gradients` around the backward pass. None is collective.
"""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torchmetrics import Metric


@contextlib.contextmanager
def no_gradients(module: torch.nn.Module) -> Iterator[None]:
    """Have a backward pass add zeros. A weight of 0 would not do so for a loss that is NaN."""
    with contextlib.ExitStack() as hooks:
        for param in module.parameters():
            if param.requires_grad:
                hooks.enter_context(param.register_hook(torch.zeros_like))  # type: ignore[no-untyped-call]
        yield


@contextlib.contextmanager
def replaced(owner: object, name: str, hook: Callable[..., Any]) -> Iterator[None]:
    """Have Lightning find `hook` in place of a method of a module, a metric or a callback."""
    own = vars(owner).get(name)
    vars(owner)[name] = hook
    try:
        yield
    finally:
        del vars(owner)[name]
        if own is not None:
            vars(owner)[name] = own


def skipped(owner: object, name: str) -> contextlib.AbstractContextManager[None]:
    """Skip a hook. A step's call still passes through DDP, which may broadcast its buffers."""
    return replaced(owner, name, lambda *arguments, **options: None)


@contextlib.contextmanager
def no_metrics(module: LightningModule, callbacks: list[Any]) -> Iterator[None]:
    """Take back what the block adds to the torchmetrics of a module and of callbacks."""
    owners = [module, *(value for each in callbacks for value in vars(each).values())]
    parts = [
        part for each in owners if isinstance(each, torch.nn.Module) for part in each.modules()
    ]
    with contextlib.ExitStack() as metrics:
        for part in parts:
            if isinstance(part, Metric):
                metrics.enter_context(_unchanged(part))
        yield


@contextlib.contextmanager
def _unchanged(metric: Metric) -> Iterator[None]:
    """The states are put back in place, since those of a MetricCollection are shared."""
    states: dict[str, Any] = metric.metric_state
    saved = {
        k: x.clone() if isinstance(x, torch.Tensor) else copy.copy(x) for k, x in states.items()
    }
    updates = metric.update_count
    yield
    for name, state in states.items():
        if isinstance(state, torch.Tensor):
            with torch.inference_mode():  # in which an evaluation may have made it
                state.copy_(saved[name])
        else:
            state[:] = saved[name]
        setattr(metric, name, state)
    metric._update_count = updates  # noqa: SLF001 - running means divide by it
