"""From a kill to the next step under `hpcload launch`, against a bare start and torchrun."""

import contextlib
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

import psutil

from benchmarks.measure import OURS, Figure
from tests.cluster.launch import BIN

ROUNDS = 3
TRAIN = """
import os, sys, time, torch
model, x = torch.nn.Linear(64, 64), torch.ones(8, 64)
opt = torch.optim.AdamW(model.parameters())
def stepped(rank):
    if rank == 1:
        print("stepped", os.getpid(), flush=True)
    time.sleep(99)
if attempt := os.environ.get("TORCHELASTIC_RESTART_COUNT"):
    rank = int(os.environ["RANK"])
    torch.distributed.init_process_group("gloo", f"file://{sys.argv[1]}{attempt}", None, 2, rank)
    (ddp := torch.nn.parallel.DistributedDataParallel(model))(x).sum().backward()
    opt.step()
    stepped(rank)
import hpcload
world = hpcload.init()
opt = hpcload.torch.DistributedOptimizer(world, model, opt)
with hpcload.Run(world, sys.argv[1], state={"model": model, "opt": opt}) as run:
    opt.backward(model(x).sum(), 8)
    opt.step()
    run.step()
    run.save()
    stepped(world.rank)
"""
LINES = {
    "bare mpiexec": ["mpiexec", "-n", "2"],
    OURS: ["hpcload", "launch", "-n", "2", "--"],
    "torchrun": ["torchrun", "--nproc-per-node=2", "--max-restarts=3", "--no-python"],
}


@contextlib.contextmanager
def job(name: str, folder: str) -> Iterator[Iterator[int]]:
    """Yield the process of rank 1, each time that a start has taken its step."""
    program, *options = LINES[name]
    line = [BIN / program, *options, sys.executable, "-c", TRAIN, f"{folder}/{program}"]
    env = {k: v for k, v in os.environ.items() if not k.startswith(("PMI_", "MPI_", "HYDRA_"))}
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(line, env=env, text=True, **streams) as process:
        try:
            yield (int(text.split()[1]) for text in process.stdout if text.startswith("stepped"))
        finally:
            for each in [process, *psutil.Process(process.pid).children(recursive=True)]:
                with contextlib.suppress(psutil.Error):
                    each.kill()


def seconds(name: str, folder: str) -> float:
    """Return the time to the first step, or for a supervisor that from a kill to the next."""
    began = time.perf_counter()
    with job(name, folder) as steps:
        pid = next(steps)
        if name != "bare mpiexec":
            began = time.perf_counter()
            os.kill(pid, signal.SIGKILL)
            next(steps)
        return time.perf_counter() - began


times: dict[str, list[float]] = {name: [] for name in LINES}
for _ in range(ROUNDS):
    with tempfile.TemporaryDirectory() as folder:
        for name in LINES:
            times[name].append(seconds(name, folder))
median = {name: statistics.median(each) for name, each in times.items()}
ratio = median[OURS] / median["bare mpiexec"]
Figure("From a kill to the next step, 2 PyTorch ranks", ratio, "times a bare start", median).tell()
