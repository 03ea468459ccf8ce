"""Align the draws of Python's `random`, and seed the program's own generators."""

import random
from collections.abc import Callable
from random import Random as Original
from typing import Any

from hpcload.probe.draws.draws import DRAWS, ORDER
from hpcload.probe.draws.patching import StandIn, disguise, replace

_NOT_DRAWS = "Random", "SystemRandom", "seed", "getstate", "setstate", "getrandbits", "randbytes"
_NAMES = [name for name in random.__all__ if name not in _NOT_DRAWS]


def _draw(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    aligns = DRAWS.aligns
    result = getattr(Original(DRAWS.seed()), name)(*args, **kwargs)
    is_order = name in ("shuffle", "sample")
    DRAWS.note(ORDER if is_order else 1)
    if aligns and (name == "choices" or (is_order and DRAWS.mode == "flat")):
        drawn = args[0] if name == "shuffle" else result
        drawn[:] = [drawn[0] for _ in drawn]
    return result


def _function(name: str) -> Callable[..., Any]:
    original = getattr(random, name)
    real = original.__self__.random

    def draw(*args: Any, **kwargs: Any) -> Any:
        if not DRAWS.applies:
            return original(*args, **kwargs)
        DRAWS.note_real(real())
        return _draw(name, args, kwargs)

    disguise(draw, random, name)
    return draw


def _method(name: str) -> Callable[..., Any]:
    def draw(self: Original, /, *args: Any, **kwargs: Any) -> Any:
        if not DRAWS.applies:
            return getattr(Original, name)(self, *args, **kwargs)
        DRAWS.note_real(Original.random(self))
        return _draw(name, args, kwargs)

    return draw


class Random(Original, metaclass=StandIn):
    """Stands in for `random.Random`."""

    def __init__(self, x: Any = None) -> None:
        if x is None:
            x = DRAWS.entropy()
        super().__init__(x)


def install() -> None:
    """Call this once."""
    for name in _NAMES:
        setattr(Random, name, _method(name))
    replace(random, {"Random": Random} | {name: _function(name) for name in _NAMES})
