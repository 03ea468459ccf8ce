"""The order that a user's sampler gives, and what makes it give the same again after a resume.

A state holds how the sampler has changed since the loader was made, both now and before the
running epoch's pass. A resume makes that one pass again, and takes back what it does.

Only `SamplerOrdering` calls it. Every rank iterates its own copy of the sampler, and the ranks
compare a hash of the order.
"""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import xxhash

from hpcload.comm.channel import Channel, shared_by_all
from hpcload.errors import ArgumentError, ArgumentTypeError, CheckpointError
from hpcload.generators import Snapshot, global_generators, set_plain_state
from hpcload.kernels.permutation import as_indices
from hpcload.loader.orders.order import as_draws
from hpcload.loader.orders.sampler import migration
from hpcload.loader.orders.sampler.parts import Parts
from hpcload.loader.orders.sampler.state import Changes, SamplerState, shown
from hpcload.loader.orders.sampler.value_images import Images, find_live, packed, unpacked
from hpcload.store.schema import Indices
from hpcload.streams.rank_streams import STREAMS

_WHAT = "iter(loader)"
_IMAGES = Images({})


def _draws(order: Indices, n: int) -> Indices:
    """Add `n` to a sample for each time that it has come before."""
    by_sample = order.argsort(kind="stable")
    places = np.arange(len(order))
    firsts = np.where(np.diff(order[by_sample], prepend=-1), places, 0)
    draws = np.empty_like(order)
    draws[by_sample] = as_draws(order[by_sample], places - np.maximum.accumulate(firsts), n)
    return draws


def _name(order: Indices) -> str:
    return f"the sampler's order {xxhash.xxh3_64_hexdigest(order.data)}"


def _storable(changes: Changes) -> Changes:
    return {place: image for place, image in changes.items() if not find_live(image)}


def _pack(changes: Changes) -> dict[str, Any]:
    return {place: packed(image) for place, image in changes.items()}


def _unpack(stored: Mapping[str, Any]) -> Changes:
    return {place: unpacked(each) for place, each in stored.items()}


def _refusal(cause: str) -> Exception:
    text = (
        f"The loader's sampler cannot be saved: {cause}. Keep its state in attributes that are "
        "numbers, text, containers, arrays or random generators, or give it a state_dict and a "
        "load_state_dict that use those."
    )
    return shared_by_all(CheckpointError(text))


@dataclasses.dataclass
class _Pass:
    """One pass of the sampler, and what it was made from."""

    before: Changes
    generators: dict[str, Any]  # the states of the global ones that it drew from
    name: str
    draws: Indices | None  # None in a restored pass, until it is made again
    checked: bool = False  # whether it has been made again after the loop had moved on


