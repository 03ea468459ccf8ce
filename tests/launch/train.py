"""A whole training job, for the tests that stop, kill and requeue one."""

import argparse
import os
import signal
import sys
import time
from pathlib import Path

import hpcload

sys.path.insert(0, str(Path(__file__).parents[2]))
from tests.models import InNumpy, InTorch

parser = argparse.ArgumentParser()
parser.add_argument("folder")
parser.add_argument("--torch", action="store_true")
parser.add_argument("--reproducible", action="store_true")
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--save-every", type=int)
parser.add_argument("--time-limit", type=float)
parser.add_argument("--pause", type=float, default=0, help="seconds a step")
parser.add_argument("--stop-at", type=int, help="the last rank signals itself before this step")
args = parser.parse_args()

with hpcload.init(timeout=60) as world:
    model = (InTorch if args.torch else InNumpy)(world, args.reproducible)
    options = {"save_every": args.save_every, "time_limit": args.time_limit}
    with hpcload.Run(world, args.folder, state=model.state, **options) as run:
        pids = world.comm.gather(os.getpid())
        if world.rank == 0:
            print(f"{world.size} ranks on {world.num_nodes} nodes")
            print(f"from step {run.global_step} with pids {' '.join(map(str, pids))}.", flush=True)
        for _ in model.loader.epochs(args.epochs):
            for batch in model.loader:
                model.step(batch, run.log)
                time.sleep(args.pause)
                if run.global_step + 1 == args.stop_at and world.rank == world.size - 1:
                    signal.raise_signal(signal.SIGUSR1)
                run.step()
    if world.rank == 0:
        print(f"weights {model.weights()}")
