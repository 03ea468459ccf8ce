"""Programs for `hpcload verify`, in which a test replaces some parts."""

import textwrap

NUMPY = """
import random, time
import numpy as np
import hpcload

def gradient(x, y):
    return x.T @ (x @ params["w"] - y) / len(y)

world = hpcload.init()
source = np.random.default_rng(0)
data = {{"x": source.normal(size=(200, 6)), "y": source.normal(size=200)}}
data["tokens"] = source.integers(1, 9, 200)
mine = np.array_split(np.arange(200), world.size)[world.rank]
store = hpcload.Store.from_arrays(world, {{name: rows[mine] for name, rows in data.items()}})
loader = hpcload.Loader(world, store, {batch})
params = {{"w": source.normal(size=6)}}
grads = hpcload.Gradients(world, params)
state = {{"params": params, "loader": loader}}
lr = 0.1
{before}
with hpcload.Run(world, "run", state=state{options}) as run:
    for {loop}:
        x, y, weight = batch["x"], batch["y"], len(batch["y"])
{forward}
        grads.add({{"w": {gradient}}}, weight=weight)
        params["w"] -= lr * grads.reduce()["w"]
        run.step()
{after}
open("export", "w").close()
"""
_NUMPY_PARTS = {
    "batch": "global_batch_size=16",
    "options": "",
    "loop": "batch in loader.steps(100)",
    "gradient": "gradient(x, y)",
}

TORCH = """
import hpcload
import torch
from torch import nn

model = nn.Sequential(nn.Linear(6, 80), nn.Dropout(0.3), nn.Tanh(), nn.Linear(80, 40))
world = hpcload.init()
torch.set_num_threads(2 // world.size)
source = torch.Generator().manual_seed(0)
x = torch.randn(200, 8, 6, generator=source)
lengths = torch.randint(4, 9, (200,), generator=source)
data = torch.utils.data.TensorDataset(x, lengths)
loader = hpcload.Loader(world, data, global_batch_size=16, device="cpu")
{before}
with hpcload.Run(world, "run", state={{"model": model, "opt": opt, "loader": loader}}) as run:
    for x, lengths in loader.steps(100):
        opt.zero_grad()
        real = torch.arange(8) < lengths[:, None]
{forward}
        {backward}
        opt.step()
        run.step()
"""
_TORCH_PARTS = {
    "before": (
        "adam = torch.optim.Adam(model.parameters(), fused=True)\n"
        "opt = hpcload.torch.DistributedOptimizer(world, model, adam, shard=True, max_norm=0.1)"
    ),
    "forward": "loss = (model(x + 0.1 * torch.randn_like(x)) - 1)[real].square().mean()",
    "backward": "opt.backward(loss, weight=real.sum())",
}


def _filled(template, parts):
    for name in "forward", "after":
        parts[name] = textwrap.indent(parts.get(name, ""), " " * 8)
    return template.format(**{"before": "", **parts})


def numpy_program(**parts):
    """A linear regression, which is right as it stands."""
    return _filled(NUMPY, _NUMPY_PARTS | parts)


def torch_program(**parts):
    """A mean over tokens with dropout and no seed, which is right as it stands."""
    return _filled(TORCH, _TORCH_PARTS | parts)
