"""What can be read off a model that FSDP2 has sharded."""

import sys
from typing import Any

import torch

from hpcload.comm.world import World
from hpcload.torch import refusals

Place = tuple[torch.nn.Module, str, torch.Tensor]


def is_sharded(model: torch.nn.Module) -> bool:
    """Tell whether the parameters are DTensors."""
    return any(hasattr(param, "device_mesh") for param in model.parameters())


def _unit_class() -> Any:
    return getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())


def units(model: torch.nn.Module) -> dict[str, Any]:
    """Return the modules that `fully_shard` was applied to, by name."""
    return {name: each for name, each in model.named_modules() if isinstance(each, _unit_class())}


def places(unit: torch.nn.Module) -> list[Place]:
    """Return (module, name, parameter) for a unit's sharded parameters, without inner units'."""
    own = unit.named_parameters(recurse=False)
    found: list[Place] = [(unit, k, p) for k, p in own if hasattr(p, "device_mesh")]
    for child in unit.children():
        if not isinstance(child, _unit_class()):
            found += places(child)
    return found


def mesh_device(model: Any) -> torch.device:
    """Return the device that a sharded model computes on."""
    kind = next(p.device_mesh.device_type for p in model.parameters() if hasattr(p, "device_mesh"))
    if kind == "cuda":
        return torch.device(kind, torch.cuda.current_device())
    return torch.device(kind)


def copies(world: World, model: torch.nn.Module, params: dict[str, Any]) -> int:
    """Return on how many ranks each shard lies. Refuse sharding other than `fully_shard`'s."""
    counts = set[int]()
    managed = bool(units(model))
    for name, param in params.items():
        mesh = getattr(param, "device_mesh", None)
        spans = managed and mesh is not None and mesh.size() == world.size
        if spans and all(each.is_replicate() for each in param.placements[:-1]):
            counts.add(world.size // param.device_mesh.size(-1))
            if len(counts) == 1:
                continue
        raise refusals.FSDP_MESH(name=name, size=world.size)
    return max(counts, default=1)
