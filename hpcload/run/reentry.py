"""The point in its loop at which a rerun resumes. Checkpoints store it.

`Loop` makes a `Reentry` for a save, and gives it to `Replay` after a restart.
"""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Literal, NamedTuple

At = Literal["pass", "epochs", "steps", "end"]  # "end" is after the last loop has run out


class Reentry(NamedTuple):
    """The request to a loader, for a batch or an epoch, at which a checkpoint was taken."""

    loader: str
    at: At
    ordinal: int = 1  # of the pass, among those that were asked for a batch
    in_epoch: bool = False  # whether that pass is within an epoch of `epochs`
    # The last step that each leader has fed: see `Leaders`.
    turns: Mapping[str, int] = MappingProxyType({})
