"""Join the states of a pipeline's stages into one, for `load_checkpoint`. Needs no MPI."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, NoReturn

from hpcload.checkpoint import encoding
from hpcload.checkpoint.fit import same_leaf, saved_leaves
from hpcload.checkpoint.format import STATE, Checkpoint
from hpcload.errors import CheckpointError
from hpcload.loader.position.stored import MARKS
from hpcload.trees import walk


class _Clash(Exception):
    """Two stages have different values. The argument is their path."""


class Joined(dict[str, Any]):
    """The entries that could be joined. Looking up one of the others tells why it could not."""

    def __init__(self) -> None:
        super().__init__()
        self.refusals: dict[str, str] = {}

    def __missing__(self, name: str) -> NoReturn:
        if name in self.refusals:
            raise CheckpointError(self.refusals[name])
        raise KeyError(name)


def _are_equal(one: Any, other: Any) -> bool:
    ours = saved_leaves(one)
    theirs = saved_leaves(other)
    return ours.keys() == theirs.keys() and all(same_leaf(ours[k], theirs[k]) for k in ours)


def _join(one: Any, other: Any, path: walk.Path) -> Any:
    """Return the union of two dicts at any depth. All else must be equal."""
    if not (isinstance(one, dict) and isinstance(other, Mapping)):
        if MARKS in path or _are_equal(one, other):  # one rank may have peeked at a loader
            return one
        raise _Clash(path)
    for key, value in other.items():
        if key in one:
            value = _join(one[key], value, (*path, key))
        one[key] = value
    if isinstance(one, OrderedDict):  # merge `_metadata`, the versions of a model's layers
        for name, versions in getattr(other, "__dict__", {}).items():
            vars(one)[name] = versions | vars(one).get(name, {})
    return one


def read(checkpoint: Checkpoint, ranks: list[int]) -> dict[str, Any]:
    """Return the user's entries that `ranks` have saved, as one state."""
    state = Joined()
    for number, rank in enumerate(ranks):
        trees, load = checkpoint.reader(rank)
        for key, tree in trees.items():
            name = key.removeprefix(STATE)
            is_settled = name in state.refusals or key not in checkpoint.manifest["differing"]
            if not key.startswith(STATE) or (number and is_settled):
                continue
            value = encoding.decode(tree, load)
            try:
                if name in state:
                    value = _join(state[name], value, (name,))
                state[name] = value
            except _Clash as clash:
                del state[name]
                state.refusals[name] = (
                    f"{walk.name_of(clash.args[0])!r} differs between the {len(ranks)} parts that "
                    f"saved {checkpoint.folder}, as the stages of a pipeline do, so {name!r} "
                    "cannot be given as one whole. Read each with load_checkpoint(path, part=k), "
                    "or give the stages' layers or entries names of their own."
                )
    if state.refusals:
        return state
    return dict(state)
