"""Train a wide MLP with its state sharded: mpiexec -n 2 python examples/train_large.py

Stop it at any time and run it again, on any number of ranks and with any --mode: it goes on from
its last checkpoint.
"""

from pathlib import Path

import images
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import hpcload

MODES = {
    "shard": {"shard": True},  # one copy of the model a node, and of AdamW's state a job
    "device": {"shard": True, "algorithm": "torch"},  # gradients stay where the model is
    "fsdp": {"algorithm": "torch"},  # no rank holds the whole model
}

parser = images.parser(__doc__)
parser.add_argument("--mode", choices=MODES, default="shard")
parser.add_argument("--width", type=int, default=2048)
parser.add_argument("--epochs", type=int, default=2)
parser.add_argument("--run", help="the folder for checkpoints and logs (default: under runs/)")
args = parser.parse_args()

with hpcload.init() as world:
    data = images.load(world, args.data)
    # FSDP communicates in every pass, so no rank may skip one: pad=True gives each of them rows.
    options = {"global_batch_size": 128, "normalize": data.normalize, "device": "cpu", "pad": True}
    loader = hpcload.Loader(world, data.train, **options)
    test = hpcload.Loader(world, data.test, shuffle=False, **options)

    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Flatten(),
        nn.Sequential(nn.Linear(data.pixels, args.width), nn.ReLU()),
        nn.Sequential(nn.Linear(args.width, args.width), nn.ReLU()),
        nn.Linear(args.width, 10),
    )
    if args.mode == "fsdp":
        hpcload.torch.init_process_group(world, "gloo")
        mesh = init_device_mesh("cpu", (world.size,))
        for module in *model[1:3], model:
            fully_shard(module, mesh=mesh)
    adamw = torch.optim.AdamW(model.parameters(), lr=0.001)
    opt = hpcload.torch.DistributedOptimizer(world, model, adamw, max_norm=1.0, **MODES[args.mode])

    folder = args.run or f"runs/large-{Path(args.data).name}"
    state = {"model": model, "opt": opt, "loader": loader}
    with hpcload.Run(world, folder, state=state, save_every=200) as run:
        for _ in loader.epochs(args.epochs):
            for batch in loader:
                opt.zero_grad()
                logits, valid = model(batch["x"]), batch["valid"]
                losses = nn.functional.cross_entropy(logits, batch["y"].long(), reduction="none")
                loss = losses[valid].mean()
                opt.backward(loss)
                run.log({"loss": loss})
                opt.step()
                run.step()

    metrics = hpcload.Metrics(world)
    with torch.no_grad():
        for batch in test:
            right = model(batch["x"]).argmax(1) == batch["y"]
            metrics.add("accuracy", right.double(), weight=batch["valid"].double())
    accuracy = metrics.reduce()["accuracy"]
    if world.rank == 0:
        print(f"test accuracy {accuracy.mean:.4f} after {run.global_step:,} steps")
    if args.mode == "fsdp":
        torch.distributed.destroy_process_group()
