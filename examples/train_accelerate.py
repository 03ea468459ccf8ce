"""Fit a small network in a loop written for accelerate.

    hpcload launch -n 2 -- python examples/train_accelerate.py

Run it again, on any number of ranks, and it goes on from its last checkpoint.
"""

import argparse
from pathlib import Path

import torch
from torch import nn

import hpcload

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--run", type=Path, default=Path("runs/accelerate"))
parser.add_argument("--epochs", type=int, default=4)
options = parser.parse_args()

world = hpcload.init()
accelerator = hpcload.accelerate.Accelerator(world, gradient_accumulation_steps=2)

torch.manual_seed(0)
x = torch.randn(601, 2)
samples = torch.utils.data.TensorDataset(x, x.prod(1, keepdim=True))
train, test = hpcload.Store.from_dataset(world, samples).split([0.8, 0.2])
model = nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 1))
model, optimizer, loader, test_loader = accelerator.prepare(
    model,
    torch.optim.Adam(model.parameters(), 0.02),
    hpcload.Loader(world, train, global_batch_size=15),
    hpcload.Loader(world, test, global_batch_size=17, shuffle=False),
)

steps = max((int(path.stem) for path in options.run.glob("*.done")), default=0)
if steps:
    accelerator.load_state(options.run / str(steps))

for _ in loader.epochs(options.epochs):
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(nn.functional.mse_loss(model(batch[0]), batch[1]))
            optimizer.step()
            optimizer.zero_grad()
        if not accelerator.sync_gradients:
            continue
        steps += 1
        if steps % 10 == 0:
            accelerator.save_state(options.run / str(steps))
            accelerator.wait_for_everyone()
            (options.run / f"{steps}.done").touch()  # a kill may cut a save short

with torch.no_grad():
    errors = [accelerator.gather_for_metrics(model(each[0]) - each[1]) for each in test_loader]
accelerator.print(f"test loss {torch.cat(errors).square().mean():.6f}")
