"""Give saved values to the program's arrays and objects, with no second copy of them all."""

import sys
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import numpy as np

from hpcload.checkpoint import modules
from hpcload.checkpoint.fit import fits, has_state
from hpcload.checkpoint.stored import Stored
from hpcload.trees import walk
from hpcload.trees.arrays import is_array, is_sharded, kind_of, mutable_kind, restore, to_host
from hpcload.trees.optimizer_state import BY_ELEMENT, align_state


def fill(ours: Any, saved: Any) -> Any:
    """Return an array with the values of `saved`: itself, unless it is immutable."""
    if not isinstance(saved, Stored):
        return restore(ours, saved)
    if is_sharded(ours):
        return kind_of(ours).restore_pieces(ours, saved)
    return _fill_whole(ours, saved)


def _fill_whole(ours: Any, saved: Stored) -> Any:
    if to_host(ours) is not ours:
        return restore(ours, saved.whole())
    saved.fill(ours)
    return ours


def read(saved: Any, places: Mapping[walk.Path, Any] | None = None) -> Any:
    """Return `saved` with its arrays read: into those of `places` that fit, or else new ones."""
    done: set[tuple[str, Hashable]] = set()

    def convert(path: walk.Path, leaf: Any) -> Any:
        if not isinstance(leaf, Stored):
            return leaf
        if not is_array(place := (places or {}).get(path)) or not fits(place, leaf):
            return leaf.whole()
        if is_sharded(place):
            return kind_of(place).restore_pieces(place, leaf)
        if to_host(place) is place:
            if (tie := (leaf.name, mutable_kind(place).identity(place))) in done:
                return place
            done.add(tie)
        return _fill_whole(place, leaf)

    return walk.map_leaves(convert, saved, make=walk.update)


def _like_parameters(optimizer: Any, saved: Any) -> dict[walk.Path, Any]:
    """Return room for each state of a parameter's shape, on its device and sharded as it is."""
    places: dict[walk.Path, Any] = {}
    for ours, theirs in zip(optimizer.param_groups, saved["param_groups"], strict=False):
        for param, number in zip(ours["params"], theirs.get("params", ()), strict=False):
            held = getattr(optimizer, "state", {}).get(param, {})
            for name, value in (walk.children(saved["state"].get(number)) or {}).items():
                if isinstance(value, Stored) and value.shape == param.shape != ():
                    if name in BY_ELEMENT and name in held:
                        places["state", number, name] = held[name]
                    elif value.kind == "tensor":
                        torch = sys.modules["torch"]
                        like = torch.empty_like(param, dtype=getattr(torch, value.dtype))
                        places["state", number, name] = like
    return places


def _plainly_loaded(module: Any, prefix: str = "") -> Iterator[str]:
    """Name the tensors that loading only copies into. Other code may look at the old values."""
    own = (kind for kind in type(module).__mro__ if not kind.__module__.startswith("torch."))
    if not any("load" in name and name.endswith("state_dict") for k in own for name in vars(k)):
        for tensors in module.named_parameters, module.named_buffers:
            yield from (prefix + name for name, _ in tensors(recurse=False))
        for name, child in module.named_children():
            yield from _plainly_loaded(child, f"{prefix}{name}.")


def skip(saved: Any) -> None:
    """Take part in reading what this rank has already, since others may not have."""
    for _, each in walk.leaves(saved):
        if isinstance(each, Stored) and each.stage:
            each.whole()


def _contents_for(ours: Any, saved: Any) -> Any:
    if hasattr(ours, "__sharded__"):  # each rank reads what it owns, alone
        return walk.map_leaves(lambda _, x: x.alone() if isinstance(x, Stored) else x, saved)
    if hasattr(ours, "named_parameters") and isinstance(saved, Mapping):
        mine, plain, torch = ours.state_dict(), set(_plainly_loaded(ours)), sys.modules["torch"]
        places = {
            (key,): each if key in plain else torch.empty_like(each)
            for key, each in mine.items()
            if (key in plain and not torch.nn.parameter.is_lazy(each)) or is_sharded(each)
        }
        return read(modules.renamed(mine, saved), places)
    if hasattr(ours, "param_groups") and modules.is_optimizer_state(saved):
        return read(saved, _like_parameters(ours, saved))
    # Any other object may keep what it is given, so only its sharded arrays are filled in place.
    if has_state(ours) and any(getattr(x, "in_pieces", False) for _, x in walk.leaves(saved)):
        leaves = walk.leaves(ours.state_dict())
        return read(saved, {path: x for path, x in leaves if is_array(x) and is_sharded(x)})
    return read(saved)


def load(ours: Any, saved: Any, path: walk.Path) -> None:
    """Have an object take its saved state."""
    saved = _contents_for(ours, saved)
    try:
        if isinstance(ours, np.random.Generator):
            ours.bit_generator.state = saved
        else:
            (ours.load_state_dict if has_state(ours) else ours.set_state)(saved)
    except Exception as error:
        raise modules.misfit(path, f"refuses it: {str(error).rstrip('.')}") from error
    if hasattr(ours, "param_groups"):
        align_state(ours)
