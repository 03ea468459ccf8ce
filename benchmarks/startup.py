"""The PyTorch example from its launch to its first step, and whose time that is."""

import collections
import os
import runpy
import sys
import threading
import time
import traceback

LAUNCHED = float(os.environ["LAUNCHED"])
seconds = collections.Counter({"the launcher and Python": time.time() - LAUNCHED})


def owner() -> str:
    """Name what the example is calling. All that hpcload calls is hpcload's, but MPI's start."""
    frames = traceback.walk_stack(sys._current_frames()[threading.main_thread().ident])
    modules = [frame.f_globals.get("__name__", "") for frame, _ in frames][::-1]
    if "hpcload.comm.mpi" in modules:
        return "MPI_Init"
    called = next((name for name in modules if name.startswith(("hpcload", "torch"))), "the rest")
    return "PyTorch" if called.startswith("torch") else ".".join(called.split(".")[:2])


def sample() -> None:
    """Look at the main thread's stack every few milliseconds."""
    last = time.time()
    while True:
        time.sleep(0.005)
        seconds[owner()] += (now := time.time()) - last
        last = now


def first_step(_: object) -> None:
    """Stand in for `Run.step`: tell the figures, and end."""
    total, parts = time.time() - LAUNCHED, dict(seconds)
    from benchmarks.measure import Figure  # only now, since it would start MPI

    ours = sum(each for name, each in parts.items() if name.startswith("hpcload"))
    Figure("From the launch to the first step", total, "s", parts).tell()
    Figure("Of that, in hpcload", ours, "s").tell()
    sys.exit()


threading.Thread(target=sample, daemon=True).start()
import images  # noqa: E402 - these imports are part of what is timed

import hpcload  # noqa: E402

hpcload.Run.step = first_step
sys.argv[1:] = "--data", os.environ.get("DATA") or images.DEBIAN, "--run", os.environ["SCRATCH"]
runpy.run_path("examples/train_torch.py", run_name="__main__")