class UserOrder:
    """Iterates `sampler` once an epoch. Its orders are of draws, as `Epoch` takes them.

    `data` is the data set, which is no part of the sampler's state.
    """

    def __init__(self, channel: Channel, sampler: Any, n: int, data: Any = None) -> None:
        if not (hasattr(sampler, "__iter__") and hasattr(sampler, "__len__")):
            raise ArgumentTypeError("sampler needs __len__ and __iter__, which yields indices.")
        self._channel = channel
        self._sampler = sampler
        self._n = n
        self._data = data
        self._state = SamplerState(sampler, data)
        self._in_use = False
        self._passes: dict[int, _Pass] = {}  # the last, and that of the epoch before
        self._changed: set[str] = set()  # places stay in the state, even once they change back
        self._scratch: set[str] = set()  # places that each pass fills without reading them
        self._reads_outside = False  # such as a model, so that a state must hold the order itself
        self._has_hidden_state = False
        self._migrating: list[Any] | None = None  # what an old state holds for its first pass

    def __len__(self) -> int:
        return len(self._sampler)

    @STREAMS.common()
    def order(self, epoch: int, expected: str | None) -> tuple[Indices, str]:
        """Return an epoch's order and its name, which a resume has `expected`. Collective."""
        self._begin_use()
        if epoch not in self._passes or self._passes[epoch].draws is None:
            with self._channel.together(_WHAT) as details:
                self._make(epoch, expected)
                details["one order for the whole job, here"] = self._passes[epoch].name
            # They differ by rank if the sampler seeds them, but a state is the same on all ranks.
            new = self._passes[epoch]
            new.generators = self._channel.share(_WHAT, lambda: new.generators)
        made = self._passes[epoch]
        assert made.draws is not None
        return made.draws, made.name

    @STREAMS.common()
    def peek(self, epoch: int, expected: str | None) -> tuple[Indices, str]:
        """Return the order that an epoch would have if it began now, moving nothing. Collective."""
        # One that has begun is settled. An iterator cannot be put back, so its order must be kept.
        settled = epoch in self._passes or expected or epoch in dict(self._migrating or ())
        if settled or Parts(self._sampler, self._data).iterators:
            return self.order(epoch, expected)
        with self._channel.together(_WHAT) as details, self._undone():
            order = self._iterate(epoch)
            details["one order for the whole job, here"] = _name(order)
        return _draws(order, self._n), _name(order)

    def _begin_use(self) -> None:
        if not self._in_use:
            self._state.adopt()
            self._in_use = True

    def _iterate(self, epoch: int) -> Indices:
        if hasattr(self._sampler, "set_epoch"):
            self._sampler.set_epoch(epoch)
        given = list(self._sampler)
        if given and np.ndim(given[0]):
            raise ArgumentError(
                "sampler must yield single indices, not batches of them. For batches of even "
                "cost or of like lengths, give the loader cost= and micro_batch_cost=."
            )
        return as_indices(given, self._n)

    def _make(self, epoch: int, expected: str | None) -> None:
        if epoch in self._passes:
            restored = self._passes[epoch]
            order = self._repeat(epoch)
            restored.name = _name(order)
            restored.draws = _draws(order, self._n)
        elif self._migrating is not None:
            migration.first_pass(self._sampler, self._migrating, epoch, expected, self._new_pass)
        else:
            self._new_pass(epoch)
        self._migrating = None

    def _new_pass(self, epoch: int) -> str:
        self._passes = {k: each for k, each in self._passes.items() if k == epoch - 1}
        before = self._state.changes()
        self._changed |= before.keys()
        generators = Snapshot(global_generators())
        sync_points = self._channel.sync_points
        order = self._iterate(epoch)
        drawn = {name: generators.states[name] for name in generators.drawn()}
        self._passes[epoch] = _Pass(before, drawn, _name(order), _draws(order, self._n))
        if self._channel.sync_points != sync_points:  # `state` must not wait for other ranks
            self._passes[epoch].checked = True
            self._reads_outside = True
        return self._passes[epoch].name

    @contextlib.contextmanager
    def _undone(self) -> Iterator[None]:
        """Take back all that the block does to the sampler and to the global generators."""
        generators = Snapshot(global_generators())
        changes = self._state.changes()
        objects = SamplerState(self._sampler, self._data)  # the very ones, where `changes` copies
        try:
            yield
        finally:
            self._state.apply(changes)
            objects.apply({})
            generators.restore()

    def _repeat(self, epoch: int) -> Indices:
        """Make a pass again from what a state holds of it."""
        made = self._passes[epoch]
        with self._undone():
            self._state.apply(_storable(made.before))
            for name, generator in global_generators().items():
                if name in made.generators:
                    set_plain_state(generator, made.generators[name])
            return self._iterate(epoch)

    def _is_scratch(self, places: set[str], now: Changes) -> bool:
        """Tell by trial whether each pass fills these places afresh, whatever they held."""
        epoch = max(self._passes, default=0)
        with self._undone():
            try:
                self._state.apply(_storable(now))
                self._iterate(epoch)
                first = self._state.changes(places)
                generators = Snapshot(global_generators())
                with_them = self._iterate(epoch)
                second = self._state.changes(places)
                self._state.apply(_storable(first))
                generators.restore()
                without = self._iterate(epoch)
            except Exception:  # it needs them, as a resume would find
                return False
        renewed = all(first[place] != second[place] for place in places)
        return renewed and np.array_equal(with_them, without)

    def _refuse_unstorable(self, now: Changes) -> None:
        if self._state.iterators:
            raise _refusal(f"{self._state.iterators[0]} is an iterator")
        lives = {place: find_live(image) for place, image in now.items()}
        unstorable = {place: live.value for place, live in lives.items() if live}
        new = unstorable.keys() - self._scratch
        if new and not self._is_scratch(new, now):
            kind = type(unstorable[min(new)]).__name__
            raise _refusal(f"{shown(min(new))} has been given an object of type {kind}")
        self._scratch |= new

    def _check(self, epoch: int) -> None:
        """Make a pass again, once, to see whether what is saved explains its order."""
        made = self._passes[epoch]
        if made.checked or made.draws is None or not self._state.runs_users_code:
            return
        name = _name(self._repeat(epoch))
        made.checked = True
        if name != made.name:
            self._reads_outside = True
            self._has_hidden_state |= name != _name(self._repeat(epoch))

    def _refuse_hidden_state(self, epoch: int, position: int) -> None:
        last = max(self._passes, default=-1)
        if last in self._passes and (epoch, position) > (last, 0):
            self._check(last)
        if self._has_hidden_state:
            raise _refusal(
                "two passes from the same attributes give different orders, so it has state "
                "elsewhere, such as a global variable or a generator without a seed"
            )

    @STREAMS.common()
    def state(self, epoch: int, position: int) -> dict[str, Any]:
        """Return what a loader's state keeps of the sampler, and of its passes from `epoch` on.

        It may iterate the sampler. Raises CheckpointError if a resume could not give its orders.
        """
        self._begin_use()
        now = self._state.changes(self._changed)
        self._refuse_unstorable(now)
        self._refuse_hidden_state(epoch, position)
        now = _storable(now)
        passes = [self._stored_pass(k, now) for k in self._passes if k >= epoch]
        stored: dict[str, Any] = {"now": _pack(now), "passes": passes}
        if self._migrating is not None:
            stored["migrating"] = self._migrating
        return {"sampler": stored}

    def _stored_pass(self, epoch: int, now: Changes) -> dict[str, Any]:
        made = self._passes[epoch]
        before = {place: self._state.first(place) for place in now} | made.before
        different = {k: image for k, image in before.items() if (k, image) not in now.items()}
        stored = {
            "epoch": epoch,
            "name": made.name,
            "before": _pack(_storable(different)),
            "generators": packed(_IMAGES.of(made.generators)),
        }
        if self._reads_outside and made.draws is not None:
            stored["draws"] = packed(_IMAGES.of(made.draws))
        return stored

    def restore(self, state: Mapping[str, Any]) -> None:
        """Undo `state`. Raises ArgumentError if it does not fit the sampler."""
        if "sampler" not in state:
            self._migrate(state)
            return
        self._begin_use()
        stored = state["sampler"]
        now = _unpack(stored["now"])
        self._state.apply(now)
        self._changed = set(now)
        self._migrating = stored.get("migrating")
        self._passes = {each["epoch"]: self._restored_pass(each, now) for each in stored["passes"]}

    def _restored_pass(self, stored: Mapping[str, Any], now: Changes) -> _Pass:
        generators = _IMAGES.build(unpacked(stored["generators"]))
        made = _Pass(now | _unpack(stored["before"]), generators, stored["name"], None)
        at_hand = self._passes.get(stored["epoch"])
        if "draws" in stored:
            self._reads_outside = True
            made.draws = _IMAGES.build(unpacked(stored["draws"]))
            made.checked = True
        elif at_hand and at_hand.name == made.name:
            made.draws = at_hand.draws
        return made

    def _migrate(self, state: Mapping[str, Any]) -> None:
        restored = migration.is_restored(self._sampler, state)
        if self._passes and not restored:
            self._state.apply({})
        self._begin_use()
        self._passes = {}
        if not restored:
            migration.replay(self._sampler, state, self._new_pass)
        self._migrating = migration.restore_generators(self._sampler, state)
