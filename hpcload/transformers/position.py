"""The data's position, as a file in the Trainer's own checkpoint.

`Trainer.save_model` writes it into each checkpoint, on the rank that saves. `Trainer.train` reads
it on every rank at a resume.
"""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from transformers.trainer import TRAINER_STATE_NAME

from hpcload.errors import CheckpointError
from hpcload.trainers.batches import mixture_at

_NAME = "hpcload_position.json"


class Position(NamedTuple):
    """Where training stands after the last step of the optimizer."""

    loader: dict[str, Any]
    global_step: int
    epoch: int
    batches: int  # of that epoch, which have been trained on
    global_batch_size: int
    per_device: int
    accumulation: int

    def write(self, checkpoint: str) -> None:
        """Call this before the Trainer's state is written, which makes a checkpoint whole."""
        Path(checkpoint, _NAME).write_text(json.dumps(self._asdict()))

    def check_step(self, global_batch_size: int, accumulation: int) -> None:
        """Refuse steps of another size: the Trainer finds its epoch by counting steps."""
        if global_batch_size * accumulation != self.global_batch_size * self.accumulation:
            raise CheckpointError(
                f"The checkpoint's steps had {self.accumulation} x {self.global_batch_size} "
                f"samples, and these would have {accumulation} x {global_batch_size}. Keep the "
                "product of gradient_accumulation_steps and global_batch_size."
            )

    def recounted(self, steps_an_epoch: int) -> "Position":
        """Return a mixture's position, put where the Trainer will count its way to.

        Other sources give the epochs another length. They go on from their places in any epoch.
        """
        if "mixture" not in self.loader:
            return self
        epoch, steps = divmod(self.global_step, max(steps_an_epoch, 1))
        batches = steps * self.accumulation
        loader = mixture_at(self.loader, epoch, batches * self.global_batch_size)
        return self._replace(loader=loader, epoch=epoch, batches=batches)

    def check_count(self, steps_an_epoch: int) -> None:
        """Refuse a position other than the one that the Trainer will count its way to."""
        steps = -(-self.batches // self.accumulation)
        if self.epoch * steps_an_epoch + steps != self.global_step:
            raise CheckpointError(
                f"The checkpoint is at step {steps} of epoch {self.epoch}, but the Trainer would "
                f"put step {self.global_step} elsewhere, at {steps_an_epoch} steps an epoch. It "
                "cannot resume after a callback has cut an epoch short, or with another "
                "dataloader_drop_last. Load the weights with from_pretrained, and train anew."
            )


def read(checkpoint: str) -> Position:
    """Return the position in a checkpoint, or refuse one that has none."""
    path = Path(checkpoint, _NAME)
    if not _is_whole(Path(checkpoint)):
        raise CheckpointError(
            f"{checkpoint} is no whole checkpoint: it has no readable {TRAINER_STATE_NAME}. "
            "resume_from_checkpoint=True takes the newest that is whole."
        )
    if not path.exists():
        raise CheckpointError(
            f"{checkpoint} has no {_NAME}, so another trainer wrote it, in another order of "
            "samples. Load its weights with from_pretrained, and train into a new output_dir."
        )
    return Position(**json.loads(path.read_text()))


def _is_whole(checkpoint: Path) -> bool:
    try:
        json.loads((checkpoint / TRAINER_STATE_NAME).read_text())
    except (FileNotFoundError, json.JSONDecodeError):
        return False
    return True


def newest(output_dir: str) -> str | None:
    """Return the last checkpoint that a kill has not cut short, if there is one."""
    steps = {}
    for path in Path(output_dir).glob("checkpoint-*"):
        match = re.fullmatch(r"checkpoint-(\d+)", path.name)
        if match and _is_whole(path):
            steps[int(match[1])] = str(path)
    return steps[max(steps)] if steps else None
