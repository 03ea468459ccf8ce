"""The accumulation window: what has been added since the last update."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from hpcload.comm.world import World, context_of
from hpcload.gate import Gate, Participant
from hpcload.gradients.reducers.choice import make_reducer
from hpcload.gradients.reducers.reducer import Options, Reducer


class Window(Participant):
    """No checkpoint holds gradients, so saves wait for it, be it in a Run's state or not.

    Only its owner refers to it, so that dropping the owner drops the window.
    """

    reducer: Reducer

    def __init__(self, world: World, check: Callable[[], None] = lambda: None) -> None:
        self._world, self._check, self.steps = world, check, 0

    def make_reducer(
        self,
        what: str,
        forms: Mapping[Any, tuple[int, np.dtype[Any]]],
        options: Options,
        overlap: bool = False,
    ) -> Reducer:
        """Take a new reducer, in the memory of those that have been dropped. Collective."""
        (context := context_of(self._world)).close_dropped()
        self.reducer = make_reducer(self._world, what, forms, options, overlap=overlap)
        if self.reducer.has_threads:
            context.on_close(self.reducer.close, self)
        context.attribute(Gate).watch(self)
        return self.reducer

    def before_save(self) -> None:
        self._check()

    def before_run(self) -> None:
        self.reducer.old_adds = self.reducer.adds

    def at_boundary(self) -> bool:
        return not self.steps and self.reducer.adds <= self.reducer.old_adds
