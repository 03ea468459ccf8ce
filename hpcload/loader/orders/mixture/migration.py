"""Give the sources of a version 2 state their names.

Such a state has their places in the order of the user's dict, their total length, and one hash of
all their names and data. So the sources are found by trying which of today's give that hash.
"""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import xxhash

from hpcload.errors import ArgumentError, integer
from hpcload.loader.orders.mixture.mixer import weights_digest
from hpcload.loader.orders.mixture.state import MixtureState
from hpcload.store.mixed_rows import FINGERPRINT, hashed_rows
from hpcload.store.rows import Blend

_MOST_WORK = 2_000_000  # sources, over all tries of one kind: a second or two


def _candidates(sizes: list[int], count: int, length: int) -> Iterator[tuple[int, ...]]:
    """Yield lists of `count` sources that have `length` rows, those in today's order first."""
    tries = max(_MOST_WORK // count, 1)
    choices = itertools.islice(itertools.combinations(range(len(sizes)), count), tries)
    fitting = []
    for chosen in choices:
        if sum(sizes[k] for k in chosen) == length:
            fitting.append(chosen)
            yield chosen
    orders = itertools.chain.from_iterable(map(itertools.permutations, fitting))
    yield from itertools.islice(orders, tries)


def _find_sources(blend: Blend, count: int, state: Mapping[str, Any]) -> tuple[int, ...]:
    sizes = [len(rows) for rows in blend.sources]
    described: dict[int, tuple[int, str]] = {}
    for chosen in _candidates(sizes, count, integer("length", state.get("length"))):
        for k in set(chosen) - described.keys():
            described[k] = sizes[k], blend.sources[k].fingerprint(hashed_rows(count))
        text = repr((tuple(blend.names[k] for k in chosen), [described[k] for k in chosen]))
        if xxhash.xxh3_64_hexdigest(text.encode()) == state.get("fingerprint"):
            return chosen
    raise ArgumentError(
        f"The state is of another data set: a mixture of {count:,} sources and "
        f"{state['length']:,} rows, which are not all among these. An earlier hpcload saved it "
        "without their names, so resume once with those sources first in the dict, with their "
        "names, data and order, and the weight 0 for any that is to go. Give new files a new name."
    )


def _batches(state: Mapping[str, Any], taken: int, batch_size: int) -> int:
    """Count the steps so far, from the rows taken, since the epochs had another length."""
    epoch = integer("epoch", state.get("epoch"))
    position = integer("position", state.get("position"))
    length = max(taken - position, 0) // max(epoch, 1)
    return epoch * -(-length // batch_size) - (-position // batch_size)


def from_version_2(state: Mapping[str, Any], ours: MixtureState, batch_size: int) -> dict[str, Any]:
    """Return the state with the mixture's part of version 3, and "batches" if sources are new."""
    blend = ours.mixture.blend
    stored = state["mixture"]
    places = stored.get("taken") if isinstance(stored, Mapping) else None
    if not isinstance(places, list | tuple) or not places:
        raise ArgumentError("The state lacks the places of the mixture's sources.")
    taken = [integer("A source's place", count, -(2**62)) for count in places]
    chosen = _find_sources(blend, len(taken), state)
    unread = ours.unread_sources()
    counts = state.get("blocks")
    sources = []
    for number, k in enumerate(chosen):
        for field in ours.mixture.renumbered_fields(k):
            raise ArgumentError(
                f"When the state was saved, field {field!r} of source {blend.names[k]!r} had that "
                "source's own codes, and this mixture gives it others. Open the new sources with "
                "Field(..., categories=names), with the old names first. If the old sources "
                "number their categories differently, start anew from the weights."
            )
        blocks = counts[2 * number : 2 * number + 2] if isinstance(counts, list) else None
        sources.append(unread[k]._replace(number=number, taken=taken[number], blocks=blocks))
    shares = [blend.shares[k] for k in chosen]
    weights = None
    if stored.get("weights") == xxhash.xxh3_64_hexdigest(np.array(shares).data):
        weights = weights_digest(range(len(shares)), shares)
    mixture = {
        "sources": [each._asdict() for each in sources],
        "present": [each.name for each in sources],
        "categories": [],
        "samples": None,
        "weights": weights,
        "since": stored.get("since"),
    }
    migrated = {**state, "fingerprint": FINGERPRINT, "mixture": mixture}
    if len(chosen) < len(blend.names):
        migrated["batches"] = _batches(state, sum(taken), batch_size)
    return migrated
