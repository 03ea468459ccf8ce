"""The order that a user's sampler gives, and what makes it give the same again after a resume."""

import contextlib
import copy
import random
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import xxhash

from hpcload.comm.channel import Channel
from hpcload.errors import ArgumentError, ArgumentTypeError
from hpcload.generators import Snapshot, global_generators, is_generator, set_plain_state
from hpcload.kernels.permutation import as_indices
from hpcload.loader.order.epoch import as_draws
from hpcload.store.schema import Indices


def _own_generators(sampler: Any, depth: int = 3) -> dict[str, Any]:
    """Return the generators among the attributes of a sampler, and of those that it wraps."""
    found = {}
    for name, value in getattr(sampler, "__dict__", {}).items() if depth else ():
        if is_generator(value) or type(value) in (random.Random, np.random.RandomState):
            found[name] = value
        elif hasattr(value, "__iter__"):
            found |= {f"{name}.{k}": each for k, each in _own_generators(value, depth - 1).items()}
    return found


def _attributes(sampler: Any, depth: int = 3) -> Iterator[dict[str, Any]]:
    """Yield the `__dict__` of a sampler and of those that it wraps, but of no data set."""
    if depth and hasattr(sampler, "__dict__"):
        yield vars(sampler)
        for value in vars(sampler).values():
            if hasattr(value, "__iter__") and not hasattr(value, "__getitem__"):
                yield from _attributes(value, depth - 1)


def _holds_iterator(sampler: Any) -> bool:
    return any(isinstance(x, Iterator) for each in _attributes(sampler) for x in each.values())


@contextlib.contextmanager
def _undone(sampler: Any) -> Iterator[None]:
    """Take back what a pass draws, counts, or shuffles in place."""
    generators = Snapshot(global_generators() | _own_generators(sampler))
    saved = [(attributes, dict(attributes)) for attributes in _attributes(sampler)]
    for attributes, before in saved:
        for name, value in before.items():
            if isinstance(value, list) or (isinstance(value, np.ndarray) and value.ndim == 1):
                attributes[name] = copy.copy(value)
    try:
        yield
    finally:
        generators.restore()
        for attributes, before in saved:
            attributes.clear()
            attributes.update(before)


def _draws(order: Indices, n: int) -> Indices:
    """Add `n` to a sample for each time that it has come before."""
    by_sample, places = order.argsort(kind="stable"), np.arange(len(order))
    firsts = np.where(np.diff(order[by_sample], prepend=-1), places, 0)
    order[by_sample] = as_draws(order[by_sample], places - np.maximum.accumulate(firsts), n)
    return order


class UserOrder:
    """Iterates `sampler` once an epoch. Its orders are of draws, as `Epoch` takes them."""

    def __init__(self, channel: Channel, sampler: Any, n: int) -> None:
        if not (hasattr(sampler, "__iter__") and hasattr(sampler, "__len__")):
            raise ArgumentTypeError("sampler needs __len__ and __iter__, which yields indices.")
        self._channel, self._sampler, self._n = channel, sampler, n
        self._orders: dict[int, tuple[Indices, str]] = {}
        self._before: dict[int, dict[str, Any]] = {}  # by epoch, the generators that it drew from

    def __len__(self) -> int:
        return len(self._sampler)

    def order(self, epoch: int, expected: str | None) -> tuple[Indices, str]:
        """Return an epoch's order and its name, which a resume has `expected`. Collective."""
        if epoch not in self._orders:
            self._orders = {k: each for k, each in self._orders.items() if k == epoch - 1}
            self._orders[epoch] = self._sample(epoch)
            # A sampler that counts its passes by itself gets there by making them again.
            for _ in range(0 if hasattr(self._sampler, "set_epoch") else epoch):
                if expected not in (None, self._orders[epoch][1]):
                    self._orders[epoch] = self._sample(epoch)
        return self._orders[epoch]

    def peek(self, epoch: int, expected: str | None) -> tuple[Indices, str]:
        """Return the order that an epoch would have if it began now, moving nothing. Collective."""
        # One that has begun is settled. An iterator cannot be put back, so its order must be kept.
        if epoch in self._orders or expected or _holds_iterator(self._sampler):
            return self.order(epoch, expected)
        with _undone(self._sampler):
            return copy.copy(self).order(epoch, None)

    def _sample(self, epoch: int) -> tuple[Indices, str]:
        with self._channel.together("iter(loader)") as details:
            if hasattr(self._sampler, "set_epoch"):
                self._sampler.set_epoch(epoch)
            generators = global_generators() | _own_generators(self._sampler)
            now, again = Snapshot(generators), self._before.get(epoch, {})
            for name in again.keys() & generators.keys():
                set_plain_state(generators[name], again[name])
            given = list(self._sampler)
            if again:
                now.restore()
            else:
                self._before = {k: each for k, each in self._before.items() if k >= epoch - 1}
                self._before[epoch] = {name: now.states[name] for name in now.drawn()}
            if given and np.ndim(given[0]):
                raise ArgumentError(
                    "sampler must yield single indices, not batches of them. For batches of even "
                    "cost or of like lengths, give the loader cost= and micro_batch_cost=."
                )
            order = as_indices(given, self._n)
            name = f"the sampler's order {xxhash.xxh3_64_hexdigest(order.data)}"
            details["one order for the whole job, here"] = name
        return _draws(order, self._n), name

    def state(self, epoch: int) -> dict[str, Any]:
        """Return what a loader's state keeps of the generators, from `epoch` on."""
        before = [[k, each] for k, each in self._before.items() if k >= epoch and each]
        now = Snapshot(_own_generators(self._sampler)).states
        return {"generators": {"before": before, "now": now}} if before or now else {}

    def restore(self, state: Mapping[str, Any]) -> None:
        """Undo `state`."""
        if saved := state.get("generators"):
            self._orders, self._before = {}, dict(saved["before"])
            for name, generator in _own_generators(self._sampler).items():
                if name in saved["now"]:
                    set_plain_state(generator, saved["now"][name])
