"""The order that a user's sampler gives, and what makes it give the same again after a resume.

A sampler that changes nothing but generators gets their states back. One with more state, such as
a count of its passes or a list that it shuffles in place, makes its earlier passes again.
"""

import copy
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import xxhash

from hpcload.comm.channel import Channel
from hpcload.errors import ArgumentError, ArgumentTypeError
from hpcload.generators import Snapshot, global_generators, plain_state, set_plain_state
from hpcload.kernels.permutation import as_indices
from hpcload.loader.order import sampler_state
from hpcload.loader.order.epoch import as_draws
from hpcload.loader.order.sampler_state import contents, counters, holds_iterator, own_generators
from hpcload.store.schema import Indices


def _draws(order: Indices, n: int) -> Indices:
    """Add `n` to a sample for each time that it has come before."""
    by_sample, places = order.argsort(kind="stable"), np.arange(len(order))
    firsts = np.where(np.diff(order[by_sample], prepend=-1), places, 0)
    order[by_sample] = as_draws(order[by_sample], places - np.maximum.accumulate(firsts), n)
    return order


def _set(generators: Mapping[str, Any], states: Mapping[str, Any]) -> None:
    for name in states.keys() & generators.keys():
        set_plain_state(generators[name], states[name])


class _Made(NamedTuple):
    """One pass of the sampler."""

    epoch: int
    name: str
    states: dict[str, Any]  # of the generators that it drew from, unless the last pass left them so


