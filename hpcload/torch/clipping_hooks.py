"""Notice a program's own backward hooks that clip a parameter's gradient by value."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from hpcload.torch import compat

_CLIPS = frozenset(["clamp", "clamp_min", "clamp_max", "clip"])


class _Clips(TorchFunctionMode):
    """Collects the results of clipping one gradient."""

    def __init__(self, grad: torch.Tensor) -> None:
        super().__init__()
        self._grad = grad
        self.results: list[torch.Tensor] = []

    def __torch_function__(
        self, func: Any, _: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "").removesuffix("_")
        if name in _CLIPS and args and _share_memory(args[0], self._grad):
            self.results.append(result)
        return result


def _share_memory(one: torch.Tensor, other: torch.Tensor) -> bool:
    return compat.is_plain(one) and compat.is_plain(other) and one.data_ptr() == other.data_ptr()


class _Watched:
    def __init__(self, hook: Callable[[Any], Any], on_clipping: Callable[[], None]) -> None:
        self.hook = hook
        self._on_clipping = on_clipping

    def __call__(self, grad: torch.Tensor | None) -> Any:
        if grad is None:
            return self.hook(grad)
        with _Clips(grad) as clips:
            result = self.hook(grad)
        passed_on = result
        if result is None:
            passed_on = grad
        if any(_share_memory(each, passed_on) for each in clips.results):
            self._on_clipping()
        return result


class ClippingHooks:
    """Calls `on_clipping` whenever a hook that it watches passes on a clipped gradient."""

    def __init__(self, param: torch.Tensor, on_clipping: Callable[[], None]) -> None:
        self._param = param
        self._on_clipping = on_clipping

    def watch(self) -> None:
        """Wrap the hooks that are new. Called within a backward pass, it acts from the next one."""
        hooks = compat.gradient_hooks(self._param)
        for key, hook in hooks.items():
            if not (compat.is_unsaved(hook) or isinstance(hook, _Watched)):
                hooks[key] = _Watched(hook, self._on_clipping)

    def close(self) -> None:
        """Leave the hooks as they were."""
        hooks = compat.gradient_hooks(self._param)
        for key, hook in hooks.items():
            if isinstance(hook, _Watched):
                hooks[key] = hook.hook
