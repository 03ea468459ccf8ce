"""`federated_average`: the weighted mean of the ranks' models, as in FedAvg."""

from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from hpcload.comm.channel import shared_by_all
from hpcload.comm.world import World, channel_of
from hpcload.errors import ArgumentError, ArgumentTypeError, NonFiniteError, amount
from hpcload.probe.plan import FEDERATED
from hpcload.probe.probe import PROBE
from hpcload.trees import walk
from hpcload.trees.arrays import describe, digest, dtype_name, named, numbers, restore

Arrays = TypeVar("Arrays")

_WHAT = "federated_average"
_AT_ONCE = 1 << 21  # elements: small arrays are packed into one allreduce


def federated_average(world: World, arrays: Arrays, *, weight: float = 1.0) -> Arrays:
    """Replace each array by its weighted mean over the ranks, and return `arrays`. Collective.

    `arrays` may be nested, or a PyTorch state dict. JAX's are replaced in their containers, and an
    immutable container is rebuilt. Integer arrays take the maximum, and PRNG keys stay. A rank with
    weight 0 adds nothing and still gets the result.
    """
    with channel_of(world).together(_WHAT) as details:
        weight = amount("weight", weight, zero=True)
        given = named(arrays, writable=True)
        details.update({repr(name): describe(value) for name, value in given.items()})
        given = {name: array for name, array in given.items() if not _is_prng_key(array)}
        values = {name: numbers(value) for name, value in given.items()}
        infinite = {}
        for name, array in values.items():
            _check_averageable(name, array)
            if weight and _has_infinities(name, array):
                infinite[name] = array
    total = world.allreduce(np.array(weight))
    if not total:
        raise shared_by_all(ArgumentError(f"{_WHAT} needs a weight above 0 on some rank."))
    _check_infinities(world, infinite, weight > 0)
    means: dict[Any, NDArray[Any]] = {}
    for group in _groups(values):
        means |= _reduce(world, group, weight / float(total))
    # Written back only now, since tied arrays share their memory.
    restored = {name: restore(given[name], mean) for name, mean in means.items()}
    if PROBE is not None:
        PROBE.exchange(FEDERATED, restored)
    result: Arrays = walk.fill(arrays, restored, walk.update)
    return result


def _is_prng_key(array: Any) -> bool:
    return dtype_name(array).startswith("key<")


def _check_averageable(name: Any, array: NDArray[Any]) -> None:
    if array.dtype.kind not in "biufc":
        raise ArgumentTypeError(f"{name!r} is {array.dtype}, which has no mean.")


def _has_infinities(name: Any, array: NDArray[Any]) -> bool:
    """Tell whether an array holds infinities. Raises `NonFiniteError` if it holds NaN."""
    if np.isfinite(array).all():
        return False
    if np.isnan(array).any():
        raise NonFiniteError(f"{name!r} holds NaN. Pass weight=0 to sit this round out.")
    return True


def _check_infinities(world: World, arrays: dict[Any, NDArray[Any]], has_weight: bool) -> None:
    """Raise unless all ranks with a weight have the same infinities. Collective.

    An attention mask may hold the same ones on every rank. Others mean that a rank has diverged.
    """
    channel = channel_of(world)
    _, on_any_rank = channel.agree(_WHAT, bool(arrays))
    if not on_any_rank:
        return
    mine = {name: digest(np.where(np.isinf(array), array, 0)) for name, array in arrays.items()}
    gathered = channel.gather(_WHAT, mine if has_weight else None)
    counted = [each for each in gathered if each is not None]
    with channel.together(_WHAT):
        for name in mine:
            if any(each.get(name) != mine[name] for each in counted):
                raise NonFiniteError(f"{name!r} holds infinities that other ranks' does not.")


def _groups(values: dict[Any, NDArray[Any]]) -> list[dict[Any, NDArray[Any]]]:
    """Group the arrays by dtype, and start a new group once one exceeds `_AT_ONCE` elements."""
    groups: list[dict[Any, NDArray[Any]]] = []
    last = None
    size = 0
    for name in sorted(values, key=lambda name: values[name].dtype.name):
        array = values[name]
        if array.dtype.name != last or size > _AT_ONCE:
            groups.append({})
            last = array.dtype.name
            size = 0
        groups[-1][name] = array
        size += array.size
    return groups


def _reduce(world: World, group: dict[Any, NDArray[Any]], share: float) -> dict[Any, NDArray[Any]]:
    """Allreduce arrays of one dtype. `share` is this rank's fraction of the total weight."""
    flat = np.concatenate([array.reshape(-1) for array in group.values()])
    dtype = flat.dtype
    if dtype.kind in "fc":
        # In float64, so that arrays which are equal on all ranks, such as frozen ones, stay so.
        flat = flat.astype(np.result_type(dtype, np.float64), copy=False)
        # Without a weight this rank's values may be NaN, which a product with 0 would keep.
        terms = flat * share if share else np.zeros_like(flat)
        flat = world.allreduce(terms).astype(dtype)
    else:
        if not share:
            flat[:] = 0 if dtype.kind == "b" else np.iinfo(dtype).min
        world.allreduce(flat, "max")
    parts = np.split(flat, np.cumsum([array.size for array in group.values()])[:-1])
    return {k: part.reshape(group[k].shape) for k, part in zip(group, parts, strict=True)}
