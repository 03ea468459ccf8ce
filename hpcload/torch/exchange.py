"""Collect a model's gradients into the sums, and hand their mean back."""

import functools
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from numpy.typing import NDArray

from hpcload.comm.world import World, channel_of
from hpcload.gradients.reducers.reducer import Reducer
from hpcload.gradients.window import Window
from hpcload.torch.staging import Staging, WideSum

Forms = dict[str, tuple[int, Any]]


class Exchange:
    """The gradients of a fixed set of parameters, in the order that backward reaches them.

    `make` gives the reducer for their lengths and dtypes. Collective to make.
    """

    def __init__(
        self, world: World, window: Window, stages: list[Staging], make: Callable[[Forms], Reducer]
    ) -> None:
        self.window = window
        self.stages = stages
        with channel_of(world).together("DistributedOptimizer") as details:
            details.update({f"the memory order of {s.name}": s.order for s in stages})
            details["trainable parameters"] = [stage.name for stage in reversed(stages)]
        self.sums = window.take(lambda: make({s.name: (s.length, s.dtype) for s in stages}))
        self._hooks: list[Any] = []
        self._listening = False
        self.carried: tuple[float, float] | None = None  # see `_carry_over`
        # The model must not keep a dropped optimizer's buffers alive through its hooks.
        self._unhook = weakref.finalize(window, _remove, self._hooks)
        for k, (stage, flat) in enumerate(zip(self.stages, self.sums.results, strict=True)):
            stage.attach(flat)
            param, trainable = stage.param, stage.param.requires_grad
            param.requires_grad_(True)  # hooks need it, and it may be frozen just for now
            if param.itemsize < 4:
                self._hooks += WideSum(param).hooks
            if self.sums.takes_at_once(True):
                hook = functools.partial(self._on_gradient, k)
                self._hooks.append(param.register_post_accumulate_grad_hook(hook))  # type: ignore[no-untyped-call]
            param.requires_grad_(trainable)

    def _on_gradient(self, k: int, _: torch.Tensor) -> None:
        if self._listening and (values := self.stages[k].take()) is not None:
            self.sums.put(k, values)

    def _collect(self, put: Callable[[int, NDArray[Any]], None]) -> None:
        for k, stage in enumerate(self.stages):
            if (values := stage.take()) is not None:
                put(k, values)

    def backward(self, loss: torch.Tensor, weight: float, last: bool, **kwargs: Any) -> None:
        """Add the gradient of `loss`, and start the exchange if it is the `last`."""
        self._carry_over()
        for stage in self.stages:
            stage.drop_old()
        if self.sums.takes_at_once(last):
            self.sums.begin(weight)
            if last:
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
        self._carry_over()
        left = [stage for stage in self.stages if stage.param.grad is not None]
        for stage in left:
            stage.drop_old()
        if weight is not None or (left and any(stage.param.grad is not None for stage in left)):
            self.sums.begin(1.0 if weight is None else weight)
            self._collect(lambda k, values: self.sums.put(k, values, scale))

    def _carry_over(self) -> None:
        """Count the last mean again, with the weight and scale `carried`, unless it was cleared."""
        (weight, scale), self.carried = self.carried or (0, 1), None
        if weight and (standing := [stage for stage in self.stages if stage.is_untouched()]):
            added_to = any(stage.is_new() for stage in self.stages)
            for stage in standing:
                stage.forget()
            if not added_to:
                self.add_left(weight, scale)

    def pending(self) -> bool:
        """Tell whether there are gradients that have not been reduced."""
        return self.sums.adds > 0 or any(stage.is_new() for stage in self.stages)

    def reduce(self, skip: bool, mark: bool) -> bool:
        """Give the parameters the mean, if there is one. Collective."""
        if reduced := self.sums.reduce(skip=skip, mark=mark):
            for stage in self.used():
                stage.give()
        return reduced

    def used(self) -> Iterator[Staging]:
        """Yield those of which some rank had a gradient in the last step."""
        return itertools.compress(self.stages, self.sums.used)

    def remember(self) -> None:
        """Note the gradients that a step has used, so that no later add counts them."""
        for stage in self.stages:
            stage.remember()

    def close(self) -> None:
        """Let go of the parameters. Collective."""
        self._unhook()
        self.sums.close()


def _remove(hooks: list[Any]) -> None:
    for hook in hooks:
        hook.remove()
