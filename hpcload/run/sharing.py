"""Support a Run on the whole world whose loaders are on a part of `world.split`.

That is the case under tensor or pipeline parallelism. A *part* is a world from `world.split`, and
the `Division` says which part the loaders are on. `Run` calls `divide` and `align_generators` on
entry, and `Saver.check` calls `check_in_step`.
"""

import contextlib
import gc
from collections.abc import Iterator
from typing import Any

from hpcload.checkpoint.division import Division
from hpcload.comm.channel import shared_by_all
from hpcload.comm.context import Context
from hpcload.errors import ArgumentError, CheckpointError
from hpcload.gate import Gate
from hpcload.generators import global_states, set_global_states
from hpcload.loader.loader import Loader
from hpcload.loader.position.feed import Feed
from hpcload.loader.position.position import Position
from hpcload.loader.sampler import Sampler
from hpcload.probe.parts import refuse_parts
from hpcload.run.loaders import Loaders
from hpcload.steps import Updates
from hpcload.streams.rank_streams import STREAMS

_WHAT = "entering a Run"
_HOOKS = "on_update", "share", "weighed_share", "on_trainer"


def _possible_worlds(family: list[Context], loaders: Loaders, position: Position) -> set[int]:
    """Return the places in `family` of the worlds that a loader or a sampler may be on."""
    holder = loaders.holder(position)
    if isinstance(holder, Sampler):  # which knows only a rank and a size
        ranks = [(each.channel.rank, each.channel.size) for each in family]
        found = {k for k, each in enumerate(ranks) if each == holder.__batching__[:2]}
    else:
        found = {k for k, each in enumerate(family) if each.attribute(Feed) is position.feed}
    return found or {0}


def _batch_size(holder: Loader | Sampler) -> int:
    if isinstance(holder, Sampler):
        return holder.__batching__.total
    return holder.global_batch_size


def _terms(loaders: Loaders) -> dict[str, Any]:
    """Return what decides which samples a part's ranks get. Their fields may differ."""
    terms: dict[str, Any] = {"loaders": [loaders.name(each) for each in loaders]}
    for position in loaders:
        name = loaders.name(position)
        terms[f"the seed of {name!r}"] = position.seed
        holder = loaders.holder(position)
        if holder is not None:
            state = holder.state_dict()
            terms[f"the samples of {name!r}"] = state["length"]
            terms[f"the shuffle of {name!r}"] = state["shuffle"]
            terms[f"the global batch size of {name!r}"] = _batch_size(holder)
    return terms


def divide(context: Context, loaders: Loaders, names: list[str]) -> Division:
    """Find the part that the loaders are on, and check that all parts are fed alike. Collective."""
    channel = context.channel
    if not channel.agree(_WHAT, bool(context.parts))[1]:
        return Division(context, context)
    family = context.family()
    worlds = set(range(len(family)))
    for position in loaders:
        worlds &= _possible_worlds(family, loaders, position)
    worlds = channel.merge(_WHAT, worlds, set.intersection)
    if not worlds:
        text = (
            "The loaders of the Run's state are on different worlds, so it is unclear which ranks "
            "share a batch. Make them all on the same part of world.split."
        )
        raise shared_by_all(ArgumentError(text))
    division = Division(context, family[min(worlds)])
    with channel.together(_WHAT):
        refuse_parts(division.context)
        with division.part.together("Run") as details:
            details["state"] = names
    if division.is_split:
        terms = {"the rank count": division.part.size, **_terms(loaders)}
        _require_equal(division, terms, ArgumentError)
        _refuse_model_wide_options(division)
    return division


def _refuse_model_wide_options(division: Division) -> None:
    if len(division.groups) == 1:
        return
    trainers = division.context.attribute(Gate).model_wide
    with division.whole.together(_WHAT):
        if any(trainers.values()):
            gc.collect()  # one that was dropped may live on in a reference cycle
        names = sorted({name for each in trainers.values() for name in each})
        if names:
            raise ArgumentError(
                f"With {' and '.join(names)}, each of the Run's {len(division.groups)} parts would "
                "go by its own gradients, and not by the whole model's. Leave that out, or use a "
                "plain optimizer and sum the parts' squared norms with world.allreduce. If the "
                "parts are separate models, give each a Run of its own."
            )


def align_generators(division: Division) -> None:
    """Give ranks that share a batch the global generators of the first of them. Collective."""
    if not division.is_split:
        return
    with division.whole, STREAMS.common():
        sharers = division.whole.comm.Split(division.part.rank, division.index)
        states = sharers.bcast(global_states())
        sharers.free()
        set_global_states(states)


def _require_equal(division: Division, terms: dict[str, Any], kind: type[Exception]) -> None:
    first, *others = division.of_each_part(_WHAT, terms)
    for number, other in enumerate(others, 1):
        for key in first.keys() & other.keys():
            if first[key] != other[key]:
                text = (
                    f"The parts of a Run must get the same batches, but part 0 has {first[key]!r} "
                    f"as {key}, and part {number} has {other[key]!r}. Make and use their loaders "
                    "alike, or give each part a Run of its own."
                )
                raise shared_by_all(kind(text))


def check_in_step(division: Division, loaders: Loaders) -> None:
    """Raise if the parts have not trained as one model, on the same batches. Collective."""
    if division.is_split:
        trained = [each for each in loaders if each.role.trains]
        places = {f"the place of {loaders.name(x)!r}": x.consumed[:3] for x in trained}
        _require_equal(division, places, CheckpointError)
        _refuse_model_wide_options(division)  # of an optimizer that was made within the Run


@contextlib.contextmanager
def forwarding_batches(division: Division, whole: Context) -> Iterator[None]:
    """Let optimizers on the `whole` world see the batches of the part's loaders, in this block."""
    ours = whole.attribute(Updates)
    theirs = division.context.attribute(Updates)
    before = {name: getattr(ours, name) for name in _HOOKS}
    vars(ours).update({name: getattr(theirs, name) for name in _HOOKS})
    try:
        yield
    finally:
        vars(ours).update(before)
