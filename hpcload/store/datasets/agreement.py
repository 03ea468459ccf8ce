"""Refuse a data set in which an index means another sample on another rank.

The ranks compare its *tables*: the lists, arrays and frames that it holds. A table within a class
of the user's may only be a cache, or hold handles. So if such a one differs, a few samples are
read and compared, and those decide.

Every rank calls `check_same` as a `Loader` is made over such a data set, or a store is built from
one.
"""

import contextlib
from typing import Any

import numpy as np

from hpcload.comm.channel import Channel
from hpcload.errors import MismatchError
from hpcload.store.datasets.excerpt import Contrast, Excerpt, contrasts, excerpt
from hpcload.store.datasets.seeding import Generators
from hpcload.store.datasets.tables import Table, probes, tables

_SAMPLES = 8


def _differences(ours: Table, theirs: Table) -> list[Contrast]:
    """Return the columns that differ. Attributes of objects do not count if a plain one agrees."""
    found = contrasts(ours.rows or {}, theirs.rows or {})
    different = [each for each in found if each.different]
    if any(each.varies and not each.different for each in found):
        return [each for each in different if not each.column.in_object]
    return different


def _differs(ours: Table, theirs: Table) -> bool:
    if ours.length != theirs.length:
        return ours.is_data
    return ours.digest != theirs.digest or bool(_differences(ours, theirs))


def _picks_samples(ours: Table, theirs: Table) -> bool:
    """Tell whether a table that differs is of indices or of files, and so hardly a cache."""
    return ours.digest is not None or any(each.is_text for each in _differences(ours, theirs))


def _read(data: Any) -> Excerpt:
    """Return what two readings of a few samples agree on, with the same seeds on every rank."""
    generators = Generators({"data": data})
    readings = []
    with generators.borrowed():
        for _ in range(2):
            samples = {}
            places = probes(len(data), _SAMPLES)
            for k, seeds in zip(places, generators.seeds(0, 0, np.array(places)), strict=True):
                generators.seed(seeds)
                with contextlib.suppress(Exception):  # the loader reports it, in its turn
                    samples[k] = data[k]
            readings.append(excerpt(samples))
    first, second = readings
    return {column: values for column, values in first.items() if second.get(column) == values}


def _samples_differ(ours: Excerpt, theirs: Excerpt, by_choice: bool) -> bool:
    """Tell whether most samples differ.

    If one varying column agrees, such as the label, the others differ by augmentation. That does
    not count if the ranks have other indices or files, and so pick their samples `by_choice`.
    """
    found = [each for each in contrasts(ours, theirs) if each.varies and not each.is_number]
    if not by_choice and any(not each.different for each in found):
        return False
    return any(2 * len(each.different) >= each.compared for each in found)


def _refusal(channel: Channel, path: str) -> MismatchError:
    return MismatchError(
        f"Every rank must have the same data set, but {path} differs between rank 0 and rank "
        f"{channel.rank}, so samples would be lost, repeated or leak between splits. Shuffle and "
        "split with one seed on all ranks, sort lists of files, and give each rank the whole data "
        "set, which hpcload divides. To look at a training batch before a split, use "
        "loader.peek(): after next(iter(loader)) each rank has its own random numbers."
    )


def check_same(channel: Channel, what: str, data: Any) -> None:
    """Raise MismatchError on all ranks if their data sets, of one length, differ. Collective."""
    if channel.size == 1:
        return
    ours = tables(data)
    first = channel.share(what, lambda: ours)
    suspects = [path for path in ours if path in first and _differs(ours[path], first[path])]
    with channel.together(what):
        for path in suspects:
            if ours[path].is_data:
                raise _refusal(channel, path)
    _, in_doubt = channel.agree(what, len(suspects))
    if not in_doubt:
        return
    samples = _read(data) if suspects or channel.rank == 0 else {}
    first_samples = channel.share(what, lambda: samples)
    with channel.together(what):
        choices = [path for path in suspects if _picks_samples(ours[path], first[path])]
        if _samples_differ(samples, first_samples, bool(choices)):
            raise _refusal(channel, (choices or suspects)[0])
