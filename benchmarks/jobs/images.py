"""An epoch of ResNet-18 on a folder of JPEGs, with random resized crops and flips."""

import time

import torch
from torch import nn

from benchmarks import jpegs
from benchmarks.jobs import harness
from benchmarks.resnet import resnet18

BATCH = 16


def build() -> tuple[nn.Module, torch.optim.Optimizer]:
    """Channels come last, as in a decoded image, which is also the faster layout on CPUs."""
    model = resnet18().to(memory_format=torch.channels_last)
    return model, torch.optim.AdamW(model.parameters(), fused=True)


def loss_of(model: nn.Module, images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return nn.functional.cross_entropy(model(images.permute(0, 3, 1, 2)), labels.long())


def ours() -> None:
    import hpcload.torch

    imported = time.time()
    with hpcload.init() as world:
        store = hpcload.Store.open(world, harness.FOLDER / "folder")
        crop = hpcload.random_resized_crop(jpegs.SIDE)
        loader = hpcload.Loader(
            world,
            store,
            batch_size=BATCH,
            transform={"image": [hpcload.decode_image(), crop, hpcload.random_flip()]},
            normalize={"image": (jpegs.MEAN, jpegs.STD)},
            device="cpu",
        )
        model, adamw = build()
        opt = hpcload.torch.DistributedOptimizer(world, model, adamw, max_norm=1.0)
        harness.train(
            loader, lambda b: loss_of(model, b["image"], b["label"]), opt, opt.step, imported
        )


class Files:
    """The folder, decoded by Pillow."""

    def __init__(self) -> None:
        self.paths = sorted(harness.FOLDER.glob("folder/*/*.JPEG"))

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, k: int) -> tuple[torch.Tensor, int]:
        image = torch.empty(jpegs.SIDE, jpegs.SIDE, 3)
        jpegs.normalize(jpegs.cropped(self.paths[k].read_bytes()), image.view(jpegs.SIDE, -1))
        return image, int(self.paths[k].parent.name)


def ddp() -> None:
    imported = time.time()
    model, adamw = build()
    wrapped = harness.start_ddp(model)
    batches = harness.data_loader(Files(), BATCH, epochs=1)
    harness.train_ddp(batches, lambda batch: loss_of(wrapped, *batch), adamw, imported)


if harness.CONTENDER.startswith("hpcload"):
    ours()
else:
    ddp()
