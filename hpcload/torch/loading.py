"""Read a checkpoint's tensors straight into modules and optimizers."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from hpcload.checkpoint.loading import give, load, read
from hpcload.checkpoint.stored import Stored
from hpcload.torch import names
from hpcload.torch.matching import is_optimizer_state
from hpcload.torch.optimizer_state import BY_ELEMENT, align_state
from hpcload.trees import torch_tensors, walk
from hpcload.trees.arrays import is_sharded


def _has_custom_loader(module: Any) -> bool:
    """Tell whether a class outside PyTorch overrides a method such as `_load_from_state_dict`."""
    for kind in type(module).__mro__:
        if kind.__module__.startswith("torch."):
            continue
        if any("load" in name and name.endswith("state_dict") for name in vars(kind)):
            return True
    return False


def _plainly_loaded(module: Any, prefix: str = "") -> Iterator[str]:
    """Name the tensors that loading only copies into. A custom loader may read the old values."""
    if not _has_custom_loader(module):
        for tensors in module.named_parameters, module.named_buffers:
            yield from (prefix + name for name, _ in tensors(recurse=False))
        for name, child in module.named_children():
            yield from _plainly_loaded(child, f"{prefix}{name}.")


def load_module(module: Any, saved: Mapping[str, Any], path: walk.Path) -> None:
    """Have a module take its saved state."""
    mine = module.state_dict()
    plain = set(_plainly_loaded(module))
    places = {}
    for key, each in mine.items():
        if key in plain and not torch.nn.parameter.is_lazy(each):
            places[key,] = each
        elif is_sharded(each):
            places[key,] = torch.empty_like(each)
    # The rest is read to the host. Loading copies it, so on a device it would double the model.
    on_host = torch.empty(0, device="cpu")
    twins = {(key,): on_host for key in mine if not key.endswith("_extra_state")}
    give(module, read(names.renamed(mine, saved), places, twins), path)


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
                    elif value.kind == torch_tensors.NAME:
                        like = torch.empty_like(param, dtype=getattr(torch, value.dtype))
                        places["state", number, name] = like
    return places


def load_optimizer(optimizer: Any, saved: Any, path: walk.Path) -> None:
    """Have an optimizer take its saved state."""
    if hasattr(optimizer, "__sharded__") or not is_optimizer_state(saved):
        load(optimizer, saved, path)
    else:
        give(optimizer, read(saved, _like_parameters(optimizer, saved)), path)
    align_state(optimizer)
