"""Report a Trainer's steps and checkpoints to the probe of `hpcload verify`.

`Trainer` uses this only in a program that `hpcload verify` has started. Gradients reach the probe
through `hpcload.torch.probing`.
"""

from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from hpcload.comm.world import World
from hpcload.probe.probe import Probe


def redirect(probe: Probe, args: Any) -> None:
    """Keep a verification's checkpoints from the program's own, and from the Hub."""
    args.output_dir = str(probe.redirect(Path(args.output_dir).absolute()))
    args.push_to_hub = False


def checkpoint(probe: Probe, asked: Any, output_dir: Path) -> Any:
    """Return where to resume. The program looks in its own `output_dir`, which is not in use."""
    if probe.plan.resumes:
        return True
    if asked in (None, True) or Path(asked).resolve().is_relative_to(output_dir):
        return None
    return asked


def _weights(model: Any) -> dict[str, Any]:
    named = model.named_parameters()
    return {repr(name): param.detach() for name, param in named if param.requires_grad}


class Reporter(TrainerCallback):  # type: ignore[misc]
    """Reports each step's weights, and saves and stops when told to."""

    def __init__(self, probe: Probe, world: World) -> None:
        self._probe = probe
        self._world = world
        self._stopped = False

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._probe.enter_run(lambda: state.global_step, _weights(given["model"]))

    def on_step_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if self._probe.step(_weights(given["model"])):
            self._stopped = True
            control.should_save = True
            control.should_training_stop = True

    def on_train_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._world.barrier()  # rank 0 has written the checkpoint
        self._probe.leave_run(self._stopped)
