"""The loader for a Trainer's data set.

The Trainer's `get_train_dataloader` and `get_test_dataloader` call `feed_for` on every rank.
"""

from typing import Any

from transformers import default_data_collator

from hpcload.comm.world import World
from hpcload.errors import ArgumentError
from hpcload.loader.loader import Loader
from hpcload.store.store import Store
from hpcload.transformers import inputs, packed
from hpcload.transformers.feed import Feed


def _only_stacks(data: Any, collator: Any) -> bool:
    """Tell whether whole rows can be gathered at once, with no Python for each sample."""
    if not isinstance(data, Store) or collator is not default_data_collator:
        return False
    return all(not field.ragged and field.dtype.kind in "biuf" for field in data.fields.values())


def has_packed_rows(feed: Feed) -> bool:
    """Tell whether the latest batch of a feed is of packed rows."""
    return feed.latest is not None and packed.is_packed(feed.latest.step.batch)


def feed_for(world: World, trainer: Any, data: Any, processes: int = 0, **options: Any) -> Feed:
    """Return a feed of `data`. `options` are for a new `Loader`, if it is none. Collective."""
    args = trainer.args
    names = None
    if args.remove_unused_columns:
        names = inputs.argument_names(trainer.model, trainer.label_names)
    arguments = inputs.Inputs(trainer.data_collator, names)
    scoring = inputs.scoring_of(trainer.model)
    if isinstance(data, Loader):
        samples = range(data.state_dict()["length"])
        return Feed(data, samples, arguments.of_stacked, scoring, owns_loader=False)
    if _only_stacks(data, trainer.data_collator):
        return Feed(Loader(world, data, **options), data, arguments.of_stacked, scoring)
    loader = Loader(world, data, collate=arguments.collate, processes=processes, **options)
    return Feed(loader, data, arguments.of_collated, scoring)


def check_own_loader(global_batch_size: int | None, data_collator: Any) -> None:
    """Refuse what a Loader that is given as a data set would silently override."""
    if global_batch_size is not None or data_collator is not None:
        raise ArgumentError(
            "A Loader makes its own batches. Give it global_batch_size and collate, and give the "
            "Trainer neither global_batch_size nor data_collator."
        )
