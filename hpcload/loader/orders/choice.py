"""Choose the ordering that a loader's options ask for."""

from typing import Any

from hpcload.comm.channel import Channel
from hpcload.loader.options.records import OrderOptions
from hpcload.loader.orders.local import LocalOrdering
from hpcload.loader.orders.mixture.ordering import MixtureOrdering
from hpcload.loader.orders.ordering import Ordering
from hpcload.loader.orders.sampler.ordering import SamplerOrdering
from hpcload.loader.orders.shuffle import ShuffleOrdering
from hpcload.loader.orders.weighted import WeightedOrdering
from hpcload.store.mixed_rows import MixedRows


def choose_ordering(channel: Channel, data: Any, options: OrderOptions) -> Ordering:
    """Conflicts between the options have been refused by now. Not collective."""
    if options.sampler is not None:
        return SamplerOrdering(channel, data, options.sampler, options.shuffle)
    if options.weights is not None:
        return WeightedOrdering(channel, data, options.weights)
    if isinstance(data, MixedRows):
        return MixtureOrdering(channel, data, options.shuffle)
    if options.shuffle == "local":
        return LocalOrdering(channel, data)
    return ShuffleOrdering(data, options.shuffle)
