"""Refuse a loader in other projects' own trainers, which would take it and weigh nothing."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from hpcload.errors import ArgumentError

_MARK = "refuses_hpcload_loaders"


def guard_prepare(loader_type: type) -> None:
    """Call this as a loader of several ranks is made. accelerate has no hook for foreign types."""
    accelerator = getattr(sys.modules.get("accelerate"), "Accelerator", None)
    if accelerator is None or hasattr(accelerator.prepare, _MARK):
        return
    prepare = accelerator.prepare

    @functools.wraps(prepare)
    def guarded(self: Any, *args: Any, **options: Any) -> Any:
        if any(isinstance(each, loader_type) for each in args):
            raise ArgumentError(
                "accelerate's own Accelerator would average this Loader's uneven shares as if "
                "they were even. Use hpcload.accelerate.Accelerator(world, ...) in its place."
            )
        return prepare(self, *args, **options)

    setattr(guarded, _MARK, True)
    accelerator.prepare = guarded


def guard_strategies(is_shared: Callable[[object], bool]) -> None:
    """Have Lightning's own strategies refuse a loader that `is_shared`. Ours overrides this."""
    for package in "lightning.pytorch", "pytorch_lightning":
        strategy = getattr(sys.modules.get(f"{package}.strategies"), "Strategy", None)
        if strategy is not None and not hasattr(strategy.process_dataloader, _MARK):
            strategy.process_dataloader = _refusing(strategy.process_dataloader, is_shared)


def _refusing(process: Callable[..., Any], is_shared: Callable[[object], bool]) -> Any:
    @functools.wraps(process)
    def guarded(self: Any, dataloader: object) -> Any:
        if is_shared(dataloader):
            raise ArgumentError(
                f"Lightning's {type(self).__name__} would not weigh the ranks' shares of this "
                "Loader's batches. Give the Trainer strategy=hpcload.lightning.Strategy(world)."
            )
        return process(self, dataloader)

    setattr(guarded, _MARK, True)
    return guarded
