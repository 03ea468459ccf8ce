"""Train a classifier on image files: mpiexec -n 2 python examples/train_images.py PATH

PATH is a folder with a folder for each class, or tar shards in WebDataset's convention, such as
"shards/train-*.tar". Rare classes are drawn as often as common ones. Stop it at any time and run it
again, on any number of ranks: it goes on from its last checkpoint, with the same crops.
"""

import argparse
import os

import numpy as np
import torch
from torch import nn

import hpcload

MEAN, STD = np.reshape([[123.675, 116.28, 103.53], [58.395, 57.12, 57.375]], (2, 3, 1, 1))

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("path", help="a folder of classes, or tar shards")
parser.add_argument("--validation", help="more of the same kind (default: a fifth of PATH)")
parser.add_argument("--size", type=int, default=224, help="the side of a crop")
parser.add_argument("--batch", type=int, default=128, help="images a step, over all ranks")
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--run", default="runs/images", help="the folder for checkpoints and logs")
args = parser.parse_args()


def stage(inputs: int, outputs: int) -> nn.Module:
    """Return a convolution that halves the image."""
    convolution = nn.Conv2d(inputs, outputs, 3, stride=2, padding=1, bias=False)
    return nn.Sequential(convolution, nn.GroupNorm(4, outputs), nn.ReLU())


with hpcload.init() as world:
    torch.set_num_threads(max(len(os.sched_getaffinity(0)) // world.local_size, 1))
    torch.manual_seed(0)

    train = hpcload.Store.open(world, args.path)
    image = next(name for name in ("image", "jpg", "jpeg", "png", "webp") if name in train.fields)
    label = "label" if "label" in train.fields else "cls"
    classes = int(train.column(label).max()) + 1
    if args.validation:
        validation = hpcload.Store.open(world, args.validation)
        if validation.fields[label].categories != train.fields[label].categories:
            parser.error("PATH and --validation need the same class folders.")
    else:
        train, validation = train.split([0.8, 0.2])

    labels = train.column(label)
    decode = hpcload.decode_image(channels_first=True)
    options = {"global_batch_size": args.batch, "normalize": {image: (MEAN, STD)}, "device": "cpu"}
    loader = hpcload.Loader(
        world,
        train,
        weights=1 / np.bincount(labels)[labels],
        transform={image: [decode, hpcload.random_resized_crop(args.size), hpcload.random_flip()]},
        **options,
    )
    model = nn.Sequential(
        *map(stage, (3, 16, 32, 64), (16, 32, 64, 128)),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(128, classes),
    )
    adamw = torch.optim.AdamW(model.parameters(), lr=0.003, fused=True)
    opt = hpcload.torch.DistributedOptimizer(world, model, adamw, max_norm=1.0)
    steps = args.epochs * len(loader)
    cosine = hpcload.CosineSchedule(1.0, warmup_steps=steps // 20, total_steps=steps)
    scheduler = torch.optim.lr_scheduler.LambdaLR(opt, lambda step: cosine(step))

    state = {"model": model, "opt": opt, "scheduler": scheduler, "loader": loader}
    with hpcload.Run(world, args.run, state=state, save_every=500, total_steps=steps) as run:
        for _ in loader.epochs(args.epochs):
            for batch in loader:
                opt.zero_grad()
                if len(batch[label]):
                    loss = nn.functional.cross_entropy(model(batch[image]), batch[label].long())
                    opt.backward(loss)
                    run.log({"loss": loss})
                opt.step()
                scheduler.step()
                run.step()

    model.eval()
    middle = {image: [decode, hpcload.center_crop(args.size, resize=args.size * 8 // 7)]}
    seen, right = counts = np.zeros((2, classes), np.int64)
    with torch.no_grad():
        for batch in hpcload.Loader(world, validation, shuffle=False, transform=middle, **options):
            if len(truth := batch[label].numpy()):
                np.add.at(seen, truth, 1)
                np.add.at(right, truth, model(batch[image]).argmax(1).numpy() == truth)
    world.allreduce(counts)
    if world.rank == 0:
        print(
            f"validation accuracy {right.sum() / seen.sum():.4f} on {seen.sum():,} images, "
            f"{np.mean(right[seen > 0] / seen[seen > 0]):.4f} as the mean of the classes"
        )
