"""Tell nine speakers apart by utterances of 7 to 29 frames.

    pip install --no-deps aeon
    mpiexec -n 2 python examples/train_ragged.py

The data is Japanese Vowels, recorded and labelled by M. Kudo, J. Toyama and M. Shimbo (1999), of
which the aeon package carries a copy.
"""

import importlib.metadata

import numpy as np
import torch
from torch import nn

import hpcload


class Utterances:
    """A data set in a format that hpcload does not read: a line a sample, a colon a channel."""

    def __init__(self, part: str) -> None:
        name = f"aeon/datasets/data/JapaneseVowels/JapaneseVowels_{part}.ts"
        text = importlib.metadata.distribution("aeon").locate_file(name).read_text("utf-8")
        self._lines = text.partition("@data")[2].split()

    def __len__(self) -> int:
        return len(self._lines)

    def __getitem__(self, index: int) -> dict[str, object]:
        *channels, speaker = self._lines[index].split(":")
        frames = np.array([channel.split(",") for channel in channels], np.float32).T
        return {"frames": frames, "speaker": int(speaker) - 1}


class Model(nn.Module):
    """A convolution over time, then the mean over each utterance's own frames."""

    def __init__(self) -> None:
        super().__init__()
        self.convolution, self.head = nn.Conv1d(12, 64, 3, padding=1), nn.Linear(64, 9)

    def forward(self, frames: hpcload.Ragged) -> torch.Tensor:
        features = self.convolution(frames.padded().transpose(1, 2)).relu()
        lengths = torch.from_numpy(frames.lengths)[:, None]
        real = torch.arange(features.shape[2]) < lengths
        return self.head((features * real[:, None]).sum(2) / lengths)


torch.set_num_threads(1)
torch.manual_seed(0)
with hpcload.init() as world:
    train, test = (hpcload.Store.from_dataset(world, Utterances(p)) for p in ("TRAIN", "TEST"))
    loader = hpcload.Loader(world, train, global_batch_size=32, device="cpu")
    model = Model()
    adamw = torch.optim.AdamW(model.parameters(), lr=0.01)
    opt = hpcload.torch.DistributedOptimizer(world, model, adamw)
    for _ in loader.epochs(40):
        for batch in loader:
            opt.zero_grad()
            if len(batch["speaker"]):
                loss = nn.functional.cross_entropy(model(batch["frames"]), batch["speaker"])
                opt.backward(loss)
            opt.step()

    metrics = hpcload.Metrics(world)
    for batch in hpcload.Loader(world, test, batch_size=64, shuffle=False, device="cpu"):
        if rows := len(batch["speaker"]):
            right = model(batch["frames"]).argmax(1) == batch["speaker"]
            metrics.add("accuracy", right.double().mean(), weight=rows)
    accuracy = metrics.reduce()["accuracy"]
    if world.rank == 0:
        print(f"test accuracy {accuracy.mean:.4f} on {accuracy.weight:,.0f} utterances")
