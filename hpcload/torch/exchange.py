"""Collect a model's gradients into the sums, and hand their mean back."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from numpy.typing import NDArray

from hpcload.comm.world import World, channel_of
from hpcload.gradients.reducers.overlap import OverlappedReducer
from hpcload.gradients.reducers.reducer import Options
from hpcload.gradients.window import Window
from hpcload.torch.staging import Staging, WideSum


class Exchange:
    """The gradients of a fixed set of parameters. Collective to make."""

    def __init__(
        self,
        world: World,
        window: Window,
        params: dict[str, torch.Tensor],
        options: Options,
        overlap: bool,
    ) -> None:
        with channel_of(world).together("DistributedOptimizer") as details:
            # Backward reaches the last layers first.
            self._stages = [Staging(name, params[name]) for name in reversed(params)]
            details.update({f"the memory order of {s.name}": s.order for s in self._stages})
            details["trainable parameters"] = list(params)
        forms = {stage.name: (stage.length, stage.dtype) for stage in self._stages}
        self.sums = window.make_reducer("opt.step", forms, options, overlap)
        self._hooks: list[Any] = []
        self._listening = False
        # The model must not keep a dropped optimizer's buffers alive through its hooks.
        self._unhook = weakref.finalize(window, _remove, self._hooks)
        for k, (stage, flat) in enumerate(zip(self._stages, self.sums.results, strict=True)):
            stage.attach(flat)
            param, trainable = stage.param, stage.param.requires_grad
            param.requires_grad_(True)  # hooks need it, and it may be frozen just for now
            if param.itemsize < 4:
                self._hooks += WideSum(param).hooks
            if isinstance(self.sums, OverlappedReducer):
                hook = functools.partial(self._on_gradient, k)
                self._hooks.append(param.register_post_accumulate_grad_hook(hook))  # type: ignore[no-untyped-call]
            param.requires_grad_(trainable)

    def _on_gradient(self, k: int, _: torch.Tensor) -> None:
        if self._listening and (values := self._stages[k].take()) is not None:
            self.sums.put(k, values)

    def _collect(self, put: Callable[[int, NDArray[Any]], None]) -> None:
        for k, stage in enumerate(self._stages):
            if (values := stage.take()) is not None:
                put(k, values)

    def backward(self, loss: torch.Tensor, weight: float, last: bool, **kwargs: Any) -> None:
        """Add the gradient of `loss`, and start the exchange if it is the `last`."""
        for stage in self._stages:
            stage.drop_old()
        if last and type(self.sums) is OverlappedReducer:
            self.sums.begin(weight)
            self.sums.start()
            self._listening = True
            try:
                loss.backward(**kwargs)  # type: ignore[no-untyped-call]
            finally:
                self._listening = False
        else:
            loss.backward(**kwargs)  # type: ignore[no-untyped-call]
            self.sums.begin(weight)
        self._collect(self.sums.lend if last else self.sums.put)

    def add_left(self, weight: float | None, scale: float = 1.0) -> None:
        """Add what other backward passes have left. With no `weight` it counts 1, if any is."""
        left = [stage for stage in self._stages if stage.param.grad is not None]
        for stage in left:
            stage.drop_old()
        if weight or (left and any(stage.param.grad is not None for stage in left)):
            self.sums.begin(weight or 1.0)
            self._collect(lambda k, values: self.sums.put(k, values, scale))

    def pending(self) -> bool:
        """Tell whether there are gradients that have not been reduced."""
        return self.sums.adds > 0 or any(stage.is_new() for stage in self._stages)

    def reduce(self, skip: bool, mark: bool) -> bool:
        """Give the parameters the mean, if there is one. Collective."""
        if reduced := self.sums.reduce(skip=skip, mark=mark):
            for stage, used in zip(self._stages, self.sums.used, strict=True):
                if used:
                    stage.give()
        return reduced

    def remember(self) -> None:
        """Note the gradients that a step has used, so that no later add counts them."""
        for stage in self._stages:
            stage.remember()

    def close(self) -> None:
        """Let go of the parameters. Collective."""
        self._unhook()
        self.sums.close()


def _remove(hooks: list[Any]) -> None:
    for hook in hooks:
        hook.remove()