class UserOrder:
    """Iterates `sampler` once an epoch. Its orders are of draws, as `Epoch` takes them."""

    def __init__(self, channel: Channel, sampler: Any, n: int) -> None:
        if not (hasattr(sampler, "__iter__") and hasattr(sampler, "__len__")):
            raise ArgumentTypeError("sampler needs __len__ and __iter__, which yields indices.")
        self._channel, self._sampler, self._n = channel, sampler, n
        # A peek works on a shallow copy, so a pass replaces these and changes none in place.
        self._orders: dict[int, tuple[Indices, str]] = {}
        self._before: dict[int, dict[str, Any]] = {}  # by epoch, the generators that it drew from
        self._after: dict[str, Any] = {}  # the generators, as passes have left them
        self._made: tuple[_Made, ...] = ()
        self._first: sampler_state.Attributes = []  # before any pass, if that changed them
        self._left = self._held()  # after the last pass
        self._common_left = ""  # rank 0's, since a state is the same on all ranks
        self._kind: str | None = None  # of state beside generators: "seen", "hidden" or "unknown"

    def __len__(self) -> int:
        return len(self._sampler)

    def order(self, epoch: int, expected: str | None) -> tuple[Indices, str]:
        """Return an epoch's order and its name, which a resume has `expected`. Collective."""
        if epoch not in self._orders:
            self._sample(epoch)
            # A state of version 1 lists no passes, but a sampler that counts them gets there too.
            for _ in range(0 if hasattr(self._sampler, "set_epoch") else epoch):
                if expected not in (None, self._orders[epoch][1]):
                    self._sample(epoch)
        return self._orders[epoch]

    def peek(self, epoch: int, expected: str | None) -> tuple[Indices, str]:
        """Return the order that an epoch would have if it began now, moving nothing. Collective."""
        # One that has begun is settled. An iterator cannot be put back, so its order must be kept.
        if epoch in self._orders or expected or holds_iterator(self._sampler):
            return self.order(epoch, expected)
        with sampler_state.undone(self._sampler):
            return copy.copy(self).order(epoch, None)

    def _generators(self) -> dict[str, Any]:
        return global_generators() | own_generators(self._sampler)

    def _sample(self, epoch: int) -> None:
        with self._channel.together("iter(loader)") as details:
            now, again = Snapshot(self._generators()), self._before.get(epoch, {})
            drawn = self._pass(epoch, again)
            if again:
                now.restore()
            else:
                self._before = {k: each for k, each in self._before.items() if k >= epoch - 1}
                self._before[epoch] = drawn
            details["one order for the whole job, here"] = self._orders[epoch][1]
        self._common_left = self._channel.share("iter(loader)", lambda: self._left)

    def _pass(self, epoch: int, states: Mapping[str, Any]) -> dict[str, Any]:
        """Make an epoch's order from `states`, and return those that it did draw from."""
        sampler, generators = self._sampler, self._generators()
        self._orders = {k: each for k, each in self._orders.items() if k == epoch - 1}
        _set(generators, states)
        first = [] if self._made else sampler_state.copies(sampler)
        start, held = Snapshot(generators), contents(sampler)
        if told := hasattr(sampler, "set_epoch"):
            sampler.set_epoch(epoch)
        found = held + counters(sampler)  # noting the epoch's number is no change
        given = list(sampler)
        if given and np.ndim(given[0]):
            raise ArgumentError(
                "sampler must yield single indices, not batches of them. For batches of even "
                "cost or of like lengths, give the loader cost= and micro_batch_cost=."
            )
        order = as_indices(given, self._n)
        name = f"the sampler's order {xxhash.xxh3_64_hexdigest(order.data)}"
        drawn, left = {k: start.states[k] for k in start.drawn()}, self._held()
        if holds_iterator(sampler) or self._kind == "hidden":
            self._kind = "hidden"
        elif left != found or self._kind == "seen":
            self._kind, self._first = "seen", self._first or first
        elif told or drawn or found != self._left:  # any of them may explain a new order
            self._kind = None
        elif not self._made:
            self._kind = "unknown"  # it takes two passes to tell a closure from a fixed order
        else:
            self._kind = "hidden" if name != self._made[-1].name else None
        moved = {k: state for k, state in drawn.items() if state != self._after.get(k)}
        self._after = self._after | {k: plain_state(generators[k]) for k in drawn}
        self._made, self._left = (*self._made, _Made(epoch, name, moved)), left
        self._orders[epoch] = _draws(order, self._n), name
        return drawn

    def _held(self) -> str:
        """Hash the sampler's attributes."""
        return contents(self._sampler) + counters(self._sampler)

    def state(self, epoch: int, position: int) -> dict[str, Any]:
        """Return what a loader's state keeps of the generators from `epoch` on, and of passes."""
        before = [[k, each] for k, each in self._before.items() if k >= epoch and each]
        now = Snapshot(own_generators(self._sampler)).states
        state: dict[str, Any] = (
            {"generators": {"before": before, "now": now}} if before or now else {}
        )
        made = [list(each) for each in self._made if each.epoch < epoch + bool(position)]
        if made and self._kind:
            state["passes"] = {"made": made, "kind": self._kind, "left": self._common_left}
        return state

    def restore(self, state: Mapping[str, Any]) -> None:
        """Undo `state`."""
        if passes := state.get("passes"):
            self._replay(passes, int(state["epoch"]))
        elif self._first or state.get("generators"):
            self._rewind()
        if saved := state.get("generators"):
            self._before = dict(saved["before"])
            _set(own_generators(self._sampler), saved["now"])

    def _rewind(self) -> None:
        sampler_state.put_back(self._first)
        self._orders, self._before, self._after, self._first = {}, {}, {}, []
        self._made, self._kind, self._left = (), None, self._held()

    def _replay(self, passes: Mapping[str, Any], epoch: int) -> None:
        """Bring the sampler to where the saved passes left it."""
        made, kind = tuple(_Made(*each) for each in passes["made"]), passes["kind"]
        self._common_left = passes["left"]
        if made[: len(self._made)] != self._made:
            self._rewind()
        if kind == "seen" and made[-1].epoch < epoch and self._held() == passes["left"]:
            self._made, self._kind, self._left = made, kind, passes["left"]
            return  # the user has restored it
        now = Snapshot(self._generators())
        for each in made[len(self._made) :]:
            self._pass(each.epoch, self._after | each.states)
        now.restore()
        if self._made[-1].name != made[-1].name:
            self._orders = {}
            if kind != "unknown" and self._channel.rank == 0:
                warnings.warn(
                    "The sampler has state of its own, and making its earlier passes again gave "
                    "another order, so this run departs from an unbroken one. Give it a "
                    "set_epoch(epoch), and let its order depend on that number alone.",
                    RuntimeWarning,
                    stacklevel=5,
                )
