"""Decisions by majority."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from hpcload.comm.channel import Channel

_WHAT = "world.vote"


@dataclass(frozen=True)
class Vote:
    """The outcome of `World.vote`, the same on every rank. It is true if `accepted`."""

    accepted: bool
    yes: int
    total: int
    key: str | None = None
    value: Any = None
    proposer: int | None = None

    def __bool__(self) -> bool:
        return self.accepted


def vote(channel: Channel, yes: bool | Callable[[Any], bool], key: str | None, value: Any) -> Vote:
    """Put the lowest rank's proposal, if any, to all ranks, and count. Collective."""
    first, _ = channel.agree(_WHAT, channel.size if value is None else channel.rank)
    proposer = None
    named = key
    if first < channel.size:
        proposer = first
        named, value = channel.share(_WHAT, lambda: (key, value), proposer)
    with channel.together(_WHAT) as details:
        details["key"] = named if key is None else key
        if not callable(yes):
            ballot = bool(yes)
        elif proposer is None:
            ballot = False
        else:
            ballot = bool(yes(value))
    tally = channel.merge(_WHAT, int(ballot), operator.add)
    return Vote(2 * tally > channel.size, tally, channel.size, named, value, proposer)
