"""Large models, and a training step of one under each way to synchronise it."""

import contextlib
import os
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer

import hpcload
from benchmarks import models
from benchmarks.measure import OURS, Action

Loss = Callable[[nn.Module], torch.Tensor]
OPTIONS: dict[str, dict[str, Any]] = {
    OURS: {"shard": True},
    "hpcload, unsharded": {},
    'algorithm="torch"': {"algorithm": "torch"},
    'algorithm="torch", sharded': {"algorithm": "torch", "shard": True},
}
GPT2 = os.environ.get("MODEL", "distilbert/distilgpt2")


def mlp(
    widths: tuple[int, ...] = models.LARGE, device: str = "cpu"
) -> tuple[nn.Module, Loss, list[nn.Module]]:
    """Return the 25M-parameter MLP, its loss on 64 random rows, and the layers that FSDP wraps."""
    model = models.build(widths)[0].to(device)
    x = torch.randn(64, widths[0], device=device)
    y = torch.randint(widths[-1], (64,), device=device)
    return model, lambda m: nn.functional.cross_entropy(m(x), y), list(model.children())[::2]


def deep(device: str = "cpu") -> tuple[nn.Module, Loss, list[nn.Module]]:
    """The same for an MLP of 162 small tensors, as many as a ResNet-50 has."""
    model, loss, layers = mlp((784, *[192] * 80, 10), device)
    for layer in layers:  # or the gradients would vanish into slow subnormal numbers
        nn.init.kaiming_normal_(layer.weight)
    return model, loss, layers


def gpt2() -> tuple[nn.Module, Loss, list[nn.Module]]:
    """The same for distilgpt2, on 2 sequences of 64 tokens."""
    from transformers import GPT2LMHeadModel

    model, ids = GPT2LMHeadModel.from_pretrained(GPT2).train(), torch.randint(50_000, (2, 64))
    return model, lambda m: m(ids, labels=ids, use_cache=False).loss, list(model.transformer.h)


def stepper(world: hpcload.World, name: str, build: Callable[[], Any], passes: int = 1) -> Action:
    """Return a step with fused AdamW and clipping, on the gradients of so many backward passes."""
    model, loss, layers = build()
    if name in OPTIONS:
        adamw = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
        ours = hpcload.torch.DistributedOptimizer(world, model, adamw, max_norm=1, **OPTIONS[name])

        def our_step() -> None:
            ours.zero_grad()
            for _ in range(passes):
                ours.backward(loss(model), 64)
            ours.step()

        return our_step
    if name == "FSDP2":
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        for each in *layers, model:
            fully_shard(each, mesh=mesh)
    else:
        options = {"gradient_as_bucket_view": True, "static_graph": passes == 1}  # no_sync fails
        size = 4 if "4 MB" in name else 25
        model = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=size, **options)
    params = list(model.parameters())
    if name.startswith("ZeRO-1"):
        opt = ZeroRedundancyOptimizer(params, torch.optim.AdamW, lr=1e-4, fused=True)
    else:
        opt = torch.optim.AdamW(params, 1e-4, fused=True)

    def step() -> None:
        opt.zero_grad()
        for left in reversed(range(passes)):
            with model.no_sync() if left else contextlib.nullcontext():
                (loss(model) / passes).backward()
        nn.utils.clip_grad_norm_(params, 1.0, foreach=True)
        opt.step()

    return step
