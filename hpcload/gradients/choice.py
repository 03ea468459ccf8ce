"""Which way of summing gradients fits a job."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from hpcload.comm.world import World
from hpcload.gradients.options import Options
from hpcload.gradients.reducers.choice import make_reducer
from hpcload.gradients.window import Window


def host_window(
    world: World, what: str, forms: Mapping[Any, tuple[int, np.dtype[Any]]], options: Options
) -> Window:
    """Return a window for arrays given as name -> (length, dtype). Collective."""
    window = Window(world)
    window.take(lambda: make_reducer(world, what, forms, options))
    return window
