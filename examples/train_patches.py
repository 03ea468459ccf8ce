"""Find the stained tissue in a micrograph: train on random patches, then predict by tiles.

    pip install scikit-image
    mpiexec -n 2 python examples/train_patches.py

The image is scikit-image's `immunohistochemistry`: colonic glands, with the protein FHL2 stained
brown. Its mask is computed, by colour deconvolution, smoothing and Otsu's threshold. Two regions of
different shapes are for training, and a third is held out.
"""

import argparse

import numpy as np
import skimage
import torch
from torch import nn

import hpcload

SIZE = 48, 48
TRAINING = np.s_[..., :320, :], np.s_[..., 320:, :200]
HELD_OUT = np.s_[..., 320:, 200:]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=150)
parser.add_argument("--run", default="runs/patches")
args = parser.parse_args()

picture = skimage.data.immunohistochemistry()
stain = skimage.filters.gaussian(skimage.color.rgb2hed(picture)[..., 2], sigma=2)
mask = stain > skimage.filters.threshold_otsu(stain)
image = picture.transpose(2, 0, 1)  # patches are cut from the last axes

torch.set_num_threads(1)
torch.manual_seed(0)
model = nn.Sequential(
    nn.Conv2d(3, 8, 3, padding="same", padding_mode="reflect"),
    nn.GELU(),
    nn.Conv2d(8, 8, 3, padding="same", padding_mode="reflect", dilation=2),
    nn.GELU(),
    nn.Conv2d(8, 1, 1),
)

with hpcload.init() as world:
    # These could as well be Zarr arrays, HDF5 datasets or memory maps that no node can hold.
    regions = {"image": [image[at] for at in TRAINING], "mask": [mask[at] for at in TRAINING]}
    crops = hpcload.Store.from_patches(world, regions, SIZE, stride=1)
    mean, std = hpcload.Store.from_patches(world, regions, SIZE).moments("image", keep=[0])
    options = {"normalize": {"image": (mean, std)}, "device": "cpu"}

    adam = torch.optim.Adam(model.parameters(), lr=0.01)
    opt = hpcload.torch.DistributedOptimizer(world, model, adam)
    loader = hpcload.Loader(world, crops, global_batch_size=8, **options)
    with hpcload.Run(world, args.run, state={"model": model, "opt": opt, "loader": loader}) as run:
        for batch in loader.steps(args.steps):
            opt.zero_grad()
            logits = model(batch["image"])[:, 0]
            loss = nn.functional.binary_cross_entropy_with_logits(logits, batch["mask"].float())
            loss.backward()
            opt.step()
            run.log({"loss": loss})
            run.step()

    truth = mask[HELD_OUT]
    tiles = hpcload.Store.from_patches(world, {"image": [image[HELD_OUT]]}, SIZE, stride=32)
    scores = np.zeros(truth.shape, np.float32)  # summed where tiles overlap
    for batch in hpcload.Loader(world, tiles, batch_size=16, shuffle=False, **options):
        with torch.no_grad():
            logits = model(batch["image"])[:, 0].numpy()
        for tile, (_, top, left) in zip(logits, batch["origin"].tolist(), strict=True):
            scores[top : top + SIZE[0], left : left + SIZE[1]] += tile
    predicted = world.allreduce(scores) > 0
    if world.rank == 0:
        dice = 2 * (predicted & truth).sum() / (predicted.sum() + truth.sum())
        print(f"Dice {dice:.4f} on {len(tiles)} held-out tiles, after {run.global_step} steps")
