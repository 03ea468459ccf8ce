"""Which entries a run takes from the checkpoint of another that it starts from."""

from collections.abc import Mapping
from typing import Any

from hpcload.checkpoint.fit import saved_leaves
from hpcload.errors import CheckpointError
from hpcload.trees.arrays import is_array
from hpcload.trees.pieces import Partial


def _with_arrays(entries: Mapping[str, Any], names: list[str]) -> list[str]:
    def has_arrays(name: str) -> bool:
        leaves = saved_leaves(entries[name]).values()
        return any(is_array(each) or isinstance(each, Partial) for each in leaves)

    return [name for name in names if has_arrays(name)]


def describe_branch(ours: Mapping[str, Any], saved: Mapping[str, Any], streams: set[str]) -> str:
    """Say which of the `saved` entries are left out and which of `ours` start fresh, if any.

    `streams` names our entries that are generators. Raises `CheckpointError` if the two have
    nothing in common, or if weights seem to be under another key.
    """
    dropped = [name for name in saved if name not in ours]
    fresh = [name for name in ours if name not in saved]
    if (dropped or fresh) and len(fresh) == len(ours):
        raise CheckpointError(
            f"start_from has the entries {dropped}, and the state has {fresh}: none in common. "
            "Use the same keys for what is to be taken over."
        )
    lost = _with_arrays(saved, dropped)
    unset = _with_arrays(ours, [name for name in fresh if name not in streams])
    if lost and unset:
        raise CheckpointError(
            f"{lost[0]!r} is only in start_from and {unset[0]!r} only in the state, and both hold "
            f"arrays. If {unset[0]!r} is to go on from those, name it {lost[0]!r}. If not, read "
            "what you need with hpcload.load_checkpoint, and start a run without start_from."
        )
    sentences = []
    if dropped:
        sentences.append(f"leaving out {', '.join(map(repr, dropped))} of start_from")
    if fresh:
        sentences.append(f"starting {', '.join(map(repr, fresh))} fresh")
    return ", and ".join(sentences)
