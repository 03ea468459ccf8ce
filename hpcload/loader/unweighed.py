"""Refuse a loader in accelerate's own `prepare`, which would hand it back and weigh nothing."""

import functools
import sys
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
