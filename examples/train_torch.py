"""Train a small CNN in PyTorch: mpiexec -n 2 python examples/train_torch.py

Stop it at any time and run it again, on any number of ranks: it goes on from its last checkpoint.
"""

import os
from pathlib import Path

import images
import torch
from torch import nn

import hpcload

parser = images.parser(__doc__)
parser.add_argument("--epochs", type=int, default=4)
parser.add_argument("--run", help="the folder for checkpoints and logs (default: under runs/)")
parser.add_argument("--cuda", action="store_true", help="use one GPU a rank")
args = parser.parse_args()


def stage(inputs: int, outputs: int) -> nn.Module:
    """Return a convolution that halves the image."""
    convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    return nn.Sequential(convolution, nn.MaxPool2d(2), nn.BatchNorm2d(outputs), nn.ReLU())


with hpcload.init() as world:
    share = min(len(os.sched_getaffinity(0)), (os.cpu_count() or 1) // world.local_size)
    torch.set_num_threads(max(share, 1))
    torch.manual_seed(0)  # each rank still gets its own dropout
    device = "cpu"
    if args.cuda:
        torch.cuda.set_device(world.local_rank % max(torch.cuda.device_count(), 1))
        device = "cuda"

    data = images.load(world, args.data)
    options = {"normalize": data.normalize, "device": device}
    loader = hpcload.Loader(world, data.train, global_batch_size=128, **options)
    test = hpcload.Loader(world, data.test, batch_size=512, shuffle=False, **options)
    model = nn.Sequential(
        stage(1, 16),
        stage(16, 32),
        nn.Flatten(),
        nn.Linear(32 * data.pixels // 16, 128),
        nn.ReLU(),
        nn.Dropout(0.2),
        nn.Linear(128, 10),
    ).to(device, memory_format=torch.channels_last)
    adamw = torch.optim.AdamW(model.parameters(), lr=0.003, fused=True)
    opt = hpcload.torch.DistributedOptimizer(world, model, adamw, max_norm=1.0)
    steps = args.epochs * len(loader)
    cosine = hpcload.CosineSchedule(1.0, warmup_steps=steps // 20, total_steps=steps)
    scheduler = torch.optim.lr_scheduler.LambdaLR(opt, lambda step: cosine(step))

    folder = args.run or f"runs/torch-{Path(args.data).name}"
    state = {"model": model, "opt": opt, "scheduler": scheduler, "loader": loader}
    with hpcload.Run(world, folder, state=state, save_every=500, total_steps=steps) as run:
        test_batches = run.preemptible(test)
        for _ in loader.epochs(args.epochs):
            for batch in loader:
                opt.zero_grad()
                if len(batch["y"]):
                    logits = model(batch["x"].unsqueeze(1))
                    loss = nn.functional.cross_entropy(logits, batch["y"].long())
                    opt.backward(loss)
                    run.log({"loss": loss})
                opt.step()
                scheduler.step()
                run.step()

        model.eval()
        metrics = hpcload.Metrics(world)
        with torch.no_grad():
            for batch in test_batches:
                right = model(batch["x"].unsqueeze(1)).argmax(1) == batch["y"]
                metrics.add("accuracy", right.double().mean(), weight=len(right))
    accuracy = metrics.reduce()["accuracy"]
    if world.rank == 0:
        print(f"test accuracy {accuracy.mean:.4f} on {accuracy.weight:,.0f} images")
