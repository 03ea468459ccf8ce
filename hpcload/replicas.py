"""When and how the ranks' copies of the weights are compared while they train."""

from collections.abc import Mapping
from typing import Any

import xxhash

from hpcload.comm.channel import Channel, shared_by_all
from hpcload.errors import MismatchError

_LONGEST_PAUSE = 1024  # updates between comparisons


def is_time_to_compare(count: int) -> bool:
    """Tell whether `count` is 1, 2, 4, 8 and so on, or later one of every 1,024."""
    return count & (count - 1) == 0 or count % _LONGEST_PAUSE == 0


def _merge_ranks(one: dict[Any, list[int]], other: dict[Any, list[int]]) -> dict[Any, list[int]]:
    return {name: sorted(one.get(name, []) + other.get(name, [])) for name in one | other}


def differing(channel: Channel, what: str, digests: Mapping[Any, int]) -> dict[Any, list[int]]:
    """Return, by name, the ranks whose digest is not rank 0's, if both have one. Collective."""
    least, most = channel.agree(what, xxhash.xxh3_64_intdigest(repr(digests).encode()) >> 1)
    if least == most:
        return {}
    first = channel.share(what, lambda: digests)
    mine = {name: [channel.rank] for name, each in digests.items() if first.get(name, each) != each}
    return channel.merge(what, mine, _merge_ranks)


def weights_differ(channel: Channel, when: str, name: Any, ranks: list[int]) -> Exception:
    """Return the error for an array that a `Gradients` trains."""
    text = (
        f"{when} the weights {name!r} on {channel.topology.names(ranks)} differ from rank 0's, so "
        "the mean is not the gradient of one model. Start all ranks from one seed, or from "
        "world.broadcast(params), and update them alike, with one learning rate. If the arrays "
        "that the Gradients was made from are meant to differ, make it from zeros of their shapes."
    )
    return shared_by_all(MismatchError(text))
