"""Metrics on a split world, whose parts may all train on the same batches.

With model parallelism several parts report on the same samples, which must count only once.
"""

import math

from hpcload.comm.channel import shared_by_all
from hpcload.comm.context import Context
from hpcload.errors import ArgumentError
from hpcload.steps import Updates

_RELATIVE_TOLERANCE = 1e-5  # ranks that repeat a computation may round differently


def feeding(context: Context, before: Context) -> Context:
    """Return the world, or the part of it, whose loader has delivered the current batch.

    Between batches it is the first that has delivered any, beginning with `before`.
    """
    family = context.family()
    for each in family:
        if each.attribute(Updates).newest_share() is not None:
            return each
    for each in (before, *family):
        if each.channel.timer.samples:
            return each
    return before


def require_same(name: str, one: tuple[float, float], other: tuple[float, float]) -> None:
    """Raise on every rank unless two parts have found the same mean and weight."""
    for ours, theirs in zip(one, other, strict=True):
        both_nan = math.isnan(ours) and math.isnan(theirs)
        if not (both_nan or math.isclose(ours, theirs, rel_tol=_RELATIVE_TOLERANCE)):
            text = (
                f"Parts of the world that share their batches have added other values of {name!r}: "
                f"a mean of {one[0]:g} at weight {one[1]:g}, and {other[0]:g} at {other[1]:g}. "
                "Samples would count twice. Give each part's value a name of its own, or make "
                "the Metrics on the loader's part."
            )
            raise shared_by_all(ArgumentError(text))
