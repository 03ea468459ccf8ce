"""Where in its loop a rerun comes back in. Checkpoints store this."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Literal, NamedTuple

At = Literal["pass", "epochs", "steps", "end"]  # "end" is after the last loop has run out


class Reentry(NamedTuple):
    """The request at which a checkpoint was taken."""

    loader: str
    at: At
    ordinal: int = 1  # of the pass, among those that were asked for a batch
    in_epoch: bool = False  # whether that pass is within an epoch of `epochs`
    turns: Mapping[str, int] = MappingProxyType({})  # the last step on each loader that leads
