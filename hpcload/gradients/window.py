"""The accumulation window: what has been added since the last update."""

from collections.abc import Callable
from typing import Any

from hpcload.comm.world import World, context_of
from hpcload.gate import Gate, Participant
from hpcload.gradients.reducers.reducer import Reducer
from hpcload.steps import Updates


class Window(Participant):
    """No checkpoint holds gradients, so saves wait for it, be it in a Run's state or not.

    Only its owner refers to it, so that dropping the owner drops the window.
    """

    reducer: Reducer

    def __init__(self, world: World, check: Callable[[], None] = lambda: None) -> None:
        self._world, self._check, self.steps = world, check, 0
        self.updates = context_of(world).attribute(Updates)

    def take(self, make: Callable[[], Reducer]) -> Reducer:
        """Make a new reducer, in the memory of those that have been dropped. Collective."""
        (context := context_of(self._world)).close_dropped()
        self.reducer = make()
        if self.reducer.has_threads:
            context.on_close(self.reducer.close, self)
        context.attribute(Gate).watch(self)
        return self.reducer

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("reducer"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("weightless", "closed", "stamp"):
            setattr(self.reducer, name, value)
        else:
            super().__setattr__(name, value)

    def before_save(self) -> None:
        self._check()

    def before_run(self) -> None:
        self.reducer.old_adds = self.reducer.adds

    def discard(self) -> None:
        if not self.at_boundary():
            self.steps = 0
            self.reducer.clear()

    def at_boundary(self) -> bool:
        return not self.steps and self.reducer.adds <= self.reducer.old_adds
