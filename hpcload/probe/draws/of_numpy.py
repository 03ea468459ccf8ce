"""Align the draws of NumPy's global generator and of the program's own, and seed the latter."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.random import Generator as OriginalGenerator
from numpy.random import RandomState as OriginalState
from numpy.random import default_rng as original_default_rng

from hpcload.probe.draws.draws import DRAWS, ORDER
from hpcload.probe.draws.patching import StandIn, disguise, replace

_NOT_DRAWS = "bit_generator", "bytes", "get_state", "seed", "set_state", "spawn"
_ORDERS = "permutation", "permuted", "shuffle"
_VECTORS = "dirichlet", "multinomial", "multivariate_normal"  # whose last axis is one draw


def _names(kind: type) -> list[str]:
    return [name for name in vars(kind) if name[0] != "_" and name not in _NOT_DRAWS]


def _is_order(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if name != "choice":
        return name in _ORDERS
    given = dict(zip(("a", "size", "replace"), args, strict=False)) | kwargs
    return not given.get("replace", True) or np.ndim(given["a"]) > 1


def _has_array_parameters(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Tell whether elements have distributions of their own, so that none can stand for another."""
    given = [*args, *(value for key, value in kwargs.items() if key != "out")]
    most_axes = int(name == "choice" or name in _VECTORS)
    return any(isinstance(each, np.ndarray) and each.ndim > most_axes for each in given)


def _draw(kind: type, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    is_order = _is_order(name, args, kwargs)
    aligns = DRAWS.aligns and (is_order or not _has_array_parameters(name, args, kwargs))
    twin = kind(np.random.PCG64(DRAWS.seed(aligns)))
    result = getattr(twin, name)(*args, **kwargs)
    drawn = result
    if name == "shuffle":  # it works in place
        drawn = args[0]
    if not aligns:
        return result
    if is_order:
        DRAWS.note(ORDER)
        if DRAWS.mode == "flat" and np.ndim(drawn):
            drawn[:] = [drawn[0] for _ in drawn]
        return result
    shape = np.shape(result)
    width = DRAWS.width(shape)
    if name in _VECTORS:
        width = shape[-1]
    DRAWS.note(width)
    if np.size(result) > 1:  # the numbers come in turn, so the first row is alike for any shape
        result[...] = result.flat[:width]
    return result


def _function(name: str) -> Callable[..., Any]:
    original = getattr(np.random, name)
    real = original.__self__.random_sample

    def draw(*args: Any, **kwargs: Any) -> Any:
        if not DRAWS.applies:
            return original(*args, **kwargs)
        DRAWS.note_real(real())
        return _draw(OriginalState, name, args, kwargs)

    disguise(draw, np.random, name)
    return draw


def _method(kind: Any, name: str) -> Callable[..., Any]:
    def draw(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not DRAWS.applies:
            return getattr(kind, name)(self, *args, **kwargs)
        with DRAWS.aside():
            DRAWS.note_real(kind.random(self))
        return _draw(kind, name, args, kwargs)

    return draw


class Generator(OriginalGenerator, metaclass=StandIn):
    """Stands in for `numpy.random.Generator`, whose own methods cannot be replaced."""


class RandomState(OriginalState, metaclass=StandIn):
    """Stands in for `numpy.random.RandomState`."""

    def __init__(self, seed: Any = None) -> None:
        if seed is None:
            seed = DRAWS.entropy()
        super().__init__(seed)


def default_rng(seed: Any = None) -> OriginalGenerator:
    """Stand in for `numpy.random.default_rng`."""
    if isinstance(seed, Generator):
        return seed
    if seed is None:
        seed = DRAWS.entropy()
    return Generator(original_default_rng(seed).bit_generator)


def install() -> None:
    """Call this once."""
    for ours, theirs in (Generator, OriginalGenerator), (RandomState, OriginalState):
        for name in _names(theirs):
            setattr(ours, name, _method(theirs, name))
    new: dict[str, Any] = {k: _function(k) for k in _names(OriginalState) if hasattr(np.random, k)}
    new.update(Generator=Generator, RandomState=RandomState, default_rng=default_rng)
    replace(np.random, new)
