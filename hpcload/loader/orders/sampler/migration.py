"""Bring a user's sampler to a loader state of version 1 or 2, which held none of its attributes.

Version 2 has the states of "generators", and lists the "passes" of a sampler with more state than
that. Those are made again. Version 1 has neither.

`UserOrder.restore` calls this for such a state, and calls `first_pass` when the loop next needs an
order.
"""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from numbers import Number
from typing import Any

import xxhash

from hpcload.errors import ArgumentError
from hpcload.generators import Snapshot, global_generators, plain_state, set_plain_state
from hpcload.loader.orders.sampler.value_images import is_random
from hpcload.trees.arrays import bits, is_array

MakePass = Callable[[int], str]  # iterates the sampler for an epoch, and names the order


def _own_generators(sampler: Any, depth: int = 3) -> dict[str, Any]:
    """Return a sampler's generators, by the names that version 2 gave them."""
    found: dict[str, Any] = {}
    if not depth:
        return found
    for name, value in getattr(sampler, "__dict__", {}).items():
        if is_random(value):
            found[name] = value
        elif hasattr(value, "__iter__"):
            found |= {f"{name}.{k}": each for k, each in _own_generators(value, depth - 1).items()}
    return found


def _set(generators: Mapping[str, Any], states: Mapping[str, Any]) -> None:
    for name in states.keys() & generators.keys():
        set_plain_state(generators[name], states[name])


def _values(sampler: Any, depth: int = 3) -> Iterator[Any]:
    if not depth or not hasattr(sampler, "__dict__"):
        return
    yield from (x for name, x in vars(sampler).items() if name not in ("data_source", "dataset"))
    for value in vars(sampler).values():
        if hasattr(value, "__iter__") and not hasattr(value, "__getitem__"):
            yield from _values(value, depth - 1)


def _digest(sampler: Any) -> str:
    """Hash a sampler's attributes as version 2 did."""
    digest = xxhash.xxh3_64()

    def add(value: Any, depth: int) -> None:
        if is_array(value) and value.ndim <= 1 and value.dtype != object:
            digest.update(bits(value).data)
        elif depth and isinstance(value, list | tuple | deque | set | dict):
            items = value.values() if isinstance(value, dict) else value
            if all(isinstance(item, Number) for item in items):
                digest.update(b"%d," % hash(tuple(items)))
            elif all(isinstance(item, str) for item in items):
                digest.update(repr(items).encode())
            else:
                for item in items:
                    add(item, depth - 1)

    for value in sampler, *_values(sampler):
        add(value, 2)
    numbers = [value for value in _values(sampler) if isinstance(value, Number)]
    return digest.hexdigest() + xxhash.xxh3_64_hexdigest(repr(numbers).encode())


@contextlib.contextmanager
def _draws_taken_back(sampler: Any) -> Iterator[dict[str, Any]]:
    generators = global_generators() | _own_generators(sampler)
    before = Snapshot(generators)
    try:
        yield generators
    finally:
        before.restore()


def is_restored(sampler: Any, state: Mapping[str, Any]) -> bool:
    """Tell whether the program has itself put the sampler where the saved passes left it."""
    passes = state.get("passes")
    if not passes or passes["kind"] != "seen" or passes["made"][-1][0] >= state["epoch"]:
        return False
    return bool(_digest(sampler) == passes["left"])


def replay(sampler: Any, state: Mapping[str, Any], make: MakePass) -> None:
    """Make the saved passes again. Raises ArgumentError if they end on another order."""
    passes = state.get("passes")
    if not passes:
        return
    with _draws_taken_back(sampler) as generators:
        left: dict[str, Any] = {}  # a pass lists only what other code had drawn from meanwhile
        for epoch, _, states in passes["made"]:
            _set(generators, left | states)
            name = make(epoch)
            left = {k: plain_state(each) for k, each in generators.items() if k in left | states}
    # One pass was too few to tell a closure from an order that the loop had set.
    if name != passes["made"][-1][1] and passes["kind"] != "unknown":
        raise ArgumentError(
            f"This loader state of version {state['version']} holds none of the sampler's "
            "attributes, and making its earlier passes again gave another order. Before "
            "restoring, give the sampler the values that it had when the state was saved."
        )


def restore_generators(sampler: Any, state: Mapping[str, Any]) -> list[Any]:
    """Set the sampler's own, and return what `first_pass` needs, which JSON can hold."""
    saved = state.get("generators", {"now": {}, "before": []})
    _set(_own_generators(sampler), saved["now"])
    return list(saved["before"])


def first_pass(
    sampler: Any, before: list[Any], epoch: int, expected: str | None, make: MakePass
) -> None:
    """Make the order of the epoch that the state stood in, once the loop has come to it."""
    states = dict(before).get(epoch)
    if states:
        with _draws_taken_back(sampler) as generators:
            _set(generators, states)
            make(epoch)
        return
    # Version 1 lists no passes, but a sampler that counts them gets there too.
    tries = 1 if hasattr(sampler, "set_epoch") else epoch + 1
    for _ in range(tries):
        name = make(epoch)
        if expected in (None, name):
            return
