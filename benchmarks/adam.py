"""Clipping and AdamW alone, given the norm: our one pass against PyTorch's two."""

import torch

from benchmarks.measure import OURS, race, speed_up
from hpcload.torch.fused import FusedAdam

CLIP = 0.5


def compare(count: int, rounds: int) -> None:
    """Time one size."""
    param = torch.nn.Parameter(torch.rand(count))
    param.grad = grad = torch.empty(count)
    adamw = torch.optim.AdamW([param], fused=True)
    ours = FusedAdam(adamw)

    def theirs() -> None:
        grad.mul_(CLIP)
        adamw.step()

    contenders = {OURS: lambda: ours.step(CLIP, False), "PyTorch": theirs}
    times = race(contenders, rounds, lambda _: grad.fill_(1))
    speed_up(f"Clipped AdamW, {count:,} parameters", times, "PyTorch")


torch.set_num_threads(1)
compare(250_000, 300)
compare(25_000_000, 21)
