"""Train a small CNN with Lightning: mpiexec -n 2 python examples/train_lightning.py

Stop it at any time and run it again, on any number of ranks: it goes on from its last checkpoint.
"""

from pathlib import Path

import images
import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

import hpcload

parser = images.parser(__doc__)
parser.add_argument("--epochs", type=int, default=4)
parser.add_argument("--run", help="the folder for checkpoints and logs (default: under runs/)")
args = parser.parse_args()


class Classifier(lightning.LightningModule):
    """Nothing in it knows of ranks."""

    def __init__(self, pixels: int) -> None:
        super().__init__()
        self.net = nn.Sequential(
            nn.Conv2d(1, 16, 3, padding=1, bias=False),
            nn.MaxPool2d(2),
            nn.BatchNorm2d(16),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(16 * pixels // 4, 10),
        )

    def training_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        loss = nn.functional.cross_entropy(self.net(batch["x"].unsqueeze(1)), batch["y"].long())
        self.log("loss", loss, prog_bar=True)
        return loss

    def test_step(self, batch: dict[str, torch.Tensor]) -> None:
        right = self.net(batch["x"].unsqueeze(1)).argmax(1) == batch["y"]
        self.log("accuracy", right.float().mean())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=0.01)


with hpcload.init() as world:
    torch.manual_seed(0)
    data = images.load(world, args.data)
    loader = hpcload.Loader(world, data.train, global_batch_size=128, normalize=data.normalize)
    test = hpcload.Loader(world, data.test, batch_size=512, shuffle=False, normalize=data.normalize)

    folder = args.run or f"runs/lightning-{Path(args.data).name}"
    trainer = lightning.Trainer(
        strategy=hpcload.lightning.Strategy(world),
        devices=world.local_size,
        num_nodes=world.num_nodes,
        max_epochs=args.epochs,
        default_root_dir=folder,
        callbacks=[ModelCheckpoint(folder, every_n_train_steps=10, save_last=True)],
    )
    module = Classifier(data.pixels)
    trainer.fit(module, loader, ckpt_path="last")
    steps = trainer.global_step
    [scores] = trainer.test(module, test, verbose=False)
    if world.rank == 0:
        print(f"test accuracy {scores['accuracy']:.4f} after {steps:,} steps")
