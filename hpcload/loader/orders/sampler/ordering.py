"""`sampler=`: a user's sampler gives the whole job's order.

`orders.choice` makes it for a loader that has a sampler. The loader calls `order` as it plans a
pass, and `state` and `restore` for its `state_dict`. `UserOrder` does the work.
"""

from collections.abc import Mapping
from typing import Any

from hpcload.comm.channel import Channel
from hpcload.loader.batching import Batching
from hpcload.loader.orders.order import Order
from hpcload.loader.orders.ordering import Ordering, Restored, pin
from hpcload.loader.orders.sampler.user_order import UserOrder
from hpcload.loader.orders.shuffle import Shuffle
from hpcload.loader.position.passes import Pass
from hpcload.loader.position.stored import Saved


class SamplerOrdering(Ordering):
    """The ranks check once an epoch that their samplers agree, so `order` is collective."""

    kind = "sampler"
    repeats_samples = True
    is_predictable = False  # a sampler tells its order only by being iterated

    def __init__(self, channel: Channel, data: Any, sampler: Any, shuffle: bool | str) -> None:
        self._user_order = UserOrder(channel, sampler, len(data), data)
        self._shuffle = Shuffle(data, shuffle)

    def length(self, batching: Batching) -> int:
        return len(self._user_order)

    def speed_warnings(self, nodes: int) -> list[str]:
        return self._shuffle.speed_warnings(nodes)

    def order(self, walk: Pass) -> Order:
        expected = walk.within if walk.position else None
        if walk.moves:
            order, name = self._user_order.order(walk.epoch, expected)
        else:
            order, name = self._user_order.peek(walk.epoch, expected)
        pin(walk, name)
        return order

    def state(self, epoch: int, position: int) -> dict[str, Any]:
        return self._user_order.state(epoch, position)

    def restore(self, state: Mapping[str, Any], saved: Saved) -> Restored:
        self._user_order.restore(state)
        return Restored(saved, {})
