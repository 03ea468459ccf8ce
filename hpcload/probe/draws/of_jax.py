"""Align the draws of `jax.random`. One key serves all steps, since `jit` would keep the first."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from hpcload.probe.draws.draws import DRAWS, FREE, ORDER
from hpcload.probe.draws.patching import replace

_BY_ELEMENT = ["bernoulli", "beta", "binomial", "bits", "cauchy", "chisquare", "exponential"]
_BY_ELEMENT += ["gamma", "geometric", "gumbel", "laplace", "logistic", "lognormal", "normal"]
_BY_ELEMENT += ["poisson", "rademacher", "randint", "t", "truncated_normal", "uniform"]
_ORDERS = ["choice", "permutation"]
_OTHERS = ["ball", "categorical", "dirichlet", "multivariate_normal", "orthogonal"]


def _note_key(words: Any) -> None:
    DRAWS.note_real(np.asarray(words).tolist())


def _first_row(drawn: Any) -> Any:
    width = DRAWS.width(drawn.shape)
    DRAWS.note(width)
    if drawn.size <= 1:
        return drawn
    return jax.numpy.broadcast_to(drawn.reshape(-1)[:width], drawn.shape)


def _draw(name: str, original: Callable[..., Any], own_key: Any, given: dict[str, Any]) -> Any:
    is_plain = not any(getattr(value, "ndim", 0) for value in given.values())
    is_mask = name == "bernoulli" and not is_plain
    can_align = name in _ORDERS or is_mask or (name in _BY_ELEMENT and is_plain)
    if not (can_align and DRAWS.aligns):
        DRAWS.note(FREE)
        return original(jax.random.fold_in(own_key, DRAWS.control), **given)
    key = jax.random.key(0, impl="threefry2x32")
    if is_mask:
        shape = given.get("shape") or given["p"].shape
        return _first_row(jax.random.uniform(key, shape)) < given["p"]
    drawn = original(key, **given)
    if name not in _ORDERS:
        return _first_row(drawn)
    DRAWS.note(ORDER)
    if DRAWS.mode == "flat" and drawn.ndim:
        return jax.numpy.broadcast_to(drawn[:1], drawn.shape)
    return drawn


def _function(name: str) -> Callable[..., Any]:
    original = getattr(jax.random, name)
    signature = inspect.signature(original)

    @functools.wraps(original)
    def draw(*args: Any, **kwargs: Any) -> Any:
        if not DRAWS.applies:
            return original(*args, **kwargs)
        given = dict(signature.bind(*args, **kwargs).arguments)
        key = given.pop("key")
        jax.debug.callback(_note_key, jax.random.key_data(key))
        with DRAWS.aside():
            return _draw(name, original, key, given)

    return draw


def install() -> None:
    """Call this once."""
    replace(jax.random, {name: _function(name) for name in (*_BY_ELEMENT, *_ORDERS, *_OTHERS)})
