"""A step of Transformers' Trainer and of an accelerate loop, with our loader and with their own.

TINY=1 only checks that it runs.
"""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import accelerate
import numpy as np
import torch
import transformers
from torch.utils.data import DataLoader

import hpcload
from benchmarks import jpegs
from benchmarks.measure import OURS, Action, Figure, race, speed_up

TINY = "TINY" in os.environ
ROUNDS = 1 if TINY else 9
THEIRS = "its own loader"
MEAN = jpegs.MEAN.reshape(3, 1, 1)
STD = jpegs.STD.reshape(3, 1, 1)
PLAIN = {
    "use_cpu": True,
    "num_train_epochs": 1,
    "save_strategy": "no",
    "logging_strategy": "no",
    "disable_tqdm": True,
    "ddp_find_unused_parameters": False,
    "dataloader_pin_memory": False,
}


def llama() -> torch.nn.Module:
    """Return a model so small that a loader's cost would show."""
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=1000, num_hidden_layers=2, **sizes)
    return transformers.LlamaForCausalLM(config)


def vit() -> torch.nn.Module:
    """Return a model whose step on a CPU is about as short as a real one's on a GPU."""
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    config = transformers.ViTConfig(num_hidden_layers=2, patch_size=32, num_labels=5, **sizes)
    return transformers.ViTForImageClassification(config)


def with_trainer(make: Callable[..., Any], model: Any, data: Any, **changes: Any) -> Action:
    """Return a function that trains for an epoch, set-up included."""

    def train() -> None:
        args = transformers.TrainingArguments(str(folder / "runs"), **PLAIN, **changes)
        trainer = make(model, args, train_dataset=data)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()

    return train


def our_trainer(*given: Any, **options: Any) -> Any:
    """Make our Trainer as theirs is made."""
    return hpcload.transformers.Trainer(world, *given, **options)


def with_loop(accelerator: Any, loader: Any) -> Action:
    """Return a function that trains for an epoch."""
    model = llama()
    prepared = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), loader)
    model, optimizer, loader = prepared

    def train() -> None:
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch).loss)
                optimizer.step()
                optimizer.zero_grad()

    return train


def tell(work: str, contenders: dict[str, Action], steps: int) -> None:
    """Tell how many times as long our step takes."""
    seconds = {name: time / steps for name, time in race(contenders, ROUNDS).items()}
    Figure(work, seconds[OURS] / seconds[THEIRS], "times as long", seconds).tell()


def in_memory() -> None:
    """Both get the same list of samples."""
    steps = 2 if TINY else 50
    tokens = torch.from_numpy(np.random.default_rng(0).integers(1000, size=(steps * 16, 64)))
    samples = [{"input_ids": row, "labels": row} for row in tokens]
    size = 16 // world.size
    makers = {OURS: our_trainer, THEIRS: transformers.Trainer}
    contenders = {
        name: with_trainer(make, llama(), samples, per_device_train_batch_size=size)
        for name, make in makers.items()
    }
    tell("A Trainer's step, on tokens in memory", contenders, steps)
    accelerator = hpcload.accelerate.Accelerator(world, cpu=True)
    contenders = {
        OURS: with_loop(accelerator, hpcload.Loader(world, samples, batch_size=size)),
        THEIRS: with_loop(accelerate.Accelerator(cpu=True), DataLoader(samples, size, True)),
    }
    tell("A step under accelerate, on tokens in memory", contenders, steps)


class Photos:
    """Pillow's crop, resize and flip, as torchvision would do them."""

    def __init__(self, places: list[jpegs.Place]) -> None:
        self._places = places

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, index: int) -> dict[str, Any]:
        place = self._places[index]
        pixels = torch.from_numpy(jpegs.by_pillow(place)).permute(2, 0, 1).contiguous().float()
        pixels.sub_(torch.from_numpy(MEAN)).div_(torch.from_numpy(STD))
        return {"pixel_values": pixels, "label": int(Path(place[0]).parent.name)}


def on_jpegs() -> None:
    """Theirs is the better of loading inline and in a worker process for each rank."""
    jpegs.COUNT = 20 if TINY else jpegs.COUNT
    places = world.broadcast(None if world.rank else jpegs.write(folder)[0])
    files = str(folder / "folder")
    store = hpcload.Store.open(world, {"pixel_values": (files, "image"), "label": (files, "label")})
    decode = hpcload.decode_image(channels_first=True)
    steps = [decode, hpcload.random_resized_crop(jpegs.SIDE), hpcload.random_flip()]
    loader = hpcload.Loader(
        world,
        store,
        batch_size=32,
        transform={"pixel_values": steps},
        normalize={"pixel_values": (MEAN, STD)},
    )
    contenders = {OURS: with_trainer(our_trainer, vit(), loader)}
    for workers in 0, 1:
        options = {"per_device_train_batch_size": 32, "dataloader_num_workers": workers}
        train = with_trainer(transformers.Trainer, vit(), Photos(places), **options)
        contenders[f"{THEIRS}, {workers} workers"] = train
    seconds = {name: time / len(loader) for name, time in race(contenders, ROUNDS).items()}
    speed_up("A Trainer's step, on a folder of JPEGs", seconds, THEIRS)


with hpcload.init() as world, tempfile.TemporaryDirectory() as scratch:
    folder = Path(world.broadcast(scratch))
    in_memory()
    on_jpegs()
    world.barrier()
