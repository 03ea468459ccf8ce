"""Run every CUDA test, and time a step beside DDP's. Arguments go to pytest.

One rank takes NCCL. Two ranks share a GPU over Gloo, and take NCCL too where there are two GPUs.
"""

import json
import os
import subprocess
import sys

import torch

from benchmarks import MARK
from tests.cluster import launch

LIMIT = 600  # seconds a benchmark


def compare_with_ddp(device, ranks):
    for work in "mlp", "deep":
        env = {"DEVICE": device, "WORK": work, "PYTHONPATH": os.getcwd()}
        output = launch.Job(["-m", "benchmarks.device_step"], ranks, "mpich", env).wait(LIMIT).ok()
        for line in output.out.splitlines():
            if line.startswith(MARK):
                figure = json.loads(line.removeprefix(MARK))
                print(f"{ranks} ranks, {figure['work']}: {figure['value']:.2f} {figure['unit']}")


def main():
    if not torch.cuda.is_available():
        sys.exit(
            f"No test has run: PyTorch {torch.__version__} finds no GPU. This needs one, and a "
            "CUDA build of PyTorch."
        )
    print(f"PyTorch {torch.__version__} on {torch.cuda.get_device_name()}", flush=True)
    line = [sys.executable, "-m", "pytest", "-m", "gpu", "-rs", "--ignore", "tests/slurm"]
    status = subprocess.call([*line, "--layout=mpich-1", "--layout=mpich-2", *sys.argv[1:]])
    if status:
        sys.exit(status)
    for ranks in 1, 2:
        compare_with_ddp("cuda", ranks)


if __name__ == "__main__":
    main()
